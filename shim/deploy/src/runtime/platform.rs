//! What the engine or the orchestrator knows about a container: its name, and how it will be stopped.

use std::path::Path;
use std::time::Duration;

use mps_shim_console::values::{Brief, duration, signal};
use mps_shim_linux::docker;
use serde_json::Value;

use super::spec::{self, Spec};
use crate::Error;
use crate::environment::Environment;
use crate::stopping::{self, DEFAULT_TIMEOUT, MARGIN};

pub fn is_pause(spec: &Spec) -> bool {
    let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
    keys.into_iter().any(|key| spec.annotation(key) == Some("sandbox"))
}

/// The shim's settings that follow from them.
pub fn variables(
    spec: &Spec,
    bundle: &Path,
    environment: &Environment,
) -> Result<Vec<(&'static str, String)>, Error> {
    let docker = docker_container(spec).unwrap_or_default();
    let mut variables = Vec::new();
    // Under Nomad the shim finds its job's and task's names by itself.
    if environment.get("MPS_SHIM_NAME").or(environment.get("NOMAD_JOB_NAME")).is_none() {
        let in_docker = docker.service_or_name().map(Into::into);
        let name = pod_name(spec).or(in_docker).or_else(|| podman_name(bundle));
        variables.extend(name.map(|name| ("MPS_SHIM_NAME", name)));
    }
    let stop_signal = spec.annotation("org.opencontainers.image.stopSignal");
    let stop_signal = stop_signal.or(docker.stop_signal.as_deref());
    let number = stop_signal.and_then(|name| signal(name).ok());
    let number =
        number.filter(|number| ![libc::SIGKILL, libc::SIGSTOP, libc::SIGCHLD].contains(number));
    let stop_on = number.and_then(|number| stopping::stop_on(environment, number));
    variables.extend(stop_on.map(|list| ("MPS_SHIM_STOP_ON", list)));

    let timeout = environment.parse("MPS_SHIM_STOP_TIMEOUT", duration)?;
    let extended = environment.parse("MPS_SHIM_MAX_STOP_TIMEOUT", duration)?;
    if let Some(grace) = grace(spec, &docker) {
        let longest = grace.saturating_sub(MARGIN).max(MARGIN / 2);
        let timeout = timeout.or(extended.map(|time| time.min(DEFAULT_TIMEOUT))).or(Some(longest));
        for (name, time) in
            [("MPS_SHIM_STOP_TIMEOUT", timeout), ("MPS_SHIM_MAX_STOP_TIMEOUT", extended)]
        {
            variables.extend(time.map(|time| (name, Brief(time.min(longest)).to_string())));
        }
    }
    Ok(variables)
}

/// Docker puts none of this in the spec.
fn docker_container(spec: &Spec) -> Option<docker::Container> {
    let (source, _) = spec.mounted().find(|(_, destination)| *destination == "/etc/hostname")?;
    docker::Container::beside_hostname(Path::new(source))
}

/// Podman's bundle is `ID/userdata`, beside its lists of containers.
fn podman_name(bundle: &Path) -> Option<String> {
    let own = bundle.parent().filter(|_| bundle.ends_with("userdata"))?;
    let id = own.file_name()?.to_str()?;
    let lists =
        ["containers.json", "volatile-containers.json"].map(|name| own.with_file_name(name));
    let mut all = lists.iter().flat_map(|file| spec::load::<Vec<Value>>(file)).flatten();
    Some(all.find(|container| container["id"] == id)?["names"][0].as_str()?.into())
}

/// From containerd's annotations, or CRI-O's.
fn pod_name(spec: &Spec) -> Option<String> {
    let either = |keys: [&str; 2]| {
        keys.iter().find_map(|key| spec.annotation(&format!("io.kubernetes.{key}")))
    };
    let pod = either(["cri.sandbox-name", "pod.name"])?;
    let container = either(["cri.container-name", "container.name"])?;
    Some(match either(["cri.sandbox-namespace", "pod.namespace"]) {
        None | Some("default") => format!("{pod}/{container}"),
        Some(namespace) => format!("{namespace}/{pod}/{container}"),
    })
}

/// How long after the stop signal the platform kills the container.
fn grace(spec: &Spec, docker: &docker::Container) -> Option<Duration> {
    let of_pod = || spec.annotation("io.kubernetes.pod.terminationGracePeriod")?.parse().ok();
    let of_podman = || {
        let typed = spec.annotation("org.systemd.property.TimeoutStopUSec")?;
        Some(typed.strip_prefix("uint64 ")?.parse::<u64>().ok()? / 1_000_000)
    };
    let grace = of_pod().or_else(of_podman).map(Duration::from_secs).or(docker.stop_timeout)?;
    // The shim takes no time above a year.
    Some(grace.min(Duration::from_secs(365 * 24 * 3600)))
}
