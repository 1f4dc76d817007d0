//! What the Docker, Compose and Nomad scenarios share: images and a host for containers.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{env, fs};

use mps_shim_tests::{
    Daemon, Finished, Gpu, Process, Spawn, eventually, is_real_gpu, report_skip, stage,
};
use serde_json::Value;

/// Keeps enough work queued for its death to hurt.
pub const VICTIM: &str = "tenant stand=40x10";

/// Text that a shell, YAML, Compose, HCL or Nomad would take for something else.
const AWKWARD: [&str; 9] = [
    "$HOME ${HOME} $$ $${x} $$${y} $",
    "${NOMAD_JOB_NAME} ${attr.kernel.name} ${",
    "%{ if x } %%{ {{ . }} %",
    "it's \"quoted\" `date` \\n \\",
    "two\nlines\t\r \u{1b}[0m \u{85}\u{2028} é 🙂\n",
    "# no: [comment, *alias]",
    "",
    "--",
    "--rm",
];

/// Whether every one of these commands works. If not, the scenario is skipped, or fails in CI.
pub fn has(commands: &[&str]) -> bool {
    if is_real_gpu() {
        report_skip("it needs the simulator");
        return false;
    }
    let works = |line| {
        Command::new("sh").args(["-c", line]).env("CHECKPOINT_DISABLE", "1").finish().status == 0
    };
    let Some(missing) = commands.iter().find(|line| !works(line)) else { return true };
    assert!(env::var("CI").as_deref() != Ok("true"), "CI may not skip this, but `{missing}` fails");
    report_skip(&format!("`{missing}` fails here"));
    false
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("mps-shim-test-{}-{}", process::id(), COUNT.fetch_add(1, Relaxed))
}

pub fn docker(words: &str) -> Command {
    let mut command = Command::new("docker");
    // The classic builder needs no plugin, and asks no registry about a local image.
    command.env("DOCKER_BUILDKIT", "0").args(words.split_whitespace());
    command
}

/// Its standard output, trimmed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Finished { status, stdout, stderr } = command.finish();
    assert_eq!(status, 0, "{command:?}\n{stdout}{stderr}");
    stdout.trim().into()
}

pub fn inspect(container: &str, field: &str) -> String {
    succeed(docker("container inspect --format").args([&format!("{{{{{field}}}}}"), container]))
}

/// Waits until this `mps-shim ps --json` shows a client of the tenant with this name or container id.
pub fn listed_tenant(ps: &mut Command, name: &str) -> Value {
    let mut found = None;
    eventually(&format!("the daemon lists the tenant {name}"), || {
        let listing: Value = serde_json::from_str(&succeed(ps)).unwrap();
        let gpus = listing["gpus"].as_array().unwrap().iter();
        let mut tenants = gpus.flat_map(|gpu| gpu["tenants"].as_array().unwrap());
        let is_it = |it: &Value| {
            it["name"] == name || it["container"].as_str().is_some_and(|id| name.starts_with(id))
        };
        found = tenants.find(|it| is_it(it) && it["clients"][0].is_object()).cloned();
        found.is_some()
    });
    found.unwrap()
}

/// Removed when dropped.
pub struct Image(pub String);

impl Image {
    fn reserve() -> Self {
        // Nomad would try to pull `latest`.
        Self(format!("{}:local", unique_name()))
    }

    /// Shared by the scenarios that run at the same time.
    pub fn simulator() -> Arc<Self> {
        static SHARED: Mutex<Weak<Image>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        shared.upgrade().unwrap_or_else(|| {
            let image = Arc::new(Self::reserve());
            let mut script = Command::new(repository("docker/simulator-image"));
            succeed(script.arg(&image.0).arg(stage().root()));
            *shared = Arc::downgrade(&image);
            image
        })
    }

    pub fn build(context: &Path, options: &str) -> Self {
        let image = Self::reserve();
        let build = format!("build --no-cache --force-rm --tag {} {options}", image.0);
        succeed(docker(&build).arg(context));
        image
    }

    pub fn shim() -> Self {
        let context = tempfile::tempdir().unwrap();
        fs::copy(stage().shim(), context.path().join("mps-shim")).unwrap();
        fs::copy(repository("docker/shim/Dockerfile"), context.path().join("Dockerfile")).unwrap();
        Self::build(context.path(), "")
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        docker("image rm").arg(&self.0).finish();
    }
}

/// A simulated GPU whose daemon will be in [`Host::directory`], and the containers on it.
pub struct Host {
    pub name: String,
    daemon: Option<Process>,
    pub gpu: Gpu,
    pub image: Arc<Image>,
}

impl Host {
    pub fn without_daemon() -> Self {
        Self::with_gpus(1)
    }

    /// With no daemon yet.
    pub fn with_gpus(count: usize) -> Self {
        let gpu = Gpu::setup().gpus(count).daemon(Daemon::NotStarted).start();
        fs::remove_dir(gpu.pipe_directory()).unwrap();
        symlink("run/0", gpu.pipe_directory()).unwrap();
        Self { name: unique_name(), daemon: None, gpu, image: Image::simulator() }
    }

    pub fn start() -> Self {
        Self::with_daemon(1)
    }

    pub fn with_daemon(gpus: usize) -> Self {
        let mut host = Self::with_gpus(gpus);
        host.start_daemon();
        host
    }

    /// With no hold, so that whatever protects a neighbour is the shim.
    pub fn start_daemon(&mut self) {
        self.daemon = None;
        let mut daemon = self.gpu.shim("daemon --hold 0 --directory");
        let daemon = daemon.arg(self.directory()).env_remove("CUDA_MPS_PIPE_DIRECTORY").start();
        let health = format!("health --shim {}", daemon.pid());
        eventually("the daemon is ready", || self.gpu.shim(&health).finish().status == 0);
        self.daemon = Some(daemon);
    }

    pub fn tenant(&self, name: &str) -> Value {
        listed_tenant(self.gpu.shim("ps --json --directory").arg(self.directory()), name)
    }

    /// Runs one of the operator's commands.
    pub fn order(&self, words: &str) -> String {
        succeed(self.gpu.shim(words).env("MPS_SHIM_DIRECTORY", self.directory()))
    }

    pub fn directory(&self) -> PathBuf {
        self.gpu.directory().join("run")
    }

    /// `mps-shim docker OPTIONS run`, for an image that brings its own driver.
    pub fn shim_docker(&self, options: &str) -> Command {
        let directory = self.directory().display().to_string();
        let ours = format!("--gpu-access manual --directory {directory} {options}");
        self.gpu.shim(&format!("docker {ours} run --label {}", self.name))
    }

    /// A container under the shim. `IMAGE` among the words stands for the simulator's.
    pub fn run(&self, words: &str) -> Command {
        let mut command = self.shim_docker("");
        command.args(self.words(words));
        command
    }

    /// A container under MPS, with no shim.
    pub fn run_unprotected(&self, words: &str) -> Command {
        let (name, pipes) = (&self.name, self.gpu.pipe_directory().display().to_string());
        let mps = format!("--ipc host -v {pipes}:/pipes -e CUDA_MPS_PIPE_DIRECTORY=/pipes");
        let mut command = docker(&format!("run --label {name} {mps}"));
        command.args(self.words(words));
        command
    }

    pub fn words(&self, words: &str) -> Vec<String> {
        words.replace("IMAGE", &self.image.0).split_whitespace().map(Into::into).collect()
    }

    /// Prints a container that writes down the awkward text it gets, as a variable and as arguments.
    pub fn print_awkward(&self, form: &str, options: &str) -> String {
        let mut command = self.shim_docker(&format!("--print {form}"));
        command.args(self.words(options)).args(["-e", &format!("TEXT={}", AWKWARD.concat())]);
        command.args(["-v", &format!("{}:/out", self.gpu.directory().display()), &self.image.0]);
        let script = r#"printf '<%s>' "${TEXT}" "$@" END >/out/text"#;
        succeed(command.args(["sh", "-c", script, "sh"]).args(AWKWARD))
    }

    pub fn assert_awkward_text_arrived(&self) {
        let read = || fs::read_to_string(self.gpu.directory().join("text")).unwrap_or_default();
        eventually("the container has written its text", || read().ends_with("<END>"));
        assert_eq!(read(), format!("<{}><{}><END>", AWKWARD.concat(), AWKWARD.join("><")));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let ours =
            docker(&format!("ps --all --quiet --filter label={}", self.name)).finish().stdout;
        docker(&format!("rm --force --volumes {ours}")).finish();
    }
}
