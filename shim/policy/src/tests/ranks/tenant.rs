//! The supervisor's loop around a tenant of such jobs, on a clock of its own.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use libc::{SIGKILL, SIGTERM};
use mps_shim_console::exit::Exit;
use mps_shim_protocol::{ClientState, Departure, Escrow, Gpu, Order, Report};
use nix::unistd::Pid;

use super::job::{Job, Life, Program};
use crate::{Action, ClientId, Event, Machine, Note, Process, Rules, Tree};

const TICK: Duration = Duration::from_micros(500);
const LAUNCHER: Pid = Pid::from_raw(100);

/// How the stop signal reaches the ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// Their parent dies of it, and leaves them to the supervisor.
    ParentDies,
    /// The first rank is the main process, and the parent of the others.
    ParentIsARank,
    /// A launcher passes it to each, with this pause in between, and ends after the last.
    Launcher(Duration),
    /// Every process ignores it.
    Deadline,
}

pub struct Tenant {
    pub now: Instant,
    pub jobs: Vec<Job>,
    /// How each client left, by its number.
    pub departures: BTreeMap<usize, Departure>,
    /// The clients that were called stuck before they died.
    pub called_stuck: Vec<usize>,
    /// When the supervisor ended each client, and whether any had work on the GPU then.
    pub endings: Vec<(Instant, bool)>,
    pub turns_given: usize,
    pub is_over: bool,
    /// Each client's job, and its rank in that.
    places: Vec<(usize, usize)>,
    way: Way,
    machine: Machine,
    has_launcher: bool,
    is_armed: Vec<bool>,
    signals_to_come: VecDeque<(Instant, usize)>,
    inbox: VecDeque<Event>,
}

fn pid(client: usize) -> Pid {
    Pid::from_raw(client as i32 + 200)
}

fn number(pid: Pid) -> usize {
    pid.as_raw() as usize - 200
}

impl Tenant {
    pub fn start(rules: Rules, way: Way, programs: &[Program]) -> Self {
        let ranks =
            |(job, program): (usize, &Program)| (0..program.pauses.len()).map(move |it| (job, it));
        let places: Vec<_> = programs.iter().enumerate().flat_map(ranks).collect();
        let main = if way == Way::ParentIsARank { pid(0) } else { LAUNCHER };
        let mut inbox =
            VecDeque::from([Event::Started { main, resident_probe: None, mps_required: true }]);
        for index in 0..places.len() {
            let (client, gpus) = (ClientId(index as u64), vec![Gpu("GPU-0".into())]);
            let state = ClientState { escrow: Escrow::Held, gpus, ..ClientState::default() };
            inbox.push_back(Event::Linked { client, pid: pid(index), command: String::new() });
            inbox.push_back(Event::Reported { client, report: Report::State(state) });
        }
        let (departures, called_stuck, endings, turns_given, is_over, signals_to_come) =
            Default::default();
        Self {
            now: Instant::now(),
            jobs: programs.iter().cloned().map(Job::new).collect(),
            departures,
            called_stuck,
            endings,
            turns_given,
            is_over,
            is_armed: vec![false; places.len()],
            places,
            way,
            machine: Machine::new(rules),
            has_launcher: main == LAUNCHER,
            signals_to_come,
            inbox,
        }
    }

    pub fn clients(&self) -> std::ops::Range<usize> {
        0..self.places.len()
    }

    pub fn is_ahead(&self, client: usize) -> bool {
        self.jobs[self.places[client].0].is_ahead(self.places[client].1)
    }

    pub fn life(&self, client: usize) -> Life {
        self.jobs[self.places[client].0].ranks[self.places[client].1].life
    }

    fn set_life(&mut self, client: usize, life: Life) {
        self.jobs[self.places[client].0].ranks[self.places[client].1].life = life;
    }

    pub fn stop(&mut self) {
        self.inbox.push_back(Event::Signal(SIGTERM));
    }

    /// Until the time is up or the shim has exited.
    pub fn wait(&mut self, time: Duration) {
        let (end, mut wake) = (self.now + time, Some(self.now));
        while self.now < end && !self.is_over {
            self.now += TICK;
            while let Some((_, client)) = self.signals_to_come.pop_front_if(|it| it.0 <= self.now) {
                self.terminate(client);
            }
            self.jobs.iter_mut().for_each(|job| job.run_gpu(TICK));
            for (client, (job, rank)) in self.places.clone().into_iter().enumerate() {
                let reports = self.jobs[job].run_rank(rank, TICK);
                reports.into_iter().for_each(|report| self.report(client, report));
            }
            if !self.inbox.is_empty() || wake.is_some_and(|time| time <= self.now) {
                self.inbox.push_back(Event::Tick);
                self.deliver();
                self.inbox
                    .extend(self.machine.wants_scan(self.now).then(|| Event::Scanned(self.tree())));
                self.deliver();
                wake = self.machine.next_wake(self.now);
            }
        }
    }

    fn tree(&self) -> Tree {
        let is_alive = |&client: &usize| self.life(client) != Life::Dead;
        let parent = match self.way {
            Way::ParentIsARank => Some(pid(0)).filter(|_| is_alive(&0)),
            _ => Some(LAUNCHER).filter(|_| self.has_launcher),
        };
        let process = |client| {
            let parent = parent.filter(|&it| it != pid(client));
            (pid(client), Process { parent, uses_gpu: true, ..Process::default() })
        };
        let mut processes: BTreeMap<_, _> = self.clients().filter(is_alive).map(process).collect();
        processes.extend(self.has_launcher.then(|| (LAUNCHER, Process::default())));
        Tree { has_children: !processes.is_empty(), processes, is_partial: false }
    }

    fn deliver(&mut self) {
        while let Some(event) = self.inbox.pop_front().filter(|_| !self.is_over) {
            for action in self.machine.handle(event, self.now) {
                self.carry_out(action);
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Signal { pid: LAUNCHER, .. } => match self.way {
                Way::Launcher(pause) => {
                    let time = |client| (self.now + pause * client as u32, client);
                    self.signals_to_come = self.clients().map(time).collect();
                }
                Way::ParentDies => self.end_launcher(),
                Way::ParentIsARank | Way::Deadline => {}
            },
            Action::Signal { pid, signal: SIGKILL } => self.end(number(pid)),
            Action::Signal { pid, .. } => self.terminate(number(pid)),
            Action::KillAll => {
                self.clients().for_each(|client| self.end(client));
                self.end_launcher();
            }
            Action::Tell { client: ClientId(client), order } => {
                let (client, (job, rank)) = (client as usize, self.places[client as usize]);
                self.is_armed[client] |= matches!(order, Order::Arm { .. });
                self.turns_given += usize::from(matches!(order, Order::TakeTurn { .. }));
                self.jobs[job]
                    .obey(rank, &order)
                    .into_iter()
                    .for_each(|it| self.report(client, it));
                if order == Order::Leave {
                    self.end(client);
                }
            }
            Action::Log(Note::Stuck(pid)) if self.life(number(pid)) != Life::Dead => {
                self.called_stuck.push(number(pid))
            }
            Action::Log(Note::Departed { pid, kind, .. }) => {
                _ = self.departures.insert(number(pid), kind)
            }
            Action::Exit(_) => self.is_over = true,
            Action::Log(_) | Action::Release(_) | Action::Restart { .. } => {}
        }
    }

    /// SIGTERM, from anybody.
    pub fn terminate(&mut self, client: usize) {
        if self.way == Way::Deadline || self.life(client) != Life::Running {
        } else if self.is_armed[client] {
            self.set_life(client, Life::Draining(Duration::ZERO));
            self.report(client, Report::Signalled);
        } else {
            self.crash(client);
        }
    }

    fn end(&mut self, client: usize) {
        if self.life(client) != Life::Dead {
            let has_work = |&(job, rank): &(usize, usize)| self.jobs[job].has_work(rank);
            self.endings.push((self.now, self.places.iter().any(has_work)));
            self.crash(client);
        }
    }

    pub fn crash(&mut self, client: usize) {
        self.set_life(client, Life::Dead);
        self.inbox.push_back(Event::Unlinked { client: ClientId(client as u64) });
        self.inbox.push_back(Event::Reaped { pid: pid(client), exit: Exit::Signal(SIGKILL) });
        if self.clients().all(|client| self.life(client) == Life::Dead) {
            self.end_launcher();
        }
    }

    fn end_launcher(&mut self) {
        if std::mem::take(&mut self.has_launcher) {
            self.inbox.push_back(Event::Reaped { pid: LAUNCHER, exit: Exit::Signal(SIGTERM) });
        }
    }

    fn report(&mut self, client: usize, report: Report) {
        self.inbox.push_back(Event::Reported { client: ClientId(client as u64), report });
    }
}
