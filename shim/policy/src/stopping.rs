//! The four steps of a stop: ask, drain, freeze and kill.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{DISMISSAL, Departure, Order};
use nix::unistd::Pid;

use crate::client::{Client, LONGEST_EXIT, Step};
use crate::event::{Action, Cause, Event, Note};
use crate::freezer::Freezer;
use crate::rules::{OnFault, Rules};
use crate::timeline::Timeline;
use crate::together::Together;
use crate::tree::{Origin, Tree};
use crate::turn::Turn;
use crate::workload::{Main, Workload};

/// How long the stop signal waits for an agent to install its handler.
const ARMING: Duration = Duration::from_millis(500);
/// After the last client has gone, a helper such as `tee` gets this long to finish by itself.
const LINGER: Duration = Duration::from_millis(200);

pub struct Stopping {
    pub workload: Workload,
    pub timeline: Timeline,
    /// The last scan, once the stop has had one.
    tree: Option<Tree>,
    /// Orphans from before the stop, known from the first scan. The main process may still need them.
    daemons: Option<BTreeSet<Pid>>,
    asked: BTreeSet<Pid>,
    freezer: Freezer,
    together: Together,
    last_saw_client: Option<Instant>,
    is_overdue: bool,
}

impl Stopping {
    pub fn begin(workload: Workload, cause: Cause, turn: &mut Turn) -> Self {
        let timeline = Timeline::begin(cause, turn);
        if let Some(pid) = workload.resident_probe {
            turn.signal(pid, DISMISSAL);
        }
        let (tree, daemons, asked, freezer, together, last_saw_client, is_overdue) =
            Default::default();
        Self {
            workload,
            timeline,
            tree,
            daemons,
            asked,
            freezer,
            together,
            last_saw_client,
            is_overdue,
        }
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let next_turn = self.together.next_turn_at.filter(|&time| time > now);
        self.timeline.next_step(now).into_iter().chain(next_turn).min()
    }

    pub fn apply(&mut self, event: Event, turn: &mut Turn) {
        let is_frozen = self.workload.main.pid().is_some_and(|main| self.freezer.has(main));
        match (&event, &mut self.tree) {
            (&Event::ExtendTimeout(asked), _) => return self.timeline.extend(asked, turn),
            (Event::Signal(signal), _) if is_frozen && !turn.rules.stop_on.contains(signal) => {
                return;
            }
            (Event::Scanned(scan), tree) => *tree = Some(scan.clone()),
            (Event::Reaped { pid, .. }, Some(tree)) => drop(tree.processes.remove(pid)),
            _ => {}
        }
        if let Some(cause) = self.workload.apply(event, true, turn) {
            self.timeline.add_cause(&cause, turn);
        }
    }

    /// Gives the exit status once the stop is over.
    pub fn advance(&mut self, turn: &mut Turn) -> Option<Exit> {
        let (now, Timeline { drain_at, deadline, .. }) = (turn.now, &self.timeline);
        let (is_late, is_overdue) = (now >= *drain_at, now >= *deadline);
        // Poisoned clients get no grace here, since the stop signal might make one save a bad
        // checkpoint.
        self.workload.end_poisoned_clients(Duration::ZERO, turn);
        let Workload { main, clients, .. } = &mut self.workload;
        let has_no_process = main.pid().is_none() && self.tree.as_ref().is_some_and(Tree::is_empty);
        let succeeded = *main == Main::Ended(Exit::SUCCESS) && has_no_process;
        clients.notice_stalls(turn);
        clients.notice_long_waits(turn);
        clients.release_holds(|hold| is_overdue || now >= hold.until(succeeded), turn);
        if has_no_process && clients.present.is_empty() && clients.agentless.is_empty() {
            return clients.holds.is_empty().then(|| self.exit());
        }
        if is_overdue {
            return self.kill(turn);
        }
        let users = self.gpu_users(now);
        self.freeze_unprotected(turn);
        if let Some(tree) = &self.tree {
            self.freezer.thaw(tree, self.timeline.signal, turn);
        }
        self.ask(&users, turn);
        if is_late {
            self.drain(turn);
            self.freeze(turn);
            // After a fault nobody is asked to leave, so what outlasts the clients is not waited for.
            if self.timeline.signal.is_none() && self.clients_have_gone(now) && self.tree.is_some()
            {
                turn.act(Action::KillAll);
            }
        }
        let Workload { clients, resident_probe, .. } = &mut self.workload;
        let clients = clients.linked().filter(|(_, client)| Some(client.pid) != *resident_probe);
        self.together.advance(clients, self.timeline.deadline, turn);
        None
    }

    pub fn will_restart(&self, rules: &Rules) -> bool {
        rules.on_fault == OnFault::Restart
            && !self.timeline.was_requested
            && matches!(self.workload.verdict, Some(Exit::GpuFault | Exit::MpsUnavailable))
    }

    fn exit(&self) -> Exit {
        match (self.workload.verdict, self.workload.main) {
            (Some(exit), _) | (None, Main::Ended(exit)) => exit,
            (None, Main::Alive(_)) => Exit::Signal(libc::SIGKILL),
        }
    }

    fn without_agent(&self) -> BTreeSet<Pid> {
        self.tree.as_ref().map(|tree| self.workload.without_agent(tree)).unwrap_or_default()
    }

    /// Every process that has the GPU open, with an agent or without.
    fn gpu_users(&mut self, now: Instant) -> BTreeSet<Pid> {
        let mut users = self.without_agent();
        users.extend(self.workload.clients.present.values().map(|client| client.pid));
        users.retain(|&pid| Some(pid) != self.workload.resident_probe);
        if !users.is_empty() {
            self.last_saw_client = Some(now);
        }
        users
    }

    fn clients_have_gone(&self, now: Instant) -> bool {
        self.last_saw_client.is_none_or(|seen| now >= seen + LINGER)
    }

    /// Freezes each client that has no agent and no hold. It would otherwise die of the stop signal
    /// with its work in flight, whoever passes that signal on. In a stopped process the signal
    /// stays pending.
    fn freeze_unprotected(&mut self, turn: &mut Turn) {
        let (Some(tree), Some(signal)) = (&self.tree, self.timeline.signal) else { return };
        let held = &self.workload.clients.agentless;
        let is_held = |pid| !turn.rules.crash_hold.is_zero() && held.values().any(|&it| it == pid);
        let mut clients = self.workload.without_agent(tree);
        clients.retain(|&pid| tree.processes[&pid].dies_of(signal) && !is_held(pid));
        clients.into_iter().for_each(|pid| self.freezer.freeze(pid, &[], turn));
    }

    fn ask(&mut self, users: &BTreeSet<Pid>, turn: &mut Turn) {
        let Some(signal) = self.timeline.signal else { return };
        let mut is_arming = false;
        for (id, client) in self.workload.clients.linked() {
            if client.step == Step::Working {
                client.step = Step::Arming { until: turn.now + ARMING };
                client.asked_at = Some(turn.now);
                turn.act(Action::Tell { client: id, order: Order::Arm { signal } });
            }
            is_arming |= matches!(client.step, Step::Arming { until } if turn.now < until);
        }
        let Some(tree) = &self.tree else { return };
        let clients_have_gone = self.clients_have_gone(turn.now);
        let probe = self.workload.resident_probe;
        // A client that has caught the signal may wait for its children, so they count as orphans.
        let is_dying = |pid| self.workload.clients.any(|it| it.pid == pid && it.is_signalled);
        let tops = tree
            .processes
            .iter()
            .filter(|(pid, top)| top.parent.is_none_or(is_dying) && Some(**pid) != probe);
        let daemons = self.daemons.get_or_insert_with(|| tops.clone().map(|top| *top.0).collect());
        let is_late = turn.now >= self.timeline.drain_at;
        if (is_arming || self.freezer.is_settling(tree, ARMING, turn.now)) && !is_late {
            return;
        }

        let main = self.workload.main.pid();
        let leads_to_a_client: BTreeSet<_> =
            users.iter().flat_map(|&user| tree.lineage(user)).collect();
        let others = tops.filter(|(pid, top)| {
            let may_be_needed =
                main.is_some_and(|it| !is_dying(it)) && !is_late && daemons.contains(pid);
            top.origin != Origin::Workload
                || !may_be_needed && (clients_have_gone || leads_to_a_client.contains(pid))
        });
        for pid in main.into_iter().chain(others.map(|(pid, _)| *pid)) {
            if self.asked.insert(pid) {
                turn.signal(pid, signal);
                let told = tree.processes.iter().filter(|(_, it)| it.is_told_by_an_init);
                self.asked.extend(told.map(|(pid, _)| *pid));
            }
        }
    }

    fn drain(&mut self, turn: &mut Turn) {
        let Workload { clients, resident_probe, .. } = &mut self.workload;
        let half_time = turn.now + (self.timeline.deadline - turn.now) / 2;
        for (id, client) in clients.linked().filter(|(_, it)| Some(it.pid) != *resident_probe) {
            client.drain(id, half_time, turn);
        }
    }

    fn freeze(&mut self, turn: &mut Turn) {
        let Some(tree) = &self.tree else { return };
        let mut undrainable = self.workload.without_agent(tree);
        let clients = &mut self.workload.clients;
        for (_, client) in clients.linked().filter(|(_, client)| client.step == Step::Undrainable) {
            client.freeze(turn);
            undrainable.insert(client.pid);
        }
        for pid in undrainable {
            // An ancestor that is draining is spared, since its own threads are parked already.
            let is_parked = |it: &Client| it.is_draining() || it.quiet_since().is_some();
            let is_spared = |pid| clients.any(|client| client.pid == pid && is_parked(client));
            let ancestors = tree.lineage(pid).skip(1).filter(|&pid| !is_spared(pid));
            self.freezer.freeze(pid, &ancestors.collect::<Vec<_>>(), turn);
        }
    }

    fn kill(&mut self, turn: &mut Turn) -> Option<Exit> {
        let mut unsafe_clients = self.without_agent();
        let Workload { clients, resident_probe, .. } = &mut self.workload;
        for (_, client) in clients.linked().filter(|(_, client)| client.step != Step::Killed) {
            // `KillAll` could miss this client: as the orphan of an adopted process, it is no
            // longer in the tree.
            client.kill(turn);
            if client.departure() == Departure::Abrupt && Some(client.pid) != *resident_probe {
                client.fate = Some(Departure::Forced);
                unsafe_clients.insert(client.pid);
            }
        }
        turn.act(Action::KillAll);
        if !std::mem::replace(&mut self.is_overdue, true) {
            turn.note(Note::Deadline { unsafe_clients: unsafe_clients.into_iter().collect() });
        }
        (turn.now >= self.timeline.deadline + LONGEST_EXIT).then(|| {
            let left = self.tree.iter().flat_map(|tree| tree.processes.keys().copied());
            turn.note(Note::Unkillable(left.collect()));
            self.exit()
        })
    }
}
