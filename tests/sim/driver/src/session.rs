//! What `cuInit` sets up, once in a process.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, io, mem, process, thread};

use libloading::Library;
use mps_shim_sim::code::{self, Result};
use mps_shim_sim::device_files::{self, AT_INIT};
use mps_shim_sim::limits::Limits;
use mps_shim_sim::machine::{self, Gpu};
use mps_shim_sim::page::SharedPage;
use mps_shim_sim::protocol::Newcomer;
use mps_shim_sim::registry::{Entry, Record, User};

use crate::contexts::Contexts;
use crate::link::Link;
use crate::{current, knobs, threads, witness};

const INIT_TIME: Duration = Duration::from_millis(13);

static SESSION: OnceLock<Result<Session>> = OnceLock::new();

thread_local! {
    static INJECTING: Cell<bool> = const { Cell::new(false) };
}

pub enum Mode {
    UnderMps(Link),
    Alone(Entry),
}

pub struct Session {
    pub mode: Mode,
    /// By ordinal.
    pub gpus: Vec<Gpu>,
    pub limits: Limits,
    pub page: SharedPage,
    pub contexts: Contexts,
    pid: u32,
    device_files: Vec<OwnedFd>,
}

/// A second thread blocks here until the first has finished. A failure is final.
pub fn initialize() -> Result {
    if INJECTING.get() {
        return Err(code::NOT_INITIALIZED);
    }
    let session = SESSION.get_or_init(|| {
        inject();
        thread::sleep(INIT_TIME);
        current::prepare()?;
        let session = Session::open()?;
        witness::keep_from_children(&session.device_files);
        threads::start("cuda00001c00008", watch_server)?;
        Ok(session)
    });
    session.as_ref().map_err(|&code| code).and_then(|_| get().map(drop))
}

/// A forked child cannot use its parent's session.
pub fn get() -> Result<&'static Session> {
    let session = SESSION.get().and_then(|session| session.as_ref().ok());
    session.filter(|session| session.pid == process::id()).ok_or(code::NOT_INITIALIZED)
}

#[allow(unsafe_code)]
fn inject() {
    let path = env::var_os("CUDA_INJECTION64_PATH");
    let Some(path) = path.filter(|_| !machine::is_on("MPS_SIM_NO_INJECTION")) else { return };
    INJECTING.set(true);
    // SAFETY: whoever sets the variable vouches for the library and for this signature.
    unsafe {
        if let Ok(library) = Library::new(&path) {
            if let Ok(entry) = library.get::<unsafe extern "C" fn() -> c_int>("InitializeInjection")
            {
                entry();
            }
            mem::forget(library);
        }
    }
    INJECTING.set(false);
}

fn watch_server() {
    if let Ok(Session { mode: Mode::UnderMps(link), page, .. }) = SESSION.wait() {
        link.await_loss();
        page.wake();
    }
    knobs::hang();
}

fn program() -> String {
    env::args_os().next().unwrap_or_default().to_string_lossy().into_owned()
}

impl Session {
    fn open() -> Result<Self> {
        let hide_uvm = machine::is_on("MPS_SIM_NO_UVM");
        let session = match Link::connect(Newcomer { program: program(), hide_uvm }) {
            Some(link) => Self::under_mps(link?)?,
            None => Self::alone(hide_uvm).map_err(|_| code::OPERATING_SYSTEM)?,
        };
        if session.gpus.is_empty() { Err(code::NO_DEVICE) } else { Ok(session) }
    }

    fn under_mps(link: Link) -> Result<Self> {
        let (welcome, mut files) = link.await_admission()?;
        if machine::is_on("MPS_SIM_NEEDS_SHARED_SHM")
            && welcome.shared_memory != machine::shared_memory_identity()
        {
            knobs::crash();
        }
        let page = SharedPage::map(files.remove(0)).map_err(|_| code::OPERATING_SYSTEM)?;
        let session = Self::new(Mode::UnderMps(link), &welcome.gpus, page, files);
        Ok(Self { limits: welcome.limits.with_environment(&session.gpus), ..session })
    }

    fn alone(hide_uvm: bool) -> io::Result<Self> {
        let entry = Entry::claim()?;
        let open = |node| Ok(device_files::open(entry.path(), node, hide_uvm)?.0.into());
        let files = AT_INIT.into_iter().map(open).collect::<io::Result<_>>()?;
        Ok(Self::new(Mode::Alone(entry), &machine::gpus(), SharedPage::create()?.0, files))
    }

    fn new(mode: Mode, offered: &[Gpu], page: SharedPage, files: Vec<OwnedFd>) -> Self {
        Self {
            mode,
            gpus: machine::visible(offered),
            limits: Limits::default(),
            page,
            contexts: Contexts::default(),
            pid: process::id(),
            device_files: files,
        }
    }

    pub fn gpu(&self, ordinal: c_int) -> Result<Gpu> {
        self.gpus.get(ordinal as usize).copied().ok_or(code::INVALID_DEVICE)
    }

    pub fn link(&self) -> Option<&Link> {
        match &self.mode {
            Mode::UnderMps(link) => Some(link),
            Mode::Alone(_) => None,
        }
    }

    /// Shows a process outside MPS to `nvidia-smi`. The server does that for its clients.
    pub fn publish(&self, gpus: Vec<Gpu>) {
        if let Mode::Alone(entry) = &self.mode {
            let owner = User { pid: self.pid as i32, program: program(), gpus, ..User::default() };
            let _ = entry.publish(&Record { owner, ..Record::default() });
        }
    }
}
