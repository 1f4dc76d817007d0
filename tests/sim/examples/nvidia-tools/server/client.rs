//! The server's view of one client, which lasts until the last of its device files is closed.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;

use mps_shim_sim::channel::Channel;
use mps_shim_sim::clock::{self, MILLISECOND, Nanos};
use mps_shim_sim::device_files::{self, Node};
use mps_shim_sim::machine::{Gpu, MAX_GPUS};
use mps_shim_sim::page::SharedPage;
use mps_shim_sim::protocol::Newcomer;
use mps_shim_sim::registry::User;
use nix::sys::inotify::{AddWatchFlags, Inotify, WatchDescriptor};
use tempfile::TempDir;

/// An exit waits until this long after its last kernel has started,
const EXIT_WAIT_PAST_START: Nanos = 20 * MILLISECOND;
/// but never for longer than this.
const LONGEST_EXIT_WAIT: Nanos = 2000 * MILLISECOND;
/// From the last close of the UVM files until the page tables are gone.
const UNMAPPING: Nanos = 20 * MILLISECOND;

pub struct Context {
    pub id: usize,
    pub gpu: Gpu,
    pub poisoned: bool,
}

pub struct Client {
    pub pid: i32,
    /// Gone once the process is, though another one may still hold its device files.
    pub connection: Option<Channel>,
    pub contexts: Vec<Context>,
    /// Where it had contexts when it went.
    pub last_gpus: Vec<Gpu>,
    pub allocated_mib: [u64; MAX_GPUS],
    pub page: SharedPage,
    pub meeting_memory: Option<File>,
    newcomer: Newcomer,
    directory: TempDir,
    open_files: HashMap<WatchDescriptor, Node>,
    files_made: usize,
    others_closed: Option<Nanos>,
    /// Whether a forked child still had the device files when the client died.
    outlived: bool,
}

impl Client {
    pub fn new(pid: i32, newcomer: Newcomer, page: SharedPage, parent: &Path) -> io::Result<Self> {
        Ok(Self {
            pid,
            connection: None,
            contexts: Vec::new(),
            last_gpus: Vec::new(),
            allocated_mib: [0; MAX_GPUS],
            page,
            meeting_memory: None,
            newcomer,
            directory: TempDir::new_in(parent)?,
            open_files: HashMap::new(),
            files_made: 0,
            others_closed: None,
            outlived: false,
        })
    }

    pub fn open_file(&mut self, node: Node, closes: &Inotify) -> io::Result<File> {
        self.files_made += 1;
        let directory = self.directory.path().join(self.files_made.to_string());
        let (file, path) = device_files::open(&directory, node, self.newcomer.hide_uvm)?;
        let flags = AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_ONESHOT;
        self.open_files.insert(closes.add_watch(&path, flags)?, node);
        Ok(file)
    }

    /// Notes a file's last close, and gives the GPUs on which that pulls memory from running work.
    pub fn file_closed(&mut self, watch: WatchDescriptor, gpus: &[Gpu]) -> Vec<Gpu> {
        let Some(node) = self.open_files.remove(&watch) else { return Vec::new() };
        if node == Node::Witness {
            // Its descriptor lies between these two, so a lone process releases one of them first.
            let is_open = |node| self.open_files.values().any(|&open| open == node);
            self.outlived = is_open(Node::Control) && is_open(Node::Gpu);
        }
        let (now, is_uvm) = (clock::now(), node == Node::Uvm);
        if self.open_files.values().any(|&open| (open == Node::Uvm) == is_uvm) {
            return Vec::new();
        }
        if !is_uvm {
            self.others_closed = Some(now);
            return Vec::new();
        }
        // A real close of the other files would have blocked; nothing can make ours do so.
        // With a forked child, what blocks is one process and what frees the UVM files another.
        let blocked_since = self.others_closed.filter(|_| !self.outlived);
        let is_harmed = |gpu: &Gpu| {
            let work = self.page.work(*gpu);
            let exit_waited_until = blocked_since.map_or(now, |closed| {
                (work.last_start() + EXIT_WAIT_PAST_START).min(closed + LONGEST_EXIT_WAIT)
            });
            let is_stranded = |memory| !work.last_meeting().have_all_come(memory);
            work.is_running_at(now.max(exit_waited_until) + UNMAPPING)
                || (work.health().is_ok() && self.meeting_memory.as_ref().is_some_and(is_stranded))
        };
        gpus.iter().copied().filter(is_harmed).collect()
    }

    pub fn is_forgotten(&self) -> bool {
        self.connection.is_none() && self.open_files.is_empty()
    }

    pub fn as_lingering(&self) -> Option<User> {
        let is_mapped = self.open_files.values().any(|&node| node == Node::Uvm);
        (self.connection.is_none() && is_mapped)
            .then(|| User { gpus: self.last_gpus.clone(), ..self.as_user() })
    }

    pub fn as_user(&self) -> User {
        let mut gpus: Vec<Gpu> = self.contexts.iter().map(|context| context.gpu).collect();
        gpus.sort();
        gpus.dedup();
        User {
            pid: self.pid,
            program: self.newcomer.program.clone(),
            gpus,
            allocated_mib: self.allocated_mib,
        }
    }
}
