//! Starts the workload and the resident probe. The `reap` module collects their exits.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use mps_shim_console::exit::{Failure, cannot_run};
use mps_shim_linux::User;
use mps_shim_preflight::gate::Grant;
use mps_shim_preflight::share::Limits;
use mps_shim_preflight::{PIPE_VARIABLE, PipeDirectory};
use mps_shim_protocol::THREAD_PERCENTAGE_VARIABLE;
use nix::unistd::Pid;

/// What the workload and the resident probe have in common.
pub struct Launcher {
    pub user: Option<User>,
    pub variables: BTreeMap<OsString, OsString>,
}

impl Launcher {
    /// Sends clients to the server that was granted. With no grant they inherit the shim's variable.
    pub fn follow_grant(&mut self, grant: Option<&Grant>) {
        let granted = grant.and_then(|it| PipeDirectory::granted(it.cell_directory.as_deref()));
        self.variables.remove(OsStr::new(PIPE_VARIABLE));
        self.variables.extend(granted.and_then(|it| it.variable()));
    }

    pub fn follow_limits(&mut self, limits: &Limits) {
        self.variables.extend(
            limits
                .workload_variables()
                .into_iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
    }

    pub fn workload(&self, line: &[OsString], terminal: Option<RawFd>) -> Result<Pid, Failure> {
        let mut command = self.command(&line[0]);
        mps_shim_linux::inherited::restore_in(command.args(&line[1..]), terminal);
        start(&mut command).map_err(|error| cannot_run(&line[0], &error))
    }

    pub fn resident_probe(&self) -> io::Result<Pid> {
        let smallest = [(THREAD_PERCENTAGE_VARIABLE, "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
        let mut command = self.command("/proc/self/exe".as_ref());
        command.arg0("mps-shim").args(["probe", "--resident"]).envs(smallest);
        start(command.stdin(Stdio::null()).stdout(Stdio::null()))
    }

    fn command(&self, program: &OsStr) -> Command {
        let mut command = Command::new(program);
        // The child gets its own process group, so that a signal to the shim's group does not reach
        // it twice.
        command.envs(&self.variables).process_group(0);
        if let Some(user) = self.user {
            user.apply(&mut command);
        }
        command
    }
}

fn start(command: &mut Command) -> io::Result<Pid> {
    command.spawn().map(|child| Pid::from_raw(child.id().cast_signed()))
}
