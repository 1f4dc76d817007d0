//! How the model's processes and their agents behave.

use std::time::Duration;

use mps_shim_console::exit::Exit;
use mps_shim_protocol::DISMISSAL;
use mps_shim_protocol::{ClientState, Code, Escrow, Gpu, Obstacle, Order, Report};
use nix::unistd::Pid;

use super::{Due, PROBE, World};
use crate::tests::script::{Deed, Drain, STOP_SIGNALS, Temper};
use crate::{ClientId, Event};
use crate::{Origin, Process, Tree};

pub struct Member {
    process: Process,
    temper: Temper,
    link: Option<ClientId>,
    state: ClientState,
    is_dying: bool,
}

impl Member {
    pub fn new(parent: Option<Pid>, temper: Temper) -> Self {
        let state = ClientState {
            escrow: Escrow::Held,
            under_mps: Some(true),
            gpus: vec![Gpu("GPU-0".into())],
            fault: None,
        };
        let process = Process { parent, ..Process::default() };
        Self { process, temper, link: None, state, is_dying: false }
    }

    fn runs(&self) -> bool {
        !self.process.is_stopped && !self.is_dying
    }
}

impl World {
    pub(super) fn tree(&self) -> Tree {
        Tree {
            processes: self.members.iter().map(|(pid, member)| (*pid, member.process)).collect(),
            has_children: self.members.values().any(|it| it.process.origin == Origin::Workload),
            is_partial: false,
        }
    }

    /// One with no parent is a guest.
    pub(super) fn spawn(&mut self, parent: Option<Pid>, temper: Temper) {
        let mut member = Member::new(parent, temper);
        member.process.origin = if parent.is_none() { Origin::Exec } else { Origin::Workload };
        self.serial += 1;
        self.members.insert(Pid::from_raw(self.serial), member);
    }

    pub(super) fn attach(&mut self, pid: Pid) {
        if self.member(pid).link.is_none() {
            self.serial += 1;
            let client = ClientId(self.serial as u64);
            let member = self.member(pid);
            (member.link, member.process.uses_gpu) = (Some(client), true);
            self.inbox.push_back(Event::Linked { client, pid, command: String::new() });
            self.change(pid, |_| {});
        }
    }

    pub(super) fn perform(&mut self, who: usize, deed: Deed) {
        let able = self.members.iter().filter(|(pid, member)| {
            let suits_probe = matches!(deed, Deed::Crash | Deed::Fault | Deed::Beat);
            member.runs()
                && (member.link.is_some() || !deed.needs_agent())
                && (**pid != PROBE || suits_probe)
        });
        let Some((&pid, _)) = able.cycle().nth(who) else { return };
        match deed {
            Deed::Fork(temper) => self.spawn(Some(pid), temper),
            Deed::Attach => self.attach(pid),
            Deed::OpenGpuWithoutAgent => {
                (self.member(pid).process.uses_gpu, self.has_had_stranger) = (true, true);
                self.inbox.push_back(Event::GpuOpened);
                if who % 2 == 1 {
                    self.serial += 1;
                    self.inbox.push_back(Event::Held { client: ClientId(self.serial as u64), pid });
                }
            }
            Deed::Crash => self.die(pid, Exit::Signal(libc::SIGSEGV)),
            Deed::Exit => {
                self.report(pid, Report::Leaving { drained: true, of_signal: false });
                self.die(pid, Exit::SUCCESS);
            }
            Deed::Exec => self.unlink(pid),
            Deed::Reconnect => {
                self.unlink(pid);
                self.attach(pid);
            }
            Deed::Beat => self.report(pid, Report::Beat { latency: Duration::ZERO }),
            Deed::Fault => self.change(pid, |it| it.fault = Some(Code(700))),
            Deed::LoseEscrow => self.change(pid, |it| it.escrow = Escrow::Failed(String::new())),
            Deed::LeaveMps => self.change(pid, |it| it.under_mps = Some(false)),
        }
    }

    pub(super) fn signal(&mut self, pid: Pid, signal: i32) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let process = &mut member.process;
        process.is_stopped =
            signal == libc::SIGSTOP || process.is_stopped && signal != libc::SIGCONT;
        if process.is_stopped && STOP_SIGNALS.contains(&signal) {
            process.pending.0 |= 1 << (signal - 1);
        } else if signal == libc::SIGCONT && process.pending.0 != 0 {
            return self.die(pid, Exit::Signal(libc::SIGTERM));
        }
        match member.temper.obeys_after {
            _ if signal == libc::SIGKILL || (pid, signal) == (PROBE, DISMISSAL) => {
                self.die(pid, Exit::Signal(libc::SIGKILL))
            }
            Some(delay) if STOP_SIGNALS.contains(&signal) => self.schedule(delay, Due::Obey(pid)),
            _ => {}
        }
    }

    pub(super) fn order(&mut self, client: ClientId, order: &Order) {
        let Some(Temper { answers_after: Some(delay), drain, .. }) =
            self.owner(client).map(|member| member.temper)
        else {
            return;
        };
        let mut answer = |after, report| self.schedule(after, Due::Report(client, report));
        match (order, drain) {
            (Order::Drain, Drain::Cannot) => {
                answer(delay, Report::CannotDrain(Obstacle::RestlessThread))
            }
            (Order::Drain | Order::TakeTurn { .. }, Drain::QuietAfter(queue)) => {
                answer(delay, Report::Work { is_running: true });
                answer(delay, Report::Parked);
                answer(delay + queue, Report::Quiet { parkings: 1 });
            }
            (Order::ReportIfIdle, _) => answer(delay, Report::Idle),
            _ => answer(delay, Report::Armed),
        }
    }

    pub(super) fn happen(&mut self, due: Due) {
        match due {
            Due::Report(client, report) if self.owner(client).is_some_and(Member::runs) => {
                self.inbox.push_back(Event::Reported { client, report })
            }
            Due::Obey(pid) if self.members.get(&pid).is_some_and(Member::runs) => {
                self.die(pid, Exit::Signal(libc::SIGTERM))
            }
            Due::Report(..) | Due::Obey(_) => {}
            Due::End(pid, exit) => {
                let Process { parent, origin, .. } = self.member(pid).process;
                self.members.remove(&pid);
                for member in self.members.values_mut() {
                    member.process.parent.take_if(|parent| *parent == pid);
                }
                if parent.is_none() && origin == Origin::Workload {
                    self.inbox.push_back(Event::Reaped { pid, exit });
                }
            }
        }
    }

    /// The link closes when a death begins, and the process goes once its exit has waited for the GPU.
    fn die(&mut self, pid: Pid, exit: Exit) {
        if !std::mem::replace(&mut self.member(pid).is_dying, true) {
            self.unlink(pid);
            let delay = self.member(pid).temper.dying_takes;
            self.schedule(delay, Due::End(pid, exit));
        }
    }

    fn unlink(&mut self, pid: Pid) {
        let member = self.member(pid);
        member.process.uses_gpu = false;
        let link = member.link.take();
        self.inbox.extend(link.map(|client| Event::Unlinked { client }));
    }

    fn change(&mut self, pid: Pid, edit: impl FnOnce(&mut ClientState)) {
        edit(&mut self.member(pid).state);
        let state = self.member(pid).state.clone();
        self.report(pid, Report::State(state));
    }

    fn report(&mut self, pid: Pid, report: Report) {
        let link = self.member(pid).link;
        self.inbox.extend(link.map(|client| Event::Reported { client, report }));
    }

    fn owner(&self, client: ClientId) -> Option<&Member> {
        self.members.values().find(|member| member.link == Some(client))
    }

    fn member(&mut self, pid: Pid) -> &mut Member {
        self.members.get_mut(&pid).expect("a live process")
    }
}
