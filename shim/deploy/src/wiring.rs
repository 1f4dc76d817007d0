//! What is added to a container so that it runs under the shim and under MPS.

use std::env;
use std::path::{self, Path, PathBuf};

use mps_shim_console::values::choice;
use mps_shim_protocol::host::cell_name;

use super::environment::{Environment, PIPE_DIRECTORY, PIPE_VARIABLE, SHIM};
use super::gpu::{Access, Request};
use super::own_pipes::{OwnPipes, mounts};
use super::print::Format;
use super::{Error, Image, Run, daemons, fields, first_process, host_shm, note, pick, stopping};

/// The engine refuses these sysctls together with `--ipc host`.
const IPC_SYSCTLS: [&str; 4] = ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."];

#[derive(clap::Args)]
#[group(skip)]
pub struct Wiring {
    /// The directory of `mps-shim daemon` on this host
    #[arg(long, env = "MPS_SHIM_DIRECTORY", default_value = "/run/mps-shim")]
    directory: PathBuf,
    /// How the container gets its GPU [default: as the arguments ask for it, or else gpus]
    #[arg(long, env = "MPS_SHIM_GPU_ACCESS", value_name = "HOW", value_parser = choice::<Access>())]
    gpu_access: Option<Access>,
    /// The shim to mount into the container [default: this one]
    #[arg(long, env = "MPS_SHIM_BINARY", value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Share an MPS server only with tenants that give the same name
    #[arg(long, value_name = "NAME", value_parser = cell_name)]
    cell: Option<String>,
    /// The memory budget of all of the container's processes together, such as 8G
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<String>,
    /// `high` runs on an MPS server that only such tenants share, and `low` yields to other tenants
    #[arg(long, value_name = "high|normal|low")]
    priority: Option<String>,
    /// The part of the GPU's multiprocessors that each process may use, such as 25
    #[arg(long, value_name = "PERCENT")]
    gpu_share: Option<String>,
    /// With `--print kubernetes`: copy the shim from this image, and leave the GPU and MPS to the cluster
    #[arg(long, value_name = "IMAGE")]
    pub shim_image: Option<String>,
}

impl Wiring {
    pub async fn attach(&self, run: &mut Run, format: Option<Format>) -> Result<(), Error> {
        for (variable, value) in [
            ("MPS_SHIM_GPU_MEMORY", &self.gpu_memory),
            ("MPS_SHIM_PRIORITY", &self.priority),
            ("MPS_SHIM_GPU_SHARE", &self.gpu_share),
        ] {
            value.iter().for_each(|value| run.set_variable(variable, value));
        }
        // Report a wrong share before the image is pulled.
        Environment::of(run, &Image::default())?.share()?;
        let image = match (&self.shim_image, format) {
            (None, _) => self.attach_gpu(run).await?,
            (Some(_), Some(Format::Kubernetes)) => {
                let environment = Environment::of(run, &Image::default())?;
                Request::take(run, &environment)?;
                Image::of(run).await?
            }
            (Some(_), _) => return Err(Error::ShimImageUnused),
        };
        let environment = Environment::of(run, &image)?;
        // Under Nomad the shim finds its job's and task's names by itself.
        let name = match format {
            Some(Format::Compose | Format::Kubernetes) => Some(run.title()),
            _ => run.name().map(Into::into),
        };
        let require = (!environment.hides_gpus()).then(|| "require".into());
        for (variable, value) in [("MPS_SHIM_MPS", require), ("MPS_SHIM_NAME", name)] {
            if let (None, Some(value)) = (environment.get(variable), value) {
                run.set_variable(variable, value);
            }
        }
        self.cell.iter().for_each(|cell| run.set_variable("MPS_SHIM_CELL", cell));
        self.mount_shim(run)?;
        stopping::agree(run, &image, &environment)?;
        put_shim_first(run, &image, &environment)
    }

    /// A pull can take long, so a wrong GPU is refused before it, and a GPU is picked after it.
    async fn attach_gpu(&self, run: &mut Run) -> Result<Image, Error> {
        let (directory, environment) = (&self.directory, Environment::of(run, &Image::default())?);
        let own_pipes = OwnPipes::find(run, &environment, directory)?;
        if let Some(OwnPipes::Foreign) = own_pipes {
            let image = Image::of(run).await?;
            return add_host_shm(run, &image).map(|()| image);
        }
        let mut request = Request::take(run, &environment)?;
        if let Some(OwnPipes::Served(uuids)) = &own_pipes {
            request.narrow(uuids, directory)?;
        }
        let choices = daemons::candidates(directory, &request.wanted)?;
        let image = Image::of(run).await?;
        let share = Environment::of(run, &image)?.share()?;
        let choice = pick::pick(directory, &request.wanted, share, choices).await?;
        request.grant(run, &choice, self.gpu_access)?;
        if own_pipes.is_none() {
            // Unlike --mount, --volume lets a container start at boot and wait for a daemon that
            // starts later. Read-only, so that the tenant cannot replace the sockets that its
            // neighbours use.
            let on_host = mountable(&choice.pipe_directory)?;
            run.add("volume", format!("{on_host}:{PIPE_DIRECTORY}:ro"));
            run.set_variable(PIPE_VARIABLE, PIPE_DIRECTORY);
        }
        add_host_shm(run, &image)?;
        Ok(image)
    }

    fn mount_shim(&self, run: &mut Run) -> Result<(), Error> {
        if self.shim_image.is_some() || is_mounted(run, SHIM) {
            return Ok(());
        }
        let binary =
            self.binary.clone().map_or_else(env::current_exe, Ok).map_err(Error::Binary)?;
        let (source, target) =
            (format!("source={}", mountable(&binary)?), format!("target={SHIM}"));
        run.add("mount", fields::join(["type=bind".into(), source, target, "readonly".into()]));
        Ok(())
    }
}

/// Gives the container the host's `/dev/shm` if it is wanted: by `--ipc host` where the other
/// options allow it, and otherwise by a mount.
fn add_host_shm(run: &mut Run, image: &Image) -> Result<(), Error> {
    let is_ipc =
        |name: &str| IPC_SYSCTLS.iter().any(|start| name.replace('/', ".").starts_with(start));
    let (has_ipc, has_size) = (run.last("ipc").is_some(), run.last("shm-size").is_some());
    if !host_shm::is_wanted(&Environment::of(run, image)?, has_ipc || has_size)? {
        if has_size && !has_ipc {
            note("--shm-size keeps /dev/shm private; older drivers need --ipc host instead");
        }
    } else if !has_ipc && !has_size && !run.all("sysctl").any(|flag| is_ipc(&flag.value)) {
        run.add("ipc", "host");
    } else if !is_mounted(run, "/dev/shm") {
        run.add("volume", "/dev/shm:/dev/shm");
    }
    Ok(())
}

fn is_mounted(run: &Run, path: &str) -> bool {
    mounts(run).any(|mount| Path::new(&mount.target) == Path::new(path))
}

fn mountable(path: &Path) -> Result<String, Error> {
    let absolute = path::absolute(path).ok().and_then(|path| Some(path.to_str()?.to_owned()));
    absolute.filter(|text| !text.contains(':')).ok_or_else(|| Error::Unmountable(path.into()))
}

fn put_shim_first(run: &mut Run, image: &Image, environment: &Environment) -> Result<(), Error> {
    // As in Docker, any --entrypoint also sets the image's CMD aside.
    let (mut entrypoint, default_command) = match run.take("entrypoint").pop() {
        Some(flag) => (vec![flag.value], None),
        None => (image.entrypoint.clone().unwrap_or_default(), image.cmd.clone()),
    };
    if entrypoint == [""] {
        entrypoint.clear();
    }
    if run.command.is_empty() {
        run.command = default_command.unwrap_or_default();
    }

    let words = [&entrypoint[..], &run.command].concat();
    if !first_process::is_shim(words.first().ok_or(Error::NoCommand)?) {
        let placement = first_process::place(&words, environment);
        placement.variables.iter().for_each(|name| run.set_variable(name, 1));
        if let Some(after) = placement.after {
            entrypoint.extend(run.command.drain(..after.saturating_sub(entrypoint.len())));
            entrypoint.splice(after..after, first_process::PREFIX.map(String::from));
        }
    } else if let Some(option) = words
        .iter()
        .take_while(|word| *word != "--")
        .find(|word| word.starts_with("--stop-timeout") || word.starts_with("--max-stop-timeout"))
    {
        return Err(Error::TimeoutInImage(option.clone()));
    }
    run.entrypoint = entrypoint;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(entrypoint: &str, line: &str) -> Result<String, Error> {
        let image = Image {
            entrypoint: shlex::split(entrypoint),
            cmd: shlex::split("default words"),
            ..Image::default()
        };
        let mut run = Run::from_line(line)?;
        let environment = Environment::of(&run, &image)?;
        put_shim_first(&mut run, &image, &environment)?;
        Ok([run.entrypoint, run.command].concat().join(" ").replace(SHIM, "SHIM"))
    }

    #[test]
    fn the_workload_is_what_docker_would_have_run() {
        for (entrypoint, line, expected) in [
            ("serve -v", "img", "SHIM run -- serve -v default words"),
            ("serve -v", "img --port 1", "SHIM run -- serve -v --port 1"),
            ("", "img", "SHIM run -- default words"),
            ("serve", "--entrypoint sh img", "SHIM run -- sh"),
            ("serve", "--entrypoint '' img ls", "SHIM run -- ls"),
            ("/init", "img", "SHIM run -- /init default words"),
            ("/init", "-e S6_VERBOSITY=1 img", "/init SHIM run -- default words"),
            ("", "-e S6_VERBOSITY=1 img /init serve", "/init SHIM run -- serve"),
            ("", "-e S6_VERBOSITY=1 img /init", "/init"),
            ("/bin/mps-shim --", "img x --stop-timeout", "/bin/mps-shim -- x --stop-timeout"),
        ] {
            assert_eq!(started(entrypoint, line).unwrap(), expected);
        }
        assert!(matches!(started("serve", "--entrypoint= img"), Err(Error::NoCommand)));
        let own_timeout = started("mps-shim run --stop-timeout=1m --", "img");
        assert!(matches!(own_timeout, Err(Error::TimeoutInImage(_))));
    }
}
