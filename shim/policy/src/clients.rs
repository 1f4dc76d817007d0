//! The workload's clients, and the holds on those that have died.

use std::collections::BTreeMap;
use std::time::Instant;

use nix::unistd::Pid;

use crate::client::{Client, LONGEST_EXIT};
use crate::event::{Action, ClientId, Note};
use crate::hold::Hold;
use crate::rules::Rules;
use crate::tree::Tree;
use crate::turn::Turn;

#[derive(Default)]
pub struct Clients {
    /// A client stays here until its process has gone, which can be after its link has closed.
    pub present: BTreeMap<ClientId, Client>,
    /// The clients that have no agent, but whose UVM descriptors the shim has copied.
    pub agentless: BTreeMap<ClientId, Pid>,
    pub holds: BTreeMap<ClientId, Hold>,
}

impl Clients {
    pub fn ids(&self) -> impl Iterator<Item = ClientId> {
        self.present.keys().chain(self.agentless.keys()).chain(self.holds.keys()).copied()
    }

    pub fn any(&self, is_so: impl Fn(&Client) -> bool) -> bool {
        self.present.values().any(is_so)
    }

    pub fn linked(&mut self) -> impl Iterator<Item = (ClientId, &mut Client)> {
        self.present.iter_mut().filter(|(_, client)| client.is_linked()).map(|(id, it)| (*id, it))
    }

    pub fn next_wake(&self, rules: &Rules, workload_runs_on: bool) -> Option<Instant> {
        let beating = self.present.values().filter(|client| !client.is_stalled);
        let stalls = beating.filter_map(|client| client.stalls_at(rules.stall_timeout));
        let ends = self.present.values().filter_map(|client| client.ends_at(rules));
        let long_waits = self.present.values().filter_map(|client| client.long_wait_at(rules));
        let holds = self.holds.values().map(|hold| hold.until(workload_runs_on));
        let evictions = self
            .present
            .values()
            .filter_map(|it| it.eviction_deadline(rules).filter(|_| workload_runs_on));
        stalls.chain(ends).chain(evictions).chain(long_waits).chain(holds).min()
    }

    pub fn notice_long_waits(&mut self, turn: &mut Turn) {
        for client in self.present.values_mut() {
            if client.long_wait_at(turn.rules).is_some_and(|time| time <= turn.now) {
                client.has_waited_long = true;
                turn.note(Note::LongWait { pid: client.pid, is_waiting: true });
            }
        }
    }

    pub fn notice_stalls(&mut self, turn: &mut Turn) {
        for client in self.present.values_mut() {
            let stalls_at = client.stalls_at(turn.rules.stall_timeout);
            let is_stalled = stalls_at.is_some_and(|time| time <= turn.now);
            match (std::mem::replace(&mut client.is_stalled, is_stalled), is_stalled) {
                (false, true) => turn.note(Note::Stalled(client.pid)),
                (true, false) if stalls_at.is_some() => turn.note(Note::Resumed(client.pid)),
                _ => {}
            }
        }
    }

    pub fn notice_departures(&mut self, tree: &Tree, resident_probe: Option<Pid>, turn: &mut Turn) {
        let has_left = |client: &Client| {
            let has_gone = !tree.is_partial && !tree.processes.contains_key(&client.pid);
            client.unlinked_at.is_some_and(|since| has_gone || turn.now > since + LONGEST_EXIT)
        };
        let departed: Vec<_> = self.present.extract_if(.., |_, client| has_left(client)).collect();
        for (id, client) in departed {
            // An agent connects anew when the workload closes its socket, and that is no departure.
            if self.any(|other| other.pid == client.pid) || resident_probe == Some(client.pid) {
                turn.act(Action::Release(id));
            } else {
                self.departed(id, &client, turn);
            }
        }
        let is_busy = |pid| tree.processes.get(&pid).map_or(tree.is_partial, |it| it.uses_gpu);
        let gone: Vec<_> = self.agentless.extract_if(.., |_, pid| !is_busy(*pid)).collect();
        for (id, pid) in gone {
            self.hold(id, pid, Hold::new(pid, turn.now, turn.rules.crash_hold, true), turn);
        }
    }

    pub fn release_holds(&mut self, is_over: impl Fn(&Hold) -> bool, turn: &mut Turn) {
        let over = self.holds.extract_if(.., |_, hold| is_over(hold));
        over.for_each(|(id, hold)| release(id, hold.pid, turn));
    }

    fn departed(&mut self, id: ClientId, client: &Client, turn: &mut Turn) {
        let (pid, kind) = (client.pid, client.departure());
        let since = client.asked_at.or(client.unlinked_at).unwrap_or(turn.now);
        *turn.counters.departures.entry(kind.name()).or_default() += 1;
        turn.note(Note::Departed { pid, kind, took: turn.now - since });
        self.hold(id, pid, client.hold(turn.rules.crash_hold, turn.now), turn);
    }

    fn hold(&mut self, id: ClientId, pid: Pid, hold: Option<Hold>, turn: &mut Turn) {
        match hold {
            Some(hold) => {
                turn.note(Note::Holding { pid, time: turn.rules.crash_hold });
                self.holds.insert(id, hold);
            }
            None => release(id, pid, turn),
        }
    }
}

/// The note comes first, so that the daemon has it before any fault that the release may cause.
fn release(id: ClientId, pid: Pid, turn: &mut Turn) {
    turn.note(Note::Released(pid));
    turn.act(Action::Release(id));
}
