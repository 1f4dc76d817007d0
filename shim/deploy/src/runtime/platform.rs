//! What the engine or the orchestrator knows about a container: its name, its `/dev/shm`, and how it
//! will be stopped.

use std::path::Path;
use std::time::Duration;

use mps_shim_console::values::{Brief, duration, signal};
use mps_shim_linux::docker;
use serde_json::Value;

use super::spec::{self, Spec, Variables, text};
use crate::Error;
use crate::dockerd::Dockerd;
use crate::environment::Environment;
use crate::stopping::{self, DEFAULT_TIMEOUT, LONGEST_TIMEOUT, MARGIN};

/// From containerd's annotation, or CRI-O's.
fn role_in_pod(spec: &Spec) -> Option<&str> {
    let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
    keys.into_iter().find_map(|key| spec.annotation(key))
}

pub fn is_pause(spec: &Spec) -> bool {
    role_in_pod(spec) == Some("sandbox")
}

/// Whether the user has sized, mounted or shared `/dev/shm`, rather than left it to the engine.
pub fn has_chosen_shm(spec: &Spec) -> bool {
    let mut namespaces = spec.at("linux", "/namespaces").as_array().into_iter().flatten();
    // Every container of a pod joins the pod's IPC namespace, so there joining one is not the
    // user's choice.
    let is_in_pod =
        pod_name(spec).is_some() || spec.annotation("io.kubernetes.cri-o.SandboxID").is_some();
    let joins_another =
        !is_in_pod && namespaces.any(|it| it["type"] == "ipc" && !text(&it["path"]).is_empty());
    let mut mounts =
        spec.mounts.iter().flatten().filter(|mount| mount["destination"] == "/dev/shm");
    joins_another
        || !mounts.all(|mount| {
            let (source, options) = (text(&mount["source"]), mount["options"].as_array());
            let size =
                options.into_iter().flatten().map(text).find(|option| option.starts_with("size="));
            // Docker keeps `/dev/shm` at this path only in the `shareable` IPC mode. That is the
            // user's choice unless it is the engine's default.
            let is_shareable = source.ends_with("/mounts/shm")
                && Dockerd::find()
                    .setting("default-ipc-mode")
                    .is_none_or(|mode| mode != "shareable");
            size.is_none_or(|size| ["size=65536k", "size=67108864"].contains(&size))
                && Path::new(source).ends_with("shm")
                && !source.contains("kubernetes.io~")
                && !is_shareable
        })
}

/// The shim's variables that follow from the container's name, stop signal and grace period.
pub fn variables(
    spec: &Spec,
    bundle: &Path,
    docker: Option<&docker::Container>,
    environment: &Environment,
) -> Result<Variables, Error> {
    let mut variables = Vec::new();
    // Under Nomad the shim finds its job's and task's names by itself.
    if environment.get("MPS_SHIM_NAME").or(environment.get("NOMAD_JOB_NAME")).is_none() {
        let in_docker = docker.and_then(docker::Container::service_or_name).map(Into::into);
        let name = pod_name(spec).or(in_docker).or_else(|| podman_name(bundle));
        variables.extend(name.map(|name| ("MPS_SHIM_NAME", name)));
    }
    let stop_signal = spec.annotation("org.opencontainers.image.stopSignal");
    let stop_signal = stop_signal.or(docker.and_then(|it| it.stop_signal.as_deref()));
    let number = stop_signal.and_then(|name| signal(name).ok());
    let number =
        number.filter(|number| ![libc::SIGKILL, libc::SIGSTOP, libc::SIGCHLD].contains(number));
    let stop_on = number.and_then(|number| stopping::stop_on(environment, number));
    variables.extend(stop_on.map(|list| ("MPS_SHIM_STOP_ON", list)));

    let timeout = environment.parse("MPS_SHIM_STOP_TIMEOUT", duration)?;
    let extended = environment.parse("MPS_SHIM_MAX_STOP_TIMEOUT", duration)?;
    if let Some(grace) = grace(spec, docker) {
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

/// Reads Docker's own record, since Docker puts neither the name nor the stop settings in the spec.
/// The files that it mounts lead to its records, but under `--network container:X` they are X's, so
/// the directory is chosen by `id`.
pub fn docker_record(spec: &Spec, id: &str) -> Option<docker::Container> {
    let mut sources = spec
        .mounted()
        .filter(|(_, path)| ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].contains(path));
    sources.find_map(|(source, _)| {
        docker::Container::read(&Path::new(source).parent()?.with_file_name(id))
    })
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
fn grace(spec: &Spec, docker: Option<&docker::Container>) -> Option<Duration> {
    let of_pod = || spec.annotation("io.kubernetes.pod.terminationGracePeriod")?.parse().ok();
    let of_podman = || {
        let typed = spec.annotation("org.systemd.property.TimeoutStopUSec")?;
        Some(typed.strip_prefix("uint64 ")?.parse::<u64>().ok()? / 1_000_000)
    };
    let of_docker = || {
        let seconds = docker?.stop_seconds.or_else(|| Dockerd::find().default_stop_seconds())?;
        // A negative timeout is one that never ends.
        Some(seconds.try_into().unwrap_or(u64::MAX))
    };
    let seconds = of_pod().or_else(of_podman).or_else(of_docker)?;
    Some(Duration::from_secs(seconds).min(LONGEST_TIMEOUT + MARGIN))
}
