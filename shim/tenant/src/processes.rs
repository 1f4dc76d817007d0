//! Finds the tenant's processes in `/proc`, which may be that of an outer pid namespace.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::{fs, iter};

use mps_shim_linux::procfs::{self, Stat};
use mps_shim_policy::{Process, Tree};
use mps_shim_protocol::DeviceNode;
use nix::unistd::{Pid, getpid};

use crate::reap;

const COMMAND_CHARACTERS: usize = 200;

/// A process's number in `/proc`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Entry(i32);

struct Member {
    pid: Pid,
    entry: Entry,
    parent: Option<Pid>,
    is_guest: bool,
}

/// The shim's descendants, and its guests with theirs.
pub struct Processes {
    own: Entry,
    /// How many pid namespaces below `/proc`'s the shim is.
    depth: usize,
    /// With start times, against the reuse of a pid.
    guests: Vec<(Entry, u64)>,
}

impl Processes {
    pub fn new() -> Self {
        let pids = Entry::pids("self");
        let own = Entry(pids.first().copied().unwrap_or(getpid().as_raw()));
        Self { own, depth: pids.len().saturating_sub(1), guests: Vec::new() }
    }

    /// False if there is no such process.
    pub fn adopt(&mut self, pid: Pid) -> bool {
        let namespace = |entry: Entry| fs::read_link(format!("/proc/{}/ns/pid", entry.0)).ok();
        let entry = match self.depth {
            0 => Some(Entry(pid.as_raw())),
            _ => Entry::all().find(|&entry| {
                self.pid_of(entry) == Some(pid) && namespace(entry) == namespace(self.own)
            }),
        };
        let guest = entry.and_then(|entry| Some((entry, entry.stat()?.started)));
        self.guests.extend(guest);
        guest.is_some()
    }

    pub fn find(&mut self, pid: Pid) -> Option<Entry> {
        // Walking up is far cheaper than a scan, but needs the pid's own entry and no guest's help.
        let mut ancestors =
            iter::successors(Some(Entry(pid.as_raw())), |entry| Some(Entry(entry.stat()?.parent)))
                .skip(1);
        if self.depth == 0 && ancestors.any(|ancestor| ancestor == self.own) {
            return Some(Entry(pid.as_raw()));
        }
        self.members().into_iter().find(|member| member.pid == pid).map(|member| member.entry)
    }

    pub fn pids(&mut self) -> impl Iterator<Item = Pid> + use<> {
        self.members().into_iter().map(|member| member.pid)
    }

    pub fn tree(&mut self) -> Tree {
        let has_children = reap::has_children();
        let members =
            if has_children || !self.guests.is_empty() { self.members() } else { Vec::new() };
        let process = |Member { pid, entry, parent, is_guest }| {
            (pid, Process { parent, is_guest, uses_gpu: entry.uses_gpu() })
        };
        Tree { processes: members.into_iter().map(process).collect(), has_children }
    }

    /// Parents come before their children.
    fn members(&mut self) -> Vec<Member> {
        self.guests.retain(|(entry, started)| {
            entry.stat().is_some_and(|stat| stat.started == *started && !stat.has_ended)
        });
        let is_guest = |entry| self.guests.iter().any(|guest| guest.0 == entry);
        let mut children: HashMap<Entry, Vec<Entry>> = HashMap::new();
        for entry in Entry::all() {
            if let Some(stat) = entry.stat().filter(|stat| !stat.has_ended) {
                children.entry(Entry(stat.parent)).or_default().push(entry);
            }
        }

        let mut members: Vec<Member> = Vec::new();
        // The guests come last, so that one that is a descendant too counts as a descendant.
        let mut pending: Vec<_> = self.guests.iter().map(|guest| (guest.0, None)).collect();
        pending.extend(children.remove(&self.own).into_iter().flatten().map(|entry| (entry, None)));
        while let Some((entry, parent)) = pending.pop() {
            let is_guest = parent.is_none() && is_guest(entry);
            let is_known = is_guest && members.iter().any(|member| member.entry == entry);
            let Some(pid) = self.pid_of(entry).filter(|_| !is_known) else { continue };
            members.push(Member { pid, entry, parent, is_guest });
            pending.extend(
                children.remove(&entry).into_iter().flatten().map(|child| (child, Some(pid))),
            );
        }
        members
    }

    fn pid_of(&self, entry: Entry) -> Option<Pid> {
        let pid = if self.depth == 0 { entry.0 } else { *Entry::pids(entry.0).get(self.depth)? };
        Some(Pid::from_raw(pid))
    }
}

impl Entry {
    fn all() -> impl Iterator<Item = Self> {
        procfs::all().map(Self)
    }

    /// A process's pids, from `/proc`'s namespace inward.
    fn pids(name: impl std::fmt::Display) -> Vec<i32> {
        procfs::numbers(&format!("/proc/{name}/status"), "NSpid:").unwrap_or_default()
    }

    fn stat(self) -> Option<Stat> {
        Stat::of(self.0)
    }

    fn uses_gpu(self) -> bool {
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", self.0)).into_iter().flatten().flatten();
        descriptors
            .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
            .any(|target| DeviceNode::of(target.as_os_str().as_bytes()) == Some(DeviceNode::Uvm))
    }

    pub fn command(self) -> String {
        let line = fs::read(format!("/proc/{}/cmdline", self.0)).unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        line.trim_end_matches('\0').replace('\0', " ").chars().take(COMMAND_CHARACTERS).collect()
    }
}
