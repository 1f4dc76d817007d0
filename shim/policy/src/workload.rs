//! One run of the workload: what is known of it, and what calls for its stop.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{Code, Order, Report};
use nix::unistd::Pid;

use crate::agentless::Agentless;
use crate::client::{Client, Step};
use crate::clients::Clients;
use crate::event::{Action, Cause, ClientId, Event, Note};
use crate::rules::{OnFault, Rules};
use crate::tree::Tree;
use crate::turn::Turn;

pub struct Workload {
    pub began: Instant,
    pub main: Main,
    pub resident_probe: Option<Pid>,
    pub mps_required: bool,
    /// Overrides the workload's own status.
    pub verdict: Option<Exit>,
    pub fault: Option<Code>,
    pub is_innocent: bool,
    pub clients: Clients,
    pub agentless: Agentless,
    pub has_had_partial_scan: bool,
    pub notified: Notified,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Main {
    Alive(Pid),
    Ended(Exit),
}

impl Main {
    pub fn pid(self) -> Option<Pid> {
        if let Self::Alive(pid) = self { Some(pid) } else { None }
    }
}

/// What the workload has said through `sd_notify`.
#[derive(Default)]
pub struct Notified {
    pub ready: bool,
    pub stopping: bool,
    pub status: Option<String>,
}

impl Workload {
    pub fn new(main: Pid, resident_probe: Option<Pid>, mps_required: bool, began: Instant) -> Self {
        let (verdict, fault, is_innocent, clients, agentless, notified) = Default::default();
        let main = Main::Alive(main);
        Self {
            began,
            main,
            resident_probe,
            mps_required,
            verdict,
            fault,
            is_innocent,
            clients,
            agentless,
            has_had_partial_scan: false,
            notified,
        }
    }

    /// Gives the cause for a stop, if the event is one.
    pub fn apply(&mut self, event: Event, is_stopping: bool, turn: &mut Turn) -> Option<Cause> {
        match event {
            Event::Signal(signal) if turn.rules.stop_on.contains(&signal) => {
                return Some(Cause::Signal(signal));
            }
            Event::Signal(signal) => turn.signal(self.main.pid()?, signal),
            Event::StopCommand => return Some(Cause::Command),
            Event::StopDirective(reason) => return Some(Cause::Directive(reason)),
            Event::NotAdmitted(_) | Event::OverBudget { .. } if is_stopping => {}
            Event::OverBudget { reason, largest } => {
                return self.end_overrun(reason, largest, turn);
            }
            Event::NotAdmitted(reason) => {
                turn.note(Note::NotAdmitted(reason));
                self.verdict = Some(Exit::MpsUnavailable);
                return Some(Cause::NotAdmitted);
            }
            Event::Innocent => self.is_innocent = true,
            Event::Reaped { pid, exit } if self.main == Main::Alive(pid) => {
                self.main = Main::Ended(exit);
                return Some(Cause::MainEnded);
            }
            Event::Reaped { pid, exit } => {
                self.resident_probe.take_if(|probe| *probe == pid)?;
                let links = self.clients.present.extract_if(.., |_, client| client.pid == pid);
                turn.actions.extend(links.map(|(client, _)| Action::Release(client)));
                if !is_stopping {
                    turn.note(Note::ProbeEnded(exit));
                }
            }
            Event::Scanned(tree) => return self.scanned(&tree, is_stopping, turn),
            Event::GpuOpened => self.agentless.gpu_opened(turn.now),
            Event::SeekAgentless => self.agentless.inspect_by(turn.now),
            Event::Linked { client, pid, command } => {
                turn.note(Note::Attached { pid, command: command.clone() });
                self.clients.present.insert(client, Client::new(pid, command, turn.now));
            }
            Event::Reported { client, report } => {
                let is_beat = matches!(report, Report::Beat { .. });
                let client = self.clients.present.get_mut(&client)?;
                let (pid, before) = (client.pid, client.state.clone());
                client.apply_report(report, turn);
                let after = client.state.clone();
                // Under `--on-fault report`, the workload has replaced its poisoned processes.
                if is_beat
                    && !is_stopping
                    && turn.rules.on_fault == OnFault::Report
                    && !self.clients.any(Client::is_poisoned)
                {
                    self.fault = None;
                }
                return self.client_changed(pid, &before, after, is_stopping, turn);
            }
            Event::Unlinked { client } if self.clients.agentless.contains_key(&client) => {
                self.agentless.inspect_by(turn.now)
            }
            Event::Unlinked { client } => {
                let has_parked_peer = is_stopping
                    && self
                        .clients
                        .linked()
                        .any(|(id, it)| id != client && it.quiet_since().is_some());
                self.clients.present.get_mut(&client)?.unlink(has_parked_peer, turn);
                if !is_stopping {
                    self.arm_peers_of(client, turn);
                }
            }
            Event::LeftWork { client } => self.clients.present.get_mut(&client)?.left_work = true,
            Event::Held { client, pid } => drop(self.clients.agentless.insert(client, pid)),
            Event::NoRoom(pid) => {
                self.agentless.add_reported(pid, turn.now);
                return self.unprotected(Note::NoRoom(pid), turn);
            }
            Event::WorkloadReady => self.notified.ready = true,
            Event::WorkloadStatus(text) => self.notified.status = Some(text),
            Event::WorkloadStopping => self.notified.stopping = true,
            Event::ExtendTimeout(_) => turn.note(Note::ExtensionRefused("no stop is under way")),
            Event::Started { .. } | Event::Tick => {}
        }
        None
    }

    /// Handles a tenant that has stayed over its memory budget. Under `--on-fault clients` the
    /// workload replaces its own processes, so only the largest client is ended, unless that is the
    /// main process.
    fn end_overrun(
        &mut self,
        reason: String,
        largest: Option<Pid>,
        turn: &mut Turn,
    ) -> Option<Cause> {
        let spares_the_rest = turn.rules.on_fault == OnFault::Clients && largest != self.main.pid();
        let mut linked = self.clients.linked().filter(|_| spares_the_rest);
        if let Some((id, client)) = linked.find(|(_, it)| Some(it.pid) == largest) {
            if client.evicted_at.is_none() {
                turn.note(Note::EndingLargest { pid: client.pid, reason });
                client.evicted_at = Some(turn.now);
                client.drain(id, turn.now + turn.rules.drain_timeout, turn);
            }
            return None;
        }
        turn.note(Note::OverBudget(reason));
        self.verdict = Some(Exit::WrongSettings);
        Some(Cause::OverBudget)
    }

    /// When one rank of a job has gone, its launcher sends SIGTERM to the others, whose kernels may
    /// be waiting for it. Unarmed, they would die before anything had seen that they are stuck.
    fn arm_peers_of(&mut self, gone: ClientId, turn: &mut Turn) {
        let probe = self.resident_probe;
        let is_rank = |it: &Client| !it.state.gpus.is_empty() && Some(it.pid) != probe;
        if is_rank(&self.clients.present[&gone]) {
            for (client, _) in self.clients.linked().filter(|(_, it)| is_rank(it) && it.runs_on()) {
                turn.act(Action::Tell { client, order: Order::Arm { signal: libc::SIGTERM } });
            }
        }
    }

    /// What the passing of time calls for while no stop is under way.
    pub fn advance(&mut self, turn: &mut Turn) {
        let now = turn.now;
        self.end_poisoned_clients(turn.rules.fault_grace, turn);
        self.clients.notice_stalls(turn);
        self.clients.notice_long_waits(turn);
        // While the tenant runs on, a client that is leaving waits for no other.
        for (id, client) in self.clients.linked() {
            if client.quiet_since().is_some() {
                client.dismiss(id, turn);
            } else if (client.is_signalled && client.is_draining() && client.has_waited_long)
                || client.eviction_deadline(turn.rules).is_some_and(|time| time <= now)
            {
                client.kill(turn);
            }
        }
        self.clients.release_holds(|hold| now >= hold.until(true), turn);
    }

    /// Ends the poisoned clients under `--on-fault clients`. A client that also uses other GPUs is
    /// drained first, if that can be done in time.
    pub fn end_poisoned_clients(&mut self, grace: Duration, turn: &mut Turn) {
        if turn.rules.on_fault != OnFault::Clients {
            return;
        }
        for (id, client) in self.clients.linked() {
            let Some(since) = client.poisoned_at.filter(|_| client.step != Step::Killed) else {
                continue;
            };
            let deadline = since + turn.rules.fault_grace + turn.rules.drain_timeout;
            if turn.now >= deadline {
                client.kill(turn);
            } else if turn.now >= since + grace {
                client.drain(id, deadline, turn);
            }
        }
        let is_clear = self.verdict.is_none() && !self.clients.any(Client::is_poisoned);
        if self.fault.take_if(|_| is_clear).is_some() {
            turn.note(Note::Recovered);
        }
    }

    pub fn next_wake(&self, rules: &Rules, runs_on: bool) -> Option<Instant> {
        self.clients.next_wake(rules, runs_on).into_iter().chain(self.agentless.inspect_at).min()
    }

    pub fn wants_scan(&self, now: Instant) -> bool {
        self.agentless.inspect_at.is_some_and(|time| time <= now)
            || self.clients.any(|client| !client.is_linked())
    }

    /// The processes that have the GPU open and no agent.
    pub fn without_agent(&self, tree: &Tree) -> BTreeSet<Pid> {
        let is_known =
            |pid| self.clients.any(|client| client.pid == pid) || self.resident_probe == Some(pid);
        let users = tree.processes.iter().filter(|(_, process)| process.uses_gpu);
        users.map(|(pid, _)| *pid).filter(|&pid| !is_known(pid)).collect()
    }
}
