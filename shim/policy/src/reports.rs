//! What follows from an agent's reports.

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{Code, Escrow, Report, Standing};
use nix::unistd::Pid;

use super::client::Step;
use super::life::Life;
use super::{Action, Cause, ClientId, Departure, Note, OnFault, OnUnprotected, Turn};

impl Life {
    pub fn reported(&mut self, id: ClientId, report: Report, turn: &mut Turn) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let pid = client.pid;
        let is_draining = client.is_draining();
        match report {
            Report::Standing(mut standing) => {
                standing.fault = client.standing.fault.or(standing.fault);
                let before = std::mem::replace(&mut client.standing, standing.clone());
                client.last_progress = turn.now;
                self.standing_changed(pid, &before, standing, turn);
            }
            Report::Beat { .. } => {
                (client.last_beat, client.last_progress) = (Some(turn.now), turn.now);
                // Under `--on-fault report`, the workload has replaced its poisoned processes.
                if self.stop.is_none() && !self.clients.values().any(|client| client.is_poisoned())
                {
                    self.fault = None;
                }
            }
            Report::Limitation(text) => turn.note(Note::Limitation { pid, text }),
            Report::Armed if matches!(client.step, Step::Arming { .. }) => {
                client.step = Step::Armed
            }
            // An armed client drains unasked when its signal comes.
            Report::Parked
                if is_draining || matches!(client.step, Step::Arming { .. } | Step::Armed) =>
            {
                client.step = Step::Parked
            }
            Report::Quiet { parkings } if is_draining || client.step == Step::Frozen => {
                (client.step, client.fate) = (Step::Killed, Some(Departure::Drained));
                turn.note(Note::Quiet { pid, parkings });
                turn.act(Action::Signal { pid, signal: libc::SIGKILL });
            }
            Report::CannotDrain(obstacle) => {
                turn.note(Note::CannotDrain { pid, obstacle });
                if is_draining {
                    client.step = Step::Stuck;
                }
            }
            Report::Leaving { drained: true, of_signal } => {
                client.fate = Some(if of_signal { Departure::Drained } else { Departure::Exited });
            }
            Report::Leaving { drained: false, .. } => client.left_work = true,
            Report::Descriptors | Report::Armed | Report::Parked | Report::Quiet { .. } => {}
        }
    }

    pub fn unprotected(&mut self, note: Note, turn: &mut Turn) {
        turn.note(note);
        if turn.rules.on_unprotected == OnUnprotected::Exit {
            self.verdict.get_or_insert(Exit::WrongSettings);
            self.begin_stop(Cause::Unprotected, turn);
        }
    }

    fn standing_changed(&mut self, pid: Pid, before: &Standing, after: Standing, turn: &mut Turn) {
        if let (None, Some(code)) = (before.fault, after.fault) {
            self.faulted(pid, code, turn);
        }
        if self.mps_required
            && after.under_mps == Some(false)
            && before.under_mps != after.under_mps
        {
            turn.note(Note::OutsideMps(pid));
            if turn.rules.on_fault != OnFault::Report && self.stop.is_none() {
                self.verdict.get_or_insert(Exit::MpsUnavailable);
                self.begin_stop(Cause::OutsideMps, turn);
            }
        }
        if before.escrow != after.escrow
            && let Escrow::Failed(reason) = after.escrow
        {
            self.unprotected(Note::Unprotected { pid, reason }, turn);
        }
    }

    fn faulted(&mut self, pid: Pid, code: Code, turn: &mut Turn) {
        turn.note(Note::Fault { pid, code });
        self.verdict = Some(Exit::GpuFault);
        if self.fault.is_some() {
            return;
        }
        self.fault = Some(code);
        *turn.counters.faults.entry(code).or_default() += 1;

        if let (Some(signal), None) = (turn.rules.fault_signal, self.main_exit) {
            turn.act(Action::Signal { pid: self.main, signal });
        }
        match &mut self.stop {
            _ if turn.rules.on_fault == OnFault::Report => turn.note(Note::KeepsGpuDown),
            Some(stop) => {
                stop.signal = None;
                stop.hasten(turn.rules.fault_grace, turn);
            }
            None => self.begin_stop(Cause::Fault(code), turn),
        }
    }
}
