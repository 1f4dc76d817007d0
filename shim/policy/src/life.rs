//! One run of the workload, from its start until its last process has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{Code, DISMISSAL};
use nix::unistd::Pid;

use super::client::{Client, Hold, LONGEST_EXIT};
use super::stop::Stop;
use super::{Action, Cause, ClientId, Event, Note, Rules, Turn};
use crate::Tree;

/// Becoming an orphan's parent raises no signal, and nor does the death of a grandchild.
const SCAN_INTERVAL: Duration = Duration::from_millis(20);
/// A process with no agent is looked at twice, since a child has its parent's descriptors until `exec`.
const INSPECTION_DELAY: Duration = Duration::from_millis(500);
/// One that has been reported is looked at again, so that `status` drops it once it has gone.
const REINSPECTION_DELAY: Duration = Duration::from_secs(5);

pub struct Life {
    pub began: Instant,
    pub main: Pid,
    pub main_exit: Option<Exit>,
    pub resident_probe: Option<Pid>,
    pub mps_required: bool,
    /// Overrides the workload's own status.
    pub verdict: Option<Exit>,
    pub fault: Option<Code>,
    pub stop: Option<Stop>,
    pub stop_was_requested: bool,
    pub clients: BTreeMap<ClientId, Client>,
    pub holds: BTreeMap<ClientId, Hold>,
    /// The last scan, if the stop has had one.
    pub tree: Option<Tree>,
    pub words: WorkloadWords,
    inspect_at: Option<Instant>,
    /// Processes with the GPU open and no agent, and whether each has been reported.
    pub suspects: BTreeMap<Pid, bool>,
}

/// What the workload has said through `sd_notify`.
#[derive(Default)]
pub struct WorkloadWords {
    pub ready: bool,
    pub stopping: bool,
    pub status: Option<String>,
}

impl Life {
    pub fn new(main: Pid, resident_probe: Option<Pid>, mps_required: bool, now: Instant) -> Self {
        Self {
            began: now,
            main,
            main_exit: None,
            resident_probe,
            mps_required,
            verdict: None,
            fault: None,
            stop: None,
            stop_was_requested: false,
            clients: BTreeMap::new(),
            holds: BTreeMap::new(),
            tree: None,
            words: WorkloadWords::default(),
            inspect_at: None,
            suspects: BTreeMap::new(),
        }
    }

    pub fn apply(&mut self, event: Event, turn: &mut Turn) {
        match event {
            Event::Signal(signal) if turn.rules.stop_on.contains(&signal) => {
                self.request_stop(Cause::Signal(signal), turn)
            }
            Event::Signal(signal) => self.forward(signal, turn),
            Event::StopCommand => self.request_stop(Cause::Command, turn),
            Event::Reaped { pid, exit } => self.reaped(pid, exit, turn),
            Event::Scanned(tree) => self.scanned(tree, turn),
            Event::GpuOpened => drop(self.inspect_at.get_or_insert(turn.now + INSPECTION_DELAY)),
            Event::Linked { client, pid, command } => {
                turn.note(Note::Attached { pid, command: command.clone() });
                self.clients.insert(client, Client::new(pid, command, turn.now));
            }
            Event::Reported { client, report } => self.reported(client, report, turn),
            Event::Unlinked { client } => {
                self.clients.entry(client).and_modify(|client| client.unlinked_at = Some(turn.now));
            }
            Event::WorkloadReady => self.words.ready = true,
            Event::WorkloadStatus(text) => self.words.status = Some(text),
            Event::WorkloadStopping => self.words.stopping = true,
            Event::ExtendTimeout(asked) => match &mut self.stop {
                Some(stop) => stop.extend(asked, turn),
                None => turn.note(Note::ExtensionRefused("no stop is under way")),
            },
            Event::Started { .. } | Event::Tick => {}
        }
    }

    pub fn next_wake(&self, rules: &Rules, now: Instant) -> Option<Instant> {
        let steps = self
            .stop
            .iter()
            .flat_map(|stop| [stop.drain_at, stop.deadline])
            .filter(|&time| time > now);
        let beating = self.clients.values().filter(|client| !client.is_stalled);
        steps
            .chain(beating.filter_map(|client| client.stalls_at(rules.stall_timeout)))
            .chain(self.holds.values().map(|hold| hold.until(self.stop.is_none())))
            .chain(self.inspect_at)
            .chain(self.wants_scan(now).then(|| now + SCAN_INTERVAL))
            .min()
    }

    pub fn wants_scan(&self, now: Instant) -> bool {
        self.stop.is_some()
            || self.inspect_at.is_some_and(|time| time <= now)
            || self.clients.values().any(|client| !client.is_linked())
    }

    pub fn may_restart(&self) -> bool {
        !self.stop_was_requested
            && matches!(self.verdict, Some(Exit::GpuFault | Exit::MpsUnavailable))
    }

    pub fn client_ids(&self) -> impl Iterator<Item = ClientId> {
        self.clients.keys().chain(self.holds.keys()).copied()
    }

    /// Processes that had the GPU open and no agent at the last scan.
    pub fn strangers(&self) -> BTreeSet<Pid> {
        let is_known = |pid| {
            self.clients.values().any(|client| client.pid == pid)
                || self.resident_probe == Some(pid)
        };
        let processes = self.tree.iter().flat_map(|tree| &tree.processes);
        processes
            .filter(|(pid, process)| process.uses_gpu && !is_known(**pid))
            .map(|(pid, _)| *pid)
            .collect()
    }

    pub fn begin_stop(&mut self, cause: Cause, turn: &mut Turn) {
        if self.stop.is_none() {
            self.stop = Some(Stop::begin(cause, turn));
            self.tree = None;
            if let Some(pid) = self.resident_probe {
                turn.act(Action::Signal { pid, signal: DISMISSAL });
            }
        }
    }

    fn request_stop(&mut self, cause: Cause, turn: &mut Turn) {
        self.stop_was_requested = true;
        match &mut self.stop {
            Some(stop) if stop.signal.is_none() => {
                stop.hasten(turn.rules.stop_timeout - turn.rules.drain_timeout, turn)
            }
            _ => self.begin_stop(cause, turn),
        }
    }

    fn forward(&self, signal: i32, turn: &mut Turn) {
        let is_frozen = self.stop.as_ref().is_some_and(|stop| stop.frozen.contains(&self.main));
        if self.main_exit.is_none() && !is_frozen {
            turn.act(Action::Signal { pid: self.main, signal });
        }
    }

    fn reaped(&mut self, pid: Pid, exit: Exit, turn: &mut Turn) {
        if let Some(tree) = &mut self.tree {
            tree.processes.remove(&pid);
        }
        if pid == self.main && self.main_exit.is_none() {
            self.main_exit = Some(exit);
            self.begin_stop(Cause::MainEnded, turn);
        } else if self.resident_probe.take_if(|probe| *probe == pid).is_some() {
            let links = self.clients.extract_if(.., |_, client| client.pid == pid);
            links.for_each(|(client, _)| turn.act(Action::Release(client)));
            if self.stop.is_none() {
                turn.note(Note::ProbeEnded(exit));
            }
        }
    }

    fn scanned(&mut self, tree: Tree, turn: &mut Turn) {
        let has_left = |client: &Client| {
            let has_gone = |unlinked_at| {
                !tree.processes.contains_key(&client.pid) || turn.now > unlinked_at + LONGEST_EXIT
            };
            client.unlinked_at.is_some_and(has_gone)
        };
        let departed: Vec<_> = self.clients.extract_if(.., |_, client| has_left(client)).collect();
        for (id, client) in departed {
            self.departed(id, &client, turn);
        }
        self.tree = Some(tree);
        if self.inspect_at.take_if(|time| *time <= turn.now).is_some() {
            self.inspect(turn);
        }
    }

    fn departed(&mut self, id: ClientId, client: &Client, turn: &mut Turn) {
        // An agent connects anew when the workload closes its socket, and that is no departure.
        let has_reconnected = self.clients.values().any(|other| other.pid == client.pid);
        if has_reconnected || self.resident_probe == Some(client.pid) {
            return turn.act(Action::Release(id));
        }
        let (pid, kind) = (client.pid, client.departure());
        let since = client.asked_at.or(client.unlinked_at).unwrap_or(turn.now);
        *turn.counters.departures.entry(kind.name()).or_default() += 1;
        turn.note(Note::Departed { pid, kind, took: turn.now - since });
        match client.hold(turn.rules.crash_hold, turn.now) {
            Some(hold) => {
                turn.note(Note::Holding { pid, time: turn.rules.crash_hold });
                self.holds.insert(id, hold);
            }
            None => turn.act(Action::Release(id)),
        }
    }

    fn inspect(&mut self, turn: &mut Turn) {
        let earlier = std::mem::take(&mut self.suspects);
        for pid in self.strangers() {
            match earlier.get(&pid) {
                None => self.inspect_at = Some(turn.now + INSPECTION_DELAY),
                Some(false) => self.unprotected(Note::NoAgent(pid), turn),
                Some(true) => {}
            }
            self.suspects.insert(pid, earlier.contains_key(&pid));
            self.inspect_at.get_or_insert(turn.now + REINSPECTION_DELAY);
        }
    }
}
