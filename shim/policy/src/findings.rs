//! What follows when a client turns out to be poisoned, unprotected or outside MPS.

use mps_shim_console::exit::Exit;
use mps_shim_protocol::{ClientState, Code, Escrow};
use nix::unistd::Pid;

use crate::event::{Cause, Note};
use crate::rules::{OnFault, OnUnprotected};
use crate::tree::{Origin, Tree};
use crate::turn::Turn;
use crate::workload::{Main, Workload};

/// Each of these methods returns the cause for a stop, if it has found one.
impl Workload {
    pub fn scanned(&mut self, tree: &Tree, is_stopping: bool, turn: &mut Turn) -> Option<Cause> {
        if tree.is_partial && !std::mem::replace(&mut self.has_had_partial_scan, true) {
            turn.note(Note::PartialScan);
        }
        self.clients.notice_departures(tree, self.resident_probe, turn);
        let mut cause = None;
        for pid in self.agentless.inspect(self.without_agent(tree), turn.now) {
            let process = tree.processes[&pid];
            if process.origin == Origin::Outside {
                // What an operator or a health check runs beside the workload must not end it.
                turn.note(Note::NoAgent(pid));
                if self.mps_required && process.is_outside_mps {
                    turn.note(Note::OutsideMps(pid));
                }
                continue;
            }
            if process.is_outside_mps {
                cause = cause.or(self.outside_mps(pid, is_stopping, turn));
            }
            cause = cause.or(self.unprotected(Note::NoAgent(pid), turn));
        }
        cause
    }

    pub fn client_changed(
        &mut self,
        pid: Pid,
        before: &ClientState,
        after: ClientState,
        is_stopping: bool,
        turn: &mut Turn,
    ) -> Option<Cause> {
        let new_fault = after.fault.filter(|_| before.fault.is_none());
        let mut cause = new_fault.and_then(|code| self.faulted(pid, code, turn));
        if after.under_mps == Some(false) && before.under_mps != Some(false) {
            cause = cause.or(self.outside_mps(pid, is_stopping, turn));
        }
        if before.escrow != after.escrow
            && let Escrow::Failed(reason) = after.escrow
        {
            cause = cause.or(self.unprotected(Note::Unprotected { pid, reason }, turn));
        }
        cause
    }

    fn outside_mps(&mut self, pid: Pid, is_stopping: bool, turn: &mut Turn) -> Option<Cause> {
        self.mps_required.then(|| turn.note(Note::OutsideMps(pid)))?;
        (turn.rules.on_fault != OnFault::Report && !is_stopping).then(|| {
            self.verdict.get_or_insert(Exit::MpsUnavailable);
            Cause::OutsideMps
        })
    }

    pub fn unprotected(&mut self, note: Note, turn: &mut Turn) -> Option<Cause> {
        turn.note(note);
        (turn.rules.on_unprotected == OnUnprotected::Exit).then(|| {
            self.verdict.get_or_insert(Exit::WrongSettings);
            Cause::Unprotected
        })
    }

    fn faulted(&mut self, pid: Pid, code: Code, turn: &mut Turn) -> Option<Cause> {
        turn.note(Note::Fault { pid, code });
        // A job that has ended keeps its status, and is not run again for the sake of a helper.
        if let Main::Alive(main) = self.main
            && (turn.rules.on_fault != OnFault::Clients || main == pid)
        {
            self.verdict = Some(Exit::GpuFault);
        }
        if self.fault.is_some() {
            return None;
        }
        self.fault = Some(code);
        *turn.counters.faults.entry(code).or_default() += 1;
        if let (Some(signal), Some(main)) = (turn.rules.fault_signal, self.main.pid()) {
            turn.signal(main, signal);
        }
        if turn.rules.on_fault == OnFault::Report && code.keeps_gpu_down() {
            turn.note(Note::KeepsGpuDown);
        }
        matches!(turn.rules.on_fault, OnFault::Exit | OnFault::Restart)
            .then_some(Cause::Fault(code))
    }
}
