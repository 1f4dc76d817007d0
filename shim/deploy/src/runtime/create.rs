//! Wires the shim and MPS into the spec of a container that has a GPU.

use std::env::{self, consts::ARCH};
use std::path::Path;

use mps_shim_console::values;
use mps_shim_mps::DEFAULT_DIRECTORIES;
use serde_json::json;

use super::error::Error;
use super::platform;
use super::spec::{self, ANNOTATION, Changes, Spec, text};
use crate::daemons::{self, node_number};
use crate::environment::{
    CUDA_DEVICES, Environment, PIPE_DIRECTORY, PIPE_VARIABLE, SHIM, TOOLKIT_DEVICES,
};
use crate::first_process::{self, PREFIX, is_shim};
use crate::host_shm;
use crate::wanted::Wanted;
use crate::{note, pick};

const ENGINES_INITS: [&str; 3] = ["/sbin/docker-init", "/run/podman-init", "/dev/init"];
/// The device plugin can name GPUs by mounts below this.
const MOUNTED_NAMES: &str = "/var/run/nvidia-container-devices/";

type Variables = Vec<(&'static str, String)>;

pub async fn edit(bundle: &Path, directory: &Path) -> Result<(), Error> {
    let file = bundle.join("config.json");
    let mut spec: Spec = spec::load(&file)?;
    if !wire(&mut spec, bundle, directory).await? {
        return Ok(());
    }
    // Otherwise the engine would say only that the shim does not exist.
    let root = bundle.join(text(spec.at("root", "/path")));
    let has = |file: String| root.join(file).symlink_metadata().is_ok();
    let loaders = ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"];
    if has(format!("lib/ld-musl-{ARCH}.so.1")) && !loaders.map(String::from).into_iter().any(has) {
        return Err(Error::NoGlibc);
    }
    spec::store(&file, &spec)
}

/// False if the container is left alone.
pub async fn wire(spec: &mut Spec, bundle: &Path, directory: &Path) -> Result<bool, crate::Error> {
    let Some(process) = &spec.process else { return Ok(false) };
    let (environment, mut words) = (process.environment(), process.args.clone());
    if words.is_empty()
        || platform::is_pause(spec)
        || has_shim(spec, &words)
        || !uses_cuda(spec, &environment)
    {
        return Ok(false);
    }
    if environment.parse("MPS_SHIM_RUNTIME", values::switch)? == Some(false) {
        return Ok(false);
    }
    let mut variables = platform::variables(spec, bundle, &environment)?;
    if environment.get("MPS_SHIM_MPS").is_none() {
        variables.push(("MPS_SHIM_MPS", "require".into()));
    }
    if !has_pipes(spec, &environment) {
        variables.extend(attach_gpu(spec, &environment, directory).await?);
        if host_shm::is_wanted(&environment, has_own_shm(spec))? {
            spec.bind(Path::new("/dev/shm"), "/dev/shm", "rw");
        }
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

/// First, behind another init, or mounted in the place of the engine's.
fn has_shim(spec: &Spec, words: &[String]) -> bool {
    let starts_it =
        |pair: &[String]| is_shim(&pair[0]) && ["run", "daemon", "--"].contains(&pair[1].as_str());
    is_shim(&words[0])
        || words.windows(2).any(starts_it)
        || spec.annotation(ANNOTATION).is_some()
        || spec.mounted().any(|(source, destination)| is_shim(source) && destination == words[0])
}

fn uses_cuda(spec: &Spec, environment: &Environment) -> bool {
    // A GPU with no `compute` is for monitoring or graphics.
    let computes = environment
        .get("NVIDIA_DRIVER_CAPABILITIES")
        .is_none_or(|list| list.split(',').any(|name| ["compute", "all"].contains(&name.trim())));
    let by_toolkit = computes && toolkit_names(spec, environment).is_some();
    let declines = environment.hides_gpus() || environment.get(PIPE_VARIABLE) == Some("/dev/null");
    !declines && (by_toolkit || !nodes(spec).is_empty())
}

fn toolkit_names(spec: &Spec, environment: &Environment) -> Option<String> {
    let mounted: Vec<_> =
        spec.mounted().filter_map(|(_, path)| path.strip_prefix(MOUNTED_NAMES)).collect();
    let by_variable = environment.get(TOOLKIT_DEVICES);
    let names = if mounted.is_empty() { by_variable?.into() } else { mounted.join(",") };
    (!["void", "none"].contains(&names.to_lowercase().as_str())).then_some(names)
}

/// The GPUs' device nodes, as CDI adds them. A privileged container has them all unasked, but no driver.
fn nodes(spec: &Spec) -> Vec<&str> {
    let list = |pointer| spec.at("linux", pointer).as_array().into_iter().flatten();
    let is_privileged = list("/resources/devices").any(|rule| {
        rule["allow"] == true && rule["major"].is_null() && ["", "a"].contains(&text(&rule["type"]))
    });
    if is_privileged && !spec.mounted().any(|(_, path)| path.contains("/libcuda.so")) {
        return Vec::new();
    }
    // Without root, an engine mounts them.
    let paths = list("/devices")
        .map(|device| text(&device["path"]))
        .chain(spec.mounted().map(|(_, path)| path));
    paths.filter(|path| node_number(path).is_some()).collect()
}

/// Whether the user or a cluster's plugin has mounted a pipe directory.
fn has_pipes(spec: &Spec, environment: &Environment) -> bool {
    let is_bound = |source: &str| source.starts_with('/');
    spec.mounted().any(|(source, path)| match environment.get(PIPE_VARIABLE) {
        Some(pipes) => is_bound(source) && Path::new(pipes).starts_with(path),
        None => DEFAULT_DIRECTORIES.contains(&path),
    })
}

async fn attach_gpu(
    spec: &mut Spec,
    environment: &Environment,
    directory: &Path,
) -> Result<Variables, daemons::Error> {
    let (mut wanted, by_toolkit) = (Wanted::default(), toolkit_names(spec, environment));
    let is_by_cuda = wanted.fill(by_toolkit.as_deref(), &nodes(spec), environment);
    let picked =
        match daemons::served(directory).and_then(|_| daemons::candidates(directory, &wanted)) {
            Ok(choices) => pick::pick(directory, &wanted, choices).await,
            Err(error) => Err(error),
        };
    let mut variables = vec![(PIPE_VARIABLE, PIPE_DIRECTORY.into())];
    match picked {
        Ok(choice) => {
            // Read-only, so that the tenant cannot replace the sockets that its neighbours use.
            spec.bind(&choice.pipe_directory, PIPE_DIRECTORY, "ro");
            variables.extend(by_toolkit.map(|_| (TOOLKIT_DEVICES, choice.for_toolkit())));
            variables.extend(is_by_cuda.then(|| (CUDA_DEVICES, choice.for_cuda())));
        }
        // Docker's restart policy does not cover a start that fails, as this one would at boot. So
        // the container starts with no pipe directory, and its shim leaves with 69.
        Err(error) if error.may_pass() => {
            note(error);
            variables.push(("MPS_SHIM_START_TIMEOUT", "1s".into()));
            variables.extend(wanted.count.map(|_| (TOOLKIT_DEVICES, "all".into())));
        }
        Err(error) => return Err(error),
    }
    Ok(variables)
}

/// Whether the user has sized or mounted `/dev/shm`, rather than left it to the engine.
fn has_own_shm(spec: &Spec) -> bool {
    let mut mounts =
        spec.mounts.iter().flatten().filter(|mount| mount["destination"] == "/dev/shm");
    !mounts.all(|mount| {
        let mut options = mount["options"].as_array().into_iter().flatten().map(text);
        let is_usual = |size| ["size=65536k", "size=67108864"].contains(&size);
        options.find(|option| option.starts_with("size=")).is_none_or(is_usual)
            && Path::new(text(&mount["source"])).ends_with("shm")
            && !text(&mount["source"]).contains("kubernetes.io~")
    })
}
