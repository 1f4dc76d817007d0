//! What the passing of time calls for: above all the four steps of a stop, ask, drain, freeze and kill.

use std::collections::BTreeSet;
use std::time::Duration;

use mps_shim_console::exit::Exit;
use mps_shim_protocol::Order;
use nix::unistd::Pid;

use super::client::{LONGEST_EXIT, Step};
use super::life::Life;
use super::{Action, Departure, Note, Turn};
use crate::Tree;

/// How long the stop signal waits for an agent to install its handler.
const ARMING: Duration = Duration::from_millis(500);

impl Life {
    /// Gives the exit status once this life is over.
    pub fn advance(&mut self, turn: &mut Turn) -> Option<Exit> {
        self.notice_stalls(turn);
        self.release_holds(turn);
        let stop = self.stop.as_ref()?;
        let (drain_at, deadline) = (stop.drain_at, stop.deadline);

        if self.has_no_process() && self.clients.is_empty() {
            return self.holds.is_empty().then(|| self.finish(turn));
        }
        if turn.now >= deadline {
            return self.kill(turn);
        }
        let users = self.gpu_users(turn);
        self.ask(&users, turn);
        if turn.now >= drain_at {
            self.drain(turn);
            self.freeze(turn);
            self.clear_after_fault(turn);
        }
        None
    }

    fn has_no_process(&self) -> bool {
        self.main_exit.is_some() && self.tree.as_ref().is_some_and(Tree::is_empty)
    }

    fn notice_stalls(&mut self, turn: &mut Turn) {
        for client in self.clients.values_mut() {
            let stalls_at = client.stalls_at(turn.rules.stall_timeout);
            let is_stalled = stalls_at.is_some_and(|time| time <= turn.now);
            match (std::mem::replace(&mut client.is_stalled, is_stalled), is_stalled) {
                (false, true) => turn.note(Note::Stalled(client.pid)),
                (true, false) if stalls_at.is_some() => turn.note(Note::Resumed(client.pid)),
                _ => {}
            }
        }
    }

    fn release_holds(&mut self, turn: &mut Turn) {
        let now = turn.now;
        let is_overdue = self.stop.as_ref().is_some_and(|stop| now >= stop.deadline);
        // A successful job is not kept waiting for workers that left an idle GPU by `_exit`.
        let succeeded = self.main_exit == Some(Exit::SUCCESS) && self.has_no_process();
        for (client, _) in self.holds.extract_if(.., |_, hold| {
            is_overdue || now >= hold.until(self.stop.is_none()) || succeeded && !hold.had_queue
        }) {
            turn.act(Action::Release(client));
        }
    }

    /// Every process that has the GPU open, with an agent or without.
    fn gpu_users(&mut self, turn: &Turn) -> BTreeSet<Pid> {
        let mut users = self.strangers();
        users.extend(
            self.clients
                .values()
                .map(|client| client.pid)
                .filter(|&pid| Some(pid) != self.resident_probe),
        );
        if let Some(stop) = self.stop.as_mut().filter(|_| !users.is_empty()) {
            stop.last_saw_client = Some(turn.now);
        }
        users
    }

    fn ask(&mut self, users: &BTreeSet<Pid>, turn: &mut Turn) {
        let Some(stop) = &mut self.stop else { return };
        let Some(signal) = stop.signal else { return };
        let mut is_arming = false;
        for (&id, client) in self.clients.iter_mut().filter(|(_, client)| client.is_linked()) {
            if client.step == Step::Working {
                client.step = Step::Arming { until: turn.now + ARMING };
                client.asked_at = Some(turn.now);
                turn.act(Action::Tell { client: id, order: Order::Arm { signal } });
            }
            is_arming |= matches!(client.step, Step::Arming { until } if turn.now < until);
        }
        let Some(tree) = &self.tree else { return };
        let clients_have_gone = stop.clients_have_gone(turn.now);
        let tops = tree
            .processes
            .iter()
            .filter(|(pid, top)| top.parent.is_none() && Some(**pid) != self.resident_probe);
        let daemons =
            stop.daemons.get_or_insert_with(|| tops.clone().map(|(pid, _)| *pid).collect());
        let is_late = turn.now >= stop.drain_at;
        if is_arming && !is_late {
            return;
        }

        let main_lives = self.main_exit.is_none();
        let leads_to_a_client: BTreeSet<_> =
            users.iter().flat_map(|&user| tree.lineage(user)).collect();
        let others = tops.filter(|(pid, top)| {
            let may_be_needed = main_lives && !is_late && daemons.contains(pid);
            top.is_guest || !may_be_needed && (clients_have_gone || leads_to_a_client.contains(pid))
        });
        for pid in main_lives.then_some(self.main).into_iter().chain(others.map(|(pid, _)| *pid)) {
            if stop.asked.insert(pid) {
                turn.act(Action::Signal { pid, signal });
            }
        }
    }

    fn drain(&mut self, turn: &mut Turn) {
        let Some(stop) = &self.stop else { return };
        let workload =
            self.clients.iter_mut().filter(|(_, client)| Some(client.pid) != self.resident_probe);
        for (&id, client) in workload.filter(|(_, client)| client.is_linked()) {
            client.asked_at.get_or_insert(turn.now);
            match client.step {
                Step::Killed => {}
                _ if client.is_wholly_poisoned() => {
                    client.step = Step::Killed;
                    turn.act(Action::Signal { pid: client.pid, signal: libc::SIGKILL });
                }
                Step::Working | Step::Arming { .. } | Step::Armed => {
                    client.step =
                        Step::Draining { until: turn.now + (stop.deadline - turn.now) / 2 };
                    turn.act(Action::Tell { client: id, order: Order::Drain });
                }
                Step::Draining { until } if turn.now >= until => client.step = Step::Stuck,
                Step::Draining { .. } | Step::Parked | Step::Stuck | Step::Frozen => {}
            }
        }
    }

    fn freeze(&mut self, turn: &mut Turn) {
        let Some(tree) = &self.tree else { return };
        let mut stuck = self.strangers();
        for client in self
            .clients
            .values_mut()
            .filter(|client| client.step == Step::Stuck && client.is_linked())
        {
            client.step = Step::Frozen;
            stuck.insert(client.pid);
        }
        let Some(stop) = &mut self.stop else { return };
        for pid in stuck {
            if !stop.frozen.contains(&pid) {
                turn.note(Note::Frozen(pid));
            }
            // Ancestors first: a job-control shell carries on, and may exit, when its child stops.
            // One that is draining is spared, since its own threads are parked already.
            let is_draining =
                |pid| self.clients.values().any(|client| client.pid == pid && client.is_draining());
            let lineage: Vec<_> = tree.lineage(pid).filter(|&pid| !is_draining(pid)).collect();
            for pid in lineage.into_iter().rev().filter(|&pid| stop.frozen.insert(pid)) {
                turn.act(Action::Signal { pid, signal: libc::SIGSTOP });
            }
        }
    }

    /// After a fault nobody is asked to leave, so what outlasts the clients is not waited for.
    fn clear_after_fault(&self, turn: &mut Turn) {
        let is_clear = self
            .stop
            .as_ref()
            .is_some_and(|stop| stop.signal.is_none() && stop.clients_have_gone(turn.now));
        if is_clear && self.tree.is_some() {
            turn.act(Action::KillAll);
        }
    }

    fn kill(&mut self, turn: &mut Turn) -> Option<Exit> {
        let mut unsafe_clients = self.strangers();
        turn.act(Action::KillAll);
        for client in self
            .clients
            .values_mut()
            .filter(|client| client.is_linked() && client.step != Step::Killed)
        {
            client.step = Step::Killed;
            // It may be the orphan of a guest, and so no longer in the tree.
            turn.act(Action::Signal { pid: client.pid, signal: libc::SIGKILL });
            if client.departure() == Departure::Abrupt && Some(client.pid) != self.resident_probe {
                client.fate = Some(Departure::Forced);
                unsafe_clients.insert(client.pid);
            }
        }
        let stop = self.stop.as_mut()?;
        if !std::mem::replace(&mut stop.is_overdue, true) {
            turn.note(Note::Deadline { unsafe_clients: unsafe_clients.into_iter().collect() });
        }
        (turn.now >= stop.deadline + LONGEST_EXIT).then(|| {
            turn.note(Note::Unkillable(
                self.tree.iter().flat_map(|tree| tree.processes.keys().copied()).collect(),
            ));
            self.finish(turn)
        })
    }

    fn finish(&self, turn: &mut Turn) -> Exit {
        turn.counters.last_stop = self.stop.as_ref().map(|stop| turn.now - stop.began);
        self.verdict.or(self.main_exit).unwrap_or(Exit::Signal(libc::SIGKILL))
    }
}
