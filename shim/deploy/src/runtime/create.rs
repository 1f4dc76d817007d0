//! Wires the shim and MPS into the spec of a container that has a GPU.

use std::env::{self, consts::ARCH};
use std::path::{Path, PathBuf};

use mps_shim_console::values;
use mps_shim_mps::DEFAULT_DIRECTORIES;
use mps_shim_protocol::host::NOMAD_DEVICES;
use serde_json::json;

use super::error::Error;
use super::gpu::Request;
use super::host::Host;
use super::platform;
use super::spec::{self, ANNOTATION, Changes, Spec, text};
use crate::environment::{Environment, PIPE_DIRECTORY, PIPE_VARIABLE, SHIM};
use crate::first_process::{self, PREFIX, is_shim};
use crate::toolkit::Toolkit;
use crate::{host_shm, note};

const ENGINES_INITS: [&str; 3] = ["/sbin/docker-init", "/run/podman-init", "/dev/init"];

pub async fn edit(bundle: &Path, id: &str, host: &Host) -> Result<(), Error> {
    let file = bundle.join("config.json");
    let mut spec: Spec = spec::load(&file)?;
    if !wire(&mut spec, bundle, id, host).await? {
        return Ok(());
    }
    spec::store(&file, &spec)
}

/// False if the container is left alone.
pub async fn wire(spec: &mut Spec, bundle: &Path, id: &str, host: &Host) -> Result<bool, Error> {
    let Some(process) = &spec.process else { return Ok(false) };
    let (environment, mut words) = (process.environment(), process.args.clone());
    if words.is_empty() || platform::is_pause(spec) || has_shim(spec, &words) {
        return Ok(false);
    }
    let (docker, toolkit) = (platform::docker_record(spec, id), Toolkit::behind(&host.next));
    let request =
        Request::read(spec, docker.as_ref().unwrap_or(&Default::default()), &environment, &toolkit);
    let Some(request) = request else { return Ok(false) };
    if environment.parse("MPS_SHIM_RUNTIME", values::switch)? == Some(false) {
        return Ok(false);
    }
    let mut variables = platform::variables(spec, bundle, docker.as_ref(), &environment)?;
    let (share, own_pipes) = (environment.share()?, own_pipes(spec, &environment));
    let (may_lack_cuda, directory) = (request.may_lack_cuda(spec), &host.directory);
    let granted = match &own_pipes {
        Some(pipes) => Ok(request.follow(pipes, spec, directory, &toolkit)),
        None => request.grant(spec, share, directory, &toolkit).await.map_err(crate::Error::from),
    };
    match granted.map_err(Error::from).and_then(|it| check_for_glibc(spec, bundle).map(|()| it)) {
        Err(error) if may_lack_cuda => {
            note(format_args!("this container runs outside MPS: {error}"));
            return Ok(false);
        }
        granted => variables.extend(granted?),
    }
    if environment.get("MPS_SHIM_MPS").is_none() {
        // The gate would fail in a container with no CUDA, so it is switched off there. With no
        // pipe directory, the gate is meant to fail.
        let has_pipes =
            own_pipes.is_some() || spec.mounted().any(|(_, path)| path == PIPE_DIRECTORY);
        variables.push((
            "MPS_SHIM_MPS",
            if may_lack_cuda && has_pipes { "off" } else { "require" }.into(),
        ));
    }
    // Whoever mounts a pipe directory sees to `/dev/shm` too, apart from our Nomad plugin.
    let has_our_pipes = own_pipes.is_none() || environment.get(NOMAD_DEVICES).is_some();
    if has_our_pipes && host_shm::is_wanted(&environment, platform::has_chosen_shm(spec))? {
        spec.bind(Path::new("/dev/shm"), "/dev/shm", "rw");
    }
    spec.bind(&env::current_exe().map_err(crate::Error::Binary)?, SHIM, "ro");

    // The shim does the work of the engine's `--init`.
    if words.len() > 2 && ENGINES_INITS.contains(&words[0].as_str()) && words[1] == "--" {
        words.drain(..2);
    }
    let placement = first_process::place(&words, &environment);
    variables.extend(placement.variables.into_iter().map(|name| (name, "1".into())));
    if let Some(after) = placement.after {
        words.splice(after..after, PREFIX.map(String::from));
    }

    let mut changes = Changes { has_shim: placement.after.is_some(), ..Changes::default() };
    let process = spec.process.as_mut().expect("it was there above");
    process.args = words;
    for (name, value) in variables {
        process.set_variable(name, &value);
        changes.variables.insert(name.into(), (environment.get(name).map(Into::into), value));
    }
    spec.annotations.get_or_insert_default().insert(ANNOTATION.into(), json!(changes).to_string());
    Ok(true)
}

/// Whether the container runs the shim already: as its first process, behind another init, or
/// mounted over the engine's init.
fn has_shim(spec: &Spec, words: &[String]) -> bool {
    let starts_it =
        |pair: &[String]| is_shim(&pair[0]) && ["run", "daemon", "--"].contains(&pair[1].as_str());
    is_shim(&words[0])
        || words.windows(2).any(starts_it)
        || spec.annotation(ANNOTATION).is_some()
        || spec.mounted().any(|(source, destination)| is_shim(source) && destination == words[0])
}

/// Refuses an image that has only musl. The engine's own error would say only that the shim does
/// not exist.
fn check_for_glibc(spec: &Spec, bundle: &Path) -> Result<(), Error> {
    let root = bundle.join(text(spec.at("root", "/path")));
    let has = |file: &str| root.join(file).symlink_metadata().is_ok();
    let loaders = ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"];
    let has_only_musl = has(&format!("lib/ld-musl-{ARCH}.so.1")) && !loaders.into_iter().any(has);
    if has_only_musl { Err(Error::NoGlibc) } else { Ok(()) }
}

/// The host's path of a pipe directory that the user or a cluster's plugin has mounted.
fn own_pipes(spec: &Spec, environment: &Environment) -> Option<PathBuf> {
    let on_host = |(source, path): (&str, &str)| match environment.get(PIPE_VARIABLE) {
        Some(pipes) if source.starts_with('/') => {
            Some(Path::new(source).join(Path::new(pipes).strip_prefix(path).ok()?))
        }
        Some(_) => None,
        None => DEFAULT_DIRECTORIES.contains(&path).then(|| source.into()),
    };
    spec.mounted().filter_map(on_host).last()
}
