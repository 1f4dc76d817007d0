//! Finds the tenant's processes in `/proc`, which may be that of an outer pid namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, iter};

use mps_shim_linux::procfs;
use mps_shim_linux::{child, signal};
use mps_shim_policy::{Origin, Process, Tree};
use nix::errno::Errno;
use nix::unistd::{Pid, Uid, getpid};

use crate::entry::Entry;
use crate::table::{Scan, Strangers, Table};
use crate::{inits, messages};

struct Member {
    pid: Pid,
    entry: Entry,
    parent: Option<Pid>,
    origin: Origin,
}

/// The tenant's processes: the shim's descendants, and the guests with their descendants. A guest
/// is a process that the shim has adopted from outside, as for `mps-shim exec`.
pub struct Processes {
    own: Own,
    /// Whether the shim is PID 1. Its exit then kills every process in the namespace, so it must
    /// look after clients that it did not start.
    is_init: bool,
    /// Each guest has its start time, to detect the reuse of its pid.
    guests: BTreeMap<Entry, (u64, Origin)>,
    strangers: Strangers,
    /// The processes that the shim may not signal, and has already logged an error about.
    out_of_reach: BTreeSet<Pid>,
    /// Children that have been reaped, though the policy may not have heard. Their pids are free for reuse.
    pub just_reaped: BTreeSet<Pid>,
}

struct Own {
    entry: Entry,
    /// How many pid namespaces below `/proc`'s the shim is.
    depth: usize,
}

impl Own {
    fn read() -> Self {
        let pids = pids_in("/proc/self/status");
        let entry = Entry(pids.first().copied().unwrap_or(getpid().as_raw()));
        Self { entry, depth: pids.len().saturating_sub(1) }
    }
}

impl Processes {
    pub fn new() -> Self {
        let (own, is_init) = (Own::read(), getpid().as_raw() == 1);
        let (guests, strangers, out_of_reach, just_reaped) = Default::default();
        Self { own, is_init, guests, strangers, out_of_reach, just_reaped }
    }

    /// Makes a process of this pid namespace a guest of the tenant.
    pub fn adopt(&mut self, pid: Pid, origin: Origin) -> Option<Entry> {
        let entry = match self.own.depth {
            0 => Entry(pid.as_raw()),
            _ => procfs::all()
                .map(Entry)
                .find(|&entry| self.pid_of(entry) == Some(pid) && self.is_in_namespace(entry))?,
        };
        self.guests.insert(entry, (entry.stat()?.started, origin));
        self.strangers = Strangers::default();
        Some(entry)
    }

    /// Accepts a process whose agent has connected, if it belongs to the tenant. As PID 1, the shim
    /// adopts any process that it can see.
    pub fn admit(&mut self, pid: Pid) -> Option<Entry> {
        self.find(pid).or_else(|| self.is_init.then(|| self.adopt(pid, Origin::Outside))?)
    }

    pub fn find(&mut self, pid: Pid) -> Option<Entry> {
        // Walking up the ancestors is far cheaper than a scan. It works only if `/proc` is of our
        // own pid namespace, and it finds no guests.
        let mut ancestors =
            iter::successors(Some(Entry(pid.as_raw())), |entry| Some(Entry(entry.stat()?.parent)))
                .skip(1);
        if self.own.depth == 0 && ancestors.any(|ancestor| ancestor == self.own.entry) {
            return Some(Entry(pid.as_raw()));
        }
        let members = self.members(&Scan::of_all().table);
        members.into_iter().find(|member| member.pid == pid).map(|member| member.entry)
    }

    pub fn pids(&mut self) -> impl Iterator<Item = Pid> + use<> {
        self.members(&Scan::of_all().table).into_iter().map(|member| member.pid)
    }

    pub fn signal(&mut self, pid: Pid, number: i32) {
        if self.just_reaped.contains(&pid) || signal::send(pid, number) != Err(Errno::EPERM) {
            return;
        }
        let Some(entry) = self.find(pid) else { return };
        let uids = procfs::numbers(&entry.path("status"), "Uid:").unwrap_or_default();
        let sent = uids.first().map(|&uid| signal::send_as(Uid::from_raw(uid), pid, number));
        if sent == Some(Err(Errno::EPERM)) && self.out_of_reach.insert(pid) {
            messages::may_not_signal(pid, number);
        }
    }

    pub fn tree(&mut self, has_agent: impl Fn(Pid) -> bool) -> Tree {
        let has_children = child::has_children();
        if !has_children && !self.is_init && self.guests.is_empty() {
            return Tree::default();
        }
        let Scan { table, is_partial, .. } = self.scan();
        if !is_partial {
            self.guests.retain(|entry, _| table.contains_key(entry));
        }
        if self.is_init {
            self.adopt_outside_clients(&table);
        }
        let members = self.members(&table);
        let relays = |entry: &Entry| inits::signals_a_group(&table[entry].name, *entry);
        let inits: Vec<_> = members.iter().map(|member| member.entry).filter(relays).collect();
        let below_inits = table.values().filter(|stat| inits.contains(&Entry(stat.parent)));
        let groups: Vec<_> = below_inits.map(|stat| stat.group).collect();
        let process = |Member { pid, entry, parent, origin }| {
            let stat = &table[&entry];
            let mut process =
                Process { parent, origin, is_stopped: stat.is_stopped, ..Process::default() };
            process.is_told_by_an_init = groups.contains(&stat.group) && !inits.contains(&entry);
            process.uses_gpu = has_agent(pid) || entry.uses_gpu(stat);
            if process.uses_gpu && !has_agent(pid) {
                (process.handled, process.pending) = entry.signals();
                process.is_outside_mps = entry.is_outside_mps();
            }
            (pid, process)
        };
        let processes = members.into_iter().map(process).collect();
        Tree { processes, has_children, is_partial }
    }

    fn scan(&mut self) -> Scan {
        // PID 1 has no strangers, since any process of its container may become a client.
        if self.is_init {
            return Scan::of_all();
        }
        self.strangers
            .scan_others(|entry| entry == self.own.entry || self.guests.contains_key(&entry))
    }

    /// Adopts only processes that use the GPU, since a shell or a health check that `docker exec`
    /// started must not hold up a stop.
    fn adopt_outside_clients(&mut self, table: &Table) {
        for (&entry, stat) in table {
            let parent = |entry: &Entry| Some(Entry(table.get(entry)?.parent));
            let mut lineage = iter::successors(Some(entry), parent).take(table.len());
            if !lineage.any(|above| above == self.own.entry || self.guests.contains_key(&above))
                && self.is_in_namespace(entry)
                && entry.uses_gpu(stat)
            {
                self.guests.insert(entry, (stat.started, Origin::Outside));
            }
        }
    }

    /// Parents come before their children.
    fn members(&self, table: &Table) -> Vec<Member> {
        let mut children: BTreeMap<Entry, Vec<Entry>> = BTreeMap::new();
        for (&entry, stat) in table {
            children.entry(Entry(stat.parent)).or_default().push(entry);
        }
        let guests = self.guests.iter().filter(|(entry, (started, _))| {
            table.get(entry).is_some_and(|stat| stat.started == *started)
        });
        // The guests come last, so that one that is a descendant too counts as a descendant.
        let mut pending: Vec<_> = guests.rev().map(|(&it, guest)| (it, None, guest.1)).collect();
        let own = children.remove(&self.own.entry).into_iter().flatten();
        pending.extend(own.map(|entry| (entry, None, Origin::Workload)));

        let mut members: Vec<Member> = Vec::new();
        while let Some((entry, parent, origin)) = pending.pop() {
            let is_known = origin != Origin::Workload && members.iter().any(|it| it.entry == entry);
            let Some(pid) = self.pid_of(entry).filter(|_| !is_known) else { continue };
            members.push(Member { pid, entry, parent, origin });
            let below = children.remove(&entry).into_iter().flatten();
            pending.extend(below.map(|child| (child, Some(pid), origin)));
        }
        members
    }

    fn is_in_namespace(&self, entry: Entry) -> bool {
        let namespace = |entry: Entry| fs::read_link(entry.path("ns/pid")).ok();
        self.own.depth == 0 || namespace(entry) == namespace(self.own.entry)
    }

    fn pid_of(&self, entry: Entry) -> Option<Pid> {
        let pid = match self.own.depth {
            0 => entry.0,
            depth => *pids_in(&entry.path("status")).get(depth)?,
        };
        Some(Pid::from_raw(pid))
    }
}

/// A process's pids, from `/proc`'s namespace inward.
fn pids_in(status: &str) -> Vec<i32> {
    procfs::numbers(status, "NSpid:").unwrap_or_default()
}
