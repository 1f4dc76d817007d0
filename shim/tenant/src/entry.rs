//! What `/proc` shows of one process. Where a read fails, each method gives the answer that is
//! safest for that process.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use mps_shim_linux::procfs::{self, Stat};
use mps_shim_policy::SignalSet;
use mps_shim_preflight::PIPE_VARIABLE;
use mps_shim_protocol::{Destination, DeviceNode, PROBE_NAME};

const COMMAND_CHARACTERS: usize = 200;
const DEFAULT_PIPE_DIRECTORIES: [&[u8]; 2] = [b"/tmp/nvidia-mps", b"/run/nvidia-mps"];

/// A process's number in `/proc`, which may be that of an outer pid namespace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry(pub i32);

impl Entry {
    pub fn path(self, file: &str) -> String {
        format!("/proc/{}/{file}", self.0)
    }

    pub fn stat(self) -> Option<Stat> {
        Stat::of(self.0)
    }

    pub fn command(self) -> String {
        let line = fs::read(self.path("cmdline")).unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        line.trim_end_matches('\0').replace('\0', " ").chars().take(COMMAND_CHARACTERS).collect()
    }

    /// A bare fork has only inherited its parent's descriptors, and can queue nothing. A probe,
    /// such as that of `doctor`, runs only an empty kernel.
    pub fn uses_gpu(self, stat: &Stat) -> bool {
        !stat.is_bare_fork
            && stat.name.as_bytes() != PROBE_NAME.to_bytes()
            && match self.uvm_descriptors() {
                Ok(Some(uvm)) => !uvm.is_empty(),
                Ok(None) | Err(_) => self.may_have_driver_threads(),
            }
    }

    /// `None` if no descriptor is listed at all, as when the main thread has ended.
    pub fn uvm_descriptors(self) -> io::Result<Option<Vec<i32>>> {
        let all = procfs::numbered(&self.path("fd"))?;
        let mut uvm = Vec::new();
        for &number in &all {
            match fs::read_link(self.path(&format!("fd/{number}"))) {
                Ok(to) if DeviceNode::of(to.as_os_str().as_bytes()) == Some(DeviceNode::Uvm) => {
                    uvm.push(number)
                }
                Err(error) if !procfs::shows_absence(&error) => return Err(error),
                Ok(_) | Err(_) => {}
            }
        }
        Ok((!all.is_empty()).then_some(uvm))
    }

    /// Another user's descriptors are hidden, but its threads' names are not.
    fn may_have_driver_threads(self) -> bool {
        let is_hidden = |error| !procfs::shows_absence(&error);
        let may_be_one = |thread| {
            let name = fs::read(self.path(&format!("task/{thread}/comm")));
            thread != self.0 && name.map_or_else(is_hidden, |name| name.starts_with(b"cuda"))
        };
        procfs::numbered(&self.path("task"))
            .map_or_else(is_hidden, |threads| threads.into_iter().any(may_be_one))
    }

    /// The signals that the process catches or ignores, and the signals that are pending.
    pub fn signals(self) -> (SignalSet, SignalSet) {
        let status = fs::read(self.path("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let set = |key| {
            let digits = status.lines().find_map(|line| line.strip_prefix(key));
            digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok()).unwrap_or(0)
        };
        (SignalSet(set("SigCgt:") | set("SigIgn:")), SignalSet(set("ShdPnd:")))
    }

    /// Whether its environment leads to no control daemon.
    pub fn is_outside_mps(self) -> bool {
        let has_no_daemon = |directory: &[u8]| {
            let start = self.path(if directory.starts_with(b"/") { "root" } else { "cwd" });
            let control = [start.as_bytes(), directory, b"control"].join(&b'/');
            Path::new(OsStr::from_bytes(&control)).try_exists().is_ok_and(|exists| !exists)
        };
        self.environment().is_some_and(|environment| {
            environment.get(PIPE_VARIABLE).map_or_else(
                || DEFAULT_PIPE_DIRECTORIES.into_iter().all(has_no_daemon),
                has_no_daemon,
            )
        })
    }

    /// The destination that an agent would have reported. `None` if the process is in another mount
    /// namespace, where its paths may mean something else, or if it cannot be inspected.
    pub fn destination(self) -> Option<Destination> {
        let link = |name| fs::read_link(self.path(name)).ok();
        if link("ns/mnt")? != fs::read_link("/proc/self/ns/mnt").ok()? {
            return None;
        }
        let (environment, cwd) = (self.environment()?, link("cwd")?);
        let directory = environment.get(PIPE_VARIABLE).filter(|it| !it.is_empty());
        let visible_devices = environment.get("CUDA_VISIBLE_DEVICES");
        Some(Destination {
            directory: directory.map(|it| cwd.join(OsStr::from_bytes(it)).into()),
            visible_devices: visible_devices.map(|it| String::from_utf8_lossy(it).into()),
        })
    }

    /// `None` unless the environment is intact. A program that sets its own title overwrites it,
    /// and a wrong reading could end the tenant.
    fn environment(self) -> Option<Environment> {
        let environment = Environment(fs::read(self.path("environ")).ok()?);
        let is_intact = environment.variables().all(|variable| variable.contains(&b'='));
        is_intact.then_some(environment)
    }
}

struct Environment(Vec<u8>);

impl Environment {
    fn variables(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split_inclusive(|&byte| byte == 0)
    }

    fn get(&self, name: &str) -> Option<&[u8]> {
        self.variables().find_map(|variable| {
            variable.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.strip_suffix(b"\0")
        })
    }
}
