//! The pipe directory that the driver will use, and the daemon behind it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use mps_shim_mps::DEFAULT_DIRECTORIES;
use mps_shim_mps::greeting::{self, Greeting, SOCKET};
use mps_shim_protocol::host;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Uid, eaccess};

use super::check::Outlook::{Lasting, MayPass, WrongSettings};
use super::check::{Check, Id};
use super::setting;

pub const VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
const LONGEST_SOCKET_PATH: usize = 107;
const REPLACEMENT_POLL: Duration = Duration::from_millis(100);
const START_DAEMON: &str = "start the control daemon on the host (`mps-shim daemon`)";

const UNDER_SELINUX: &str = "under SELinux a container may not connect to a host's socket, so start \
                             it with `--security-opt label=disable`";

pub struct PipeDirectory {
    pub path: PathBuf,
    /// Whether the variable names it, as opposed to the driver's default.
    named: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SocketIdentity(Option<(u64, i64, i64)>);

impl PipeDirectory {
    pub fn locate() -> Self {
        if let Some(path) = setting(VARIABLE).and(env::var_os(VARIABLE)) {
            return Self { path: path.into(), named: true };
        }
        let live =
            DEFAULT_DIRECTORIES.into_iter().find(|path| greeting::is_listening(Path::new(path)));
        Self { path: live.unwrap_or(DEFAULT_DIRECTORIES[0]).into(), named: false }
    }

    /// Where to look for the host's daemon. It connects to nothing.
    pub fn named_or_default() -> PathBuf {
        setting(VARIABLE).and(env::var_os(VARIABLE)).map_or_else(Self::default_path, Into::into)
    }

    /// The one of the driver's defaults that belongs to the host's daemon, or else the usual one.
    pub fn default_path() -> PathBuf {
        let ours = DEFAULT_DIRECTORIES.into_iter().find(|it| Self::belongs_to_daemon(it.as_ref()));
        ours.unwrap_or(DEFAULT_DIRECTORIES[0]).into()
    }

    /// Whether `mps-shim daemon` serves this directory, or has left a server or orders in it.
    /// NVIDIA's own control daemon makes `control` a socket, and ours makes it a link.
    pub fn belongs_to_daemon(path: &Path) -> bool {
        let kind = |name| path.join(name).symlink_metadata().ok().map(|found| found.file_type());
        kind(host::SOCKET).is_some_and(|kind| kind.is_socket())
            || kind(host::STANDING_ORDERS).is_some()
            || kind(SOCKET).is_some_and(|kind| kind.is_symlink())
    }

    pub fn at(path: PathBuf) -> Self {
        Self { path, named: true }
    }

    /// The GPU's pipe directory, if `path` is that of a cell or a single server, which lie directly
    /// inside it.
    pub fn of_gpu_above(path: &Path) -> Option<PathBuf> {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        path.parent().filter(|parent| Self::belongs_to_daemon(parent)).map(Into::into)
    }

    /// Where a grant sends this process's clients, unless its environment leads there already.
    pub fn granted(cell_directory: Option<&str>) -> Option<Self> {
        let named = Self::named_or_default();
        let above = Self::of_gpu_above(&named);
        match cell_directory {
            Some(cell) => Some(Self::at(above.unwrap_or(named).join(cell))),
            None => above.map(Self::at),
        }
    }

    /// The variable that points a client to this directory. `None` if this is the driver's default.
    pub fn variable(&self) -> Option<(OsString, OsString)> {
        self.named.then(|| (VARIABLE.into(), self.path.clone().into()))
    }

    /// Fails if the mounted directory has been deleted on the host. That happens when Docker
    /// creates a mount's missing source, and the daemon later replaces it.
    pub fn removed(&self) -> Option<Check> {
        fs::metadata(&self.path).is_ok_and(|found| found.nlink() == 0).then(|| {
            Id::PipeDirectory.fail(
                Lasting,
                format!(
                    "the directory that is mounted at {:?} has been removed on the host",
                    self.path
                ),
                "restart this container, which mounts the one that is there now",
            )
        })
    }

    /// Whether any variable shows that this process is meant to run under MPS.
    pub fn is_asked_for() -> bool {
        let mut names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names.any(|name| name.starts_with("CUDA_MPS_") && setting(&name).is_some())
    }

    pub fn captures_unasked(&self) -> bool {
        !Self::is_asked_for() && greeting::is_listening(&self.path)
    }

    /// Whether this process's user is kept from the control socket.
    pub fn is_denied(&self) -> bool {
        eaccess(&self.path.join(SOCKET), AccessFlags::W_OK) == Err(Errno::EACCES)
    }

    pub fn too_long(&self) -> Option<Check> {
        let (path, length) = (&self.path, self.path.join(SOCKET).as_os_str().len());
        (length > LONGEST_SOCKET_PATH).then(|| {
            Id::PipeDirectory.fail(
                WrongSettings,
                format!(
                    "the pipe directory {path:?} is too long: its socket's path has {length} \
                     bytes, and at most {LONGEST_SOCKET_PATH} fit"
                ),
                format!("mount it at a shorter path, and set {VARIABLE} to that"),
            )
        })
    }

    /// Checks what can be seen without connecting. Permissions are left to the probe, which runs as
    /// the workload's user.
    pub(super) fn inspect(&self) -> Check {
        let (id, path, socket) = (Id::PipeDirectory, &self.path, self.path.join(SOCKET));
        if let Some(failure) = self.too_long().or_else(|| self.removed()) {
            return failure;
        }
        let origin = if self.named { "" } else { " (the default, as no variable names another)" };
        let fix = match setting(host::NOMAD_DEVICES) {
            Some(_) => format!(
                "{START_DAEMON}; for Nomad's `exec` driver, also set `exec_tasks = true` in the \
                 configuration of mps-shim-nomad"
            ),
            None => format!(
                "{START_DAEMON}, mount its directory here, and name it in {VARIABLE}; if the \
                 workload starts a control daemon of its own, give the shim --mps off"
            ),
        };
        let absent =
            |state| id.fail(MayPass, format!("the pipe directory {path:?}{origin} {state}"), &fix);
        match fs::metadata(&socket).map_err(|error| error.kind()) {
            Ok(_) | Err(ErrorKind::PermissionDenied) => {
                id.pass(format!("{path:?}{origin} has a control socket"))
            }
            Err(ErrorKind::NotFound) => match fs::read_dir(path).map(|mut all| all.next()) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    absent("is missing: it does not exist")
                }
                Ok(None) => absent("is empty"),
                _ => absent("has files, but no control socket"),
            },
            Err(kind) => id.fail(
                WrongSettings,
                format!("the pipe directory {path:?} cannot be used: {kind}"),
                format!("set {VARIABLE} to the directory that holds the daemon's control socket"),
            ),
        }
    }

    pub(super) fn denied(&self, uid: Uid) -> Check {
        Id::PipeDirectory.fail(
            WrongSettings,
            format!(
                "uid {uid} is not permitted to open the control socket in {:?}: permission denied",
                self.path
            ),
            format!(
                "let that user search the directory and write to the socket, or run as the \
                 daemon's user (--user); {UNDER_SELINUX}"
            ),
        )
    }

    pub(super) fn judge(&self, greeting: Greeting) -> Vec<Check> {
        let (id, path) = (Id::ControlDaemon, &self.path);
        match greeting {
            Greeting::Answered(daemon) => {
                vec![id.pass(format!("it answers, and runs as uid {}", daemon.uid))]
            }
            Greeting::Dead => vec![
                Id::PipeDirectory.fail(
                    MayPass,
                    format!("the pipe directory {path:?} is stale: it was left by a dead daemon"),
                    format!(
                        "{START_DAEMON}; if it made its directory anew, restart this container"
                    ),
                ),
                id.fail(MayPass, "it is dead: nothing listens on its socket", START_DAEMON),
            ],
            Greeting::Silent => vec![id.fail(
                MayPass,
                format!(
                    "the daemon in {path:?} accepts connections and does not answer: it is \
                     stopped or wedged, or another connection holds it"
                ),
                "close any open nvidia-cuda-mps-control session, or replace the daemon \
                 (`mps-shim daemon --on-wedge replace` does that unaided)",
            )],
            Greeting::Failed(Errno::EACCES) => vec![id.fail(
                MayPass,
                format!("connecting to the control socket in {path:?} is not permitted"),
                format!("check the socket's permissions; {UNDER_SELINUX}"),
            )],
            Greeting::Failed(errno) => vec![id.fail(
                MayPass,
                format!("the control socket in {path:?} gave no greeting: {}", errno.desc()),
                "check that the socket is an MPS control daemon's, and read that daemon's log",
            )],
        }
    }

    pub(super) fn check_default(&self) -> Check {
        if !self.captures_unasked() {
            return Id::DefaultDirectory.pass("no daemon captures this process unasked");
        }
        Id::DefaultDirectory.warn(
            format!(
                "a daemon in the default directory {:?} captures this process, which did not ask \
                 for MPS",
                self.path
            ),
            format!(
                "set {VARIABLE}: to that directory if you want MPS, or to an empty one, with \
                 --mps off, to stay out"
            ),
        )
    }

    pub(super) fn socket_identity(&self) -> SocketIdentity {
        let found = fs::metadata(self.path.join(SOCKET)).ok();
        SocketIdentity(found.map(|found| (found.ino(), found.ctime(), found.ctime_nsec())))
    }

    /// Ends when the control socket is no longer this one.
    pub(super) async fn replaced(&self, socket: SocketIdentity) -> Check {
        while self.socket_identity() == socket {
            tokio::time::sleep(REPLACEMENT_POLL).await;
        }
        Id::ControlDaemon.fail(
            MayPass,
            format!("the daemon in {:?} is being replaced", self.path),
            "give it more time with --start-timeout, or read its log if it keeps restarting",
        )
    }
}
