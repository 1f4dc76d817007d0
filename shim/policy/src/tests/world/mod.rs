//! The supervisor's loop on a clock of its own, around a model of the processes.

mod processes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mps_shim_console::exit::Exit;
use mps_shim_protocol::Report;
use nix::unistd::Pid;

use super::ms;
use super::script::{Script, Step, Temper};
use super::trace::{Moment, Rest, Trace};
use crate::{Action, ClientId, Event, Machine, Rules};
use processes::Member;

pub const MAIN: Pid = Pid::from_raw(100);
pub const PROBE: Pid = Pid::from_raw(99);

/// What a process will do, unless it has been frozen or has died by then.
enum Due {
    Report(ClientId, Report),
    Obey(Pid),
    End(Pid, Exit),
}

pub struct World {
    pub now: Instant,
    pub trace: Trace,
    machine: Machine,
    members: BTreeMap<Pid, Member>,
    agenda: BTreeMap<Instant, Vec<Due>>,
    inbox: VecDeque<Event>,
    /// Links that the machine has been told of, and has not been told are closed.
    links: BTreeMap<ClientId, Pid>,
    unreleased: BTreeSet<ClientId>,
    has_had_stranger: bool,
    is_over: bool,
    serial: i32,
}

/// Plays the script, and then stops the tenant if nothing in the script has.
pub fn play(script: &Script) -> Trace {
    let mut world = World::new(script.rules.clone());
    world.start(script.main, script.has_probe);
    for &(pause, step) in &script.steps {
        pause.into_iter().for_each(|pause| world.wait(pause));
        world.take(step);
    }
    world.wait(ms(4000));
    if world.trace.stop_began().is_none() {
        world.take(Step::Signal(libc::SIGTERM));
    }
    world.wait(ms(20_000));
    world.trace
}

impl World {
    pub fn new(rules: Rules) -> Self {
        Self {
            now: Instant::now(),
            trace: Trace::default(),
            machine: Machine::new(rules),
            members: BTreeMap::new(),
            agenda: BTreeMap::new(),
            inbox: VecDeque::new(),
            links: BTreeMap::new(),
            unreleased: BTreeSet::new(),
            has_had_stranger: false,
            is_over: false,
            serial: MAIN.as_raw(),
        }
    }

    /// Also after a restart, with a new trace.
    pub fn start(&mut self, main: Temper, has_probe: bool) {
        (self.is_over, self.trace) = (false, Trace::default());
        self.members.insert(MAIN, Member::new(None, main));
        let resident_probe = has_probe.then_some(PROBE);
        self.inbox.push_back(Event::Started { main: MAIN, resident_probe, mps_required: true });
        if has_probe {
            self.members.insert(PROBE, Member::new(None, Temper::default()));
            self.attach(PROBE);
        }
        self.deliver();
    }

    /// For an event that comes after the run is over.
    pub fn handle(&mut self, event: Event) -> Vec<Action> {
        self.machine.handle(event, self.now)
    }

    pub fn take(&mut self, step: Step) {
        match step {
            Step::Signal(signal) => self.inbox.push_back(Event::Signal(signal)),
            Step::StopCommand => self.inbox.push_back(Event::StopCommand),
            Step::Innocent => self.inbox.push_back(Event::Innocent),
            Step::Extend(time) => self.inbox.push_back(Event::ExtendTimeout(time)),
            Step::Guest(temper) if self.machine.is_running() => self.spawn(None, temper),
            Step::Guest(_) => {}
            Step::Process(who, deed) => self.perform(who, deed),
        }
        self.deliver();
    }

    /// Ends the batch of events, and lets time pass until `time` is up or the run is over.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while !self.is_over {
            if self.machine.wants_scan(self.now) {
                self.inbox.push_back(Event::Scanned(self.tree()));
                self.deliver();
                if self.is_over {
                    return;
                }
            }
            let wake = self.machine.next_wake(self.now);
            let is_idle =
                self.machine.is_running() && self.unreleased.is_empty() && !self.has_had_stranger;
            self.trace.rests.push(Rest { at: self.now, wake, is_idle });

            // A wake-up that is overdue must fail its property, not hang the test.
            let wake = wake.map(|wake| if wake > self.now { wake } else { self.now + ms(20) });
            let next = wake.into_iter().chain(self.agenda.keys().next().copied()).min();
            let Some(next) = next.filter(|&next| next <= end) else {
                self.now = end;
                return;
            };
            self.now = next;
            self.agenda.remove(&next).into_iter().flatten().for_each(|due| self.happen(due));
            if self.inbox.is_empty() && wake == Some(next) {
                self.inbox.push_back(Event::Tick);
            }
            self.deliver();
        }
    }

    fn deliver(&mut self) {
        while let Some(event) = self.inbox.pop_front().filter(|_| !self.is_over) {
            match event {
                Event::Linked { client, pid, .. } => {
                    self.links.insert(client, pid);
                    self.unreleased.insert(client);
                }
                Event::Unlinked { client } => drop(self.links.remove(&client)),
                _ => {}
            }
            let actions = self.machine.handle(event.clone(), self.now);
            let stop = self.machine.stopping().map(|stopping| &stopping.timeline);
            self.trace.moments.push(Moment {
                at: self.now,
                event,
                actions: actions.clone(),
                tree: self.tree(),
                links: self.links.clone(),
                deadline: stop.map(|stop| stop.deadline),
            });
            actions.into_iter().for_each(|action| self.carry_out(action));
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Signal { pid, signal } => self.signal(pid, signal),
            Action::KillAll => {
                self.tree().processes.into_keys().for_each(|pid| self.signal(pid, libc::SIGKILL))
            }
            Action::Tell { client, order } => self.order(client, &order),
            Action::Release(client) => drop(self.unreleased.remove(&client)),
            Action::Log(_) => {}
            Action::Restart { .. } | Action::Exit(_) => self.is_over = true,
        }
    }

    fn schedule(&mut self, after: Duration, due: Due) {
        self.agenda.entry(self.now + after).or_default().push(due);
    }
}
