//! Sends each client to the server that its tenant was granted, whichever pipe directory the
//! workload's own scripts have named for it.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::Limit;
use mps_shim_policy::Note;
use mps_shim_preflight::gate::Passed;
use mps_shim_preflight::share::Limits;
use mps_shim_preflight::{PIPE_VARIABLE, PipeDirectory, hides_all_gpus};
use mps_shim_protocol::host::Hello;
use mps_shim_protocol::share::{InForce, Priority};
use mps_shim_protocol::{Destination, LONGEST_PIPE_DIRECTORY};
use nix::unistd::Pid;

use crate::input::Inputs;
use crate::registration::Registration;

pub struct Routes {
    /// The registration in the pipe directory of the GPU that the shim was given.
    pub own: Registration,
    /// The registrations for other GPUs, whose pipe directories clients have named.
    others: RefCell<Vec<Registration>>,
    /// The limits on the GPU that the shim was given, as of the workload's latest start.
    pub limits: RefCell<Limits>,
    hello: Hello,
    inputs: Inputs,
    timeout: Option<Limit>,
}

/// How one client gets to its server, when it has named a pipe directory of the host's daemon.
pub struct Route {
    pub registration: Registration,
    pub hides_all_gpus: bool,
    named: PathBuf,
    timeout: Option<Limit>,
}

impl Routes {
    pub fn new(hello: Hello, timeout: Option<Limit>, inputs: Inputs) -> Self {
        let named = PipeDirectory::named_or_default();
        let directory = PipeDirectory::of_gpu_above(&named).unwrap_or(named);
        let own = Registration::new(directory, hello.clone(), inputs.clone());
        let limits = Limits::new(hello.share, &[]).into();
        Self { own, others: RefCell::default(), limits, hello, inputs, timeout }
    }

    /// Sets the limits for a start that the gate has let through, and returns the share that is in
    /// force.
    pub fn take_share(&self, passed: &Passed) -> InForce {
        let terms = passed.grant.as_ref().and_then(|grant| grant.terms.clone());
        let why_no_daemon = match (&passed.grant, &terms) {
            (None, _) => Some("the tenant runs without MPS"),
            (_, None) => Some("no `mps-shim daemon` that gives out shares has admitted the tenant"),
            (_, Some(_)) => None,
        };
        let has_no_figures = terms.as_ref().is_some_and(|it| it.total_bytes.is_none());
        let why_not_reserved =
            why_no_daemon.or(has_no_figures.then_some("the GPU does not report its memory"));
        let why_no_priority = terms
            .as_ref()
            .and_then(|it| it.why_no_priority.clone())
            .or(why_no_daemon.map(Into::into));
        let limits = Limits::new(self.hello.share, &passed.gpus).under(terms);
        let share = limits.share;
        self.limits.replace(limits);
        InForce {
            share,
            why_not_reserved: why_not_reserved
                .filter(|_| share.budget_bytes.is_some())
                .map(Into::into),
            why_no_priority: why_no_priority.filter(|_| share.priority == Priority::High),
        }
    }

    /// The value of `CUDA_MPS_PIPE_DIRECTORY` with which a client need not ask the shim where to
    /// go. An empty value stands for an unset variable, and `None` means that every client must
    /// ask.
    pub fn settled_value(&self) -> Option<OsString> {
        // A start-up script may have changed a limit, so each client must ask.
        if self.limits.borrow().bind_processes() {
            return None;
        }
        let own = self.own.directory();
        let value = match self.own.granted() {
            Some(granted) if granted != PipeDirectory::named_or_default() => granted.into(),
            // The gate was skipped, and yet a script may make the GPUs visible again.
            None if PipeDirectory::belongs_to_daemon(own) => return None,
            _ => std::env::var_os(PIPE_VARIABLE).unwrap_or_default(),
        };
        // A relative path means something else after a `cd`.
        let is_fixed = value.is_empty() || Path::new(&value).is_absolute();
        (is_fixed && value.len() <= LONGEST_PIPE_DIRECTORY).then_some(value)
    }

    /// `None` for a client that names no directory of the host's daemon.
    pub fn find(&self, destination: &Destination) -> Option<Route> {
        let named =
            destination.directory.clone().map_or_else(PipeDirectory::default_path, Into::into);
        let directory = PipeDirectory::of_gpu_above(&named)
            .or_else(|| PipeDirectory::belongs_to_daemon(&named).then(|| named.clone()))?;
        Some(Route {
            registration: self.registration_in(directory),
            hides_all_gpus: destination.visible_devices.as_deref().is_some_and(hides_all_gpus),
            named,
            timeout: self.timeout,
        })
    }

    fn registration_in(&self, directory: PathBuf) -> Registration {
        let mut others = self.others.borrow_mut();
        let is_there = |it: &&Registration| is_same(it.directory(), &directory);
        if let Some(known) = others.iter().chain([&self.own]).find(is_there) {
            return known.clone();
        }
        let new = Registration::new(directory, self.hello.clone(), self.inputs.clone());
        others.push(new.clone());
        new
    }

    /// An admission lasts for one run of the workload.
    pub fn withdraw_from_others(&self) {
        self.others.borrow().iter().for_each(Registration::withdraw);
    }

    /// Whether a daemon has said that it will hold this client's memory if it is stuck.
    pub fn is_covered(&self, pid: Pid) -> bool {
        [&self.own].into_iter().chain(&*self.others.borrow()).any(|it| it.is_covered(pid))
    }

    pub fn report_end(&self, exit: Exit, failure: Option<&str>) {
        let others = self.others.borrow();
        [&self.own].into_iter().chain(&*others).for_each(|it| it.report_end(exit, failure));
    }

    pub fn pass_on(&self, note: &Note) {
        [&self.own].into_iter().chain(&*self.others.borrow()).for_each(|it| it.pass_on(note));
    }
}

impl Route {
    /// The pipe directory for a process that hides every GPU, and so needs no admission. Its
    /// `cuInit` still contacts a server, and the daemon stops a tenant that it finds on the wrong
    /// one.
    pub fn directory_without_asking(&self) -> OsString {
        let granted = self.registration.granted().and_then(|it| std::path::absolute(it).ok());
        granted.map_or("/dev/null".into(), Into::into)
    }

    /// Waits for admission. Gives the client's new pipe directory, unless it has the right one.
    pub async fn follow(&self) -> Result<Option<OsString>, Failure> {
        let granted = self.registration.admit_client(self.timeout).await?;
        if is_same(&granted, &self.named) {
            return Ok(None);
        }
        let granted = PipeDirectory::at(std::path::absolute(granted)?);
        match granted.too_long() {
            // With so long a path, the driver would silently run the client outside MPS.
            Some(check) => Err(Failure::new(Exit::MpsUnavailable, check)),
            None => Ok(Some(granted.path.into())),
        }
    }
}

/// Whether two paths lead to the same directory, even through different links or mounts.
fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    one == other || identity(one).is_some_and(|it| Some(it) == identity(other))
}
