//! What is added to a container so that it runs under the shim and under MPS.

use std::env;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use mps_shim_console::values::choice;

use super::environment::Environment;
use super::gpu::{Access, Request};
use super::{Error, Image, Run, daemons, fields, stopping};

/// On the PATH of nearly every image, for `docker exec CONTAINER mps-shim status`.
const SHIM: &str = "/usr/local/bin/mps-shim";
const PIPE_DIRECTORY: &str = "/run/mps";
const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";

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
}

impl Wiring {
    pub fn attach_gpu(&self, run: &mut Run) -> Result<(), Error> {
        if let Some(flag) = run.all("env").find(|flag| flag.pair().0 == PIPE_VARIABLE) {
            return Err(Error::PipeDirectoryGiven(flag.value.clone()));
        }
        let request = Request::take(run)?;
        let choice = daemons::choose(&self.directory, &request.names)?;
        request.grant(run, &choice, self.gpu_access)?;

        // Unlike --mount, this lets a container start at boot and wait for a daemon that is later.
        run.add("volume", format!("{}:{PIPE_DIRECTORY}", mountable(&choice.pipe_directory)?));
        run.set_variable(PIPE_VARIABLE, PIPE_DIRECTORY);

        match (run.last("ipc"), run.last("shm-size")) {
            (None, None) => run.add("ipc", "host"),
            (None, Some(_)) => {
                let note =
                    "--shm-size keeps /dev/shm private; older drivers need --ipc host instead";
                let _ = writeln!(io::stderr(), "mps-shim: {note}");
            }
            (Some(_), _) => {}
        }
        Ok(())
    }

    pub fn attach_shim(&self, run: &mut Run, image: &Image) -> Result<(), Error> {
        let binary = match &self.binary {
            Some(path) => path.clone(),
            None => env::current_exe().map_err(Error::Binary)?,
        };
        let source = format!("source={}", mountable(&binary)?);
        let target = format!("target={SHIM}");
        run.add("mount", fields::join(["type=bind".into(), source, target, "readonly".into()]));

        let environment = Environment::of(run, image)?;
        if environment.get("MPS_SHIM_MPS").is_none() {
            run.set_variable("MPS_SHIM_MPS", "require");
        }
        stopping::agree(run, image, &environment)?;
        put_shim_first(run, image)
    }
}

fn mountable(path: &Path) -> Result<String, Error> {
    let absolute = path::absolute(path).ok().and_then(|path| Some(path.to_str()?.to_owned()));
    absolute.filter(|text| !text.contains(':')).ok_or_else(|| Error::Unmountable(path.into()))
}

fn put_shim_first(run: &mut Run, image: &Image) -> Result<(), Error> {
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

    let mut words = entrypoint.iter().chain(&run.command);
    if !Path::new(words.next().ok_or(Error::NoCommand)?).ends_with("mps-shim") {
        entrypoint.splice(..0, [SHIM, "run", "--"].map(String::from));
    } else if let Some(option) = words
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
        put_shim_first(&mut run, &image)?;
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
            ("/bin/mps-shim --", "img x --stop-timeout", "/bin/mps-shim -- x --stop-timeout"),
        ] {
            assert_eq!(started(entrypoint, line).unwrap(), expected);
        }
        assert!(matches!(started("serve", "--entrypoint= img"), Err(Error::NoCommand)));
        let own_timeout = started("mps-shim run --stop-timeout=1m --", "img");
        assert!(matches!(own_timeout, Err(Error::TimeoutInImage(_))));
    }
}
