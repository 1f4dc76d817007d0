//! The watch thread: takes the escrow, looks for sticky errors, beats, and serves barriers.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mps_shim_probe::{Context, Device, Driver, Error, Result};
use mps_shim_protocol::{ClientState, Escrow, Gpu, Report};

use crate::barrier::{self, Ticket};
use crate::heartbeat::Heartbeat;
use crate::state::AGENT;
use crate::sys::current_contexts;
use crate::{escrow, exit, idleness, link, park, route};

const TICK: Duration = Duration::from_millis(20);

struct Watched {
    device: Device,
    uuid: Option<Gpu>,
    heartbeat: Heartbeat,
}

struct Watch {
    driver: Driver,
    gpus: Vec<Watched>,
    memory_limit: Option<String>,
    state: ClientState,
    /// What the supervisor knows, and on which connection it was told.
    told: Option<(u32, ClientState)>,
    has_told_of_no_beat: bool,
    has_seen_a_context: bool,
}

pub fn run(driver: Driver) {
    let memory_limit = route::wait_until_finished();
    // This returns when the workload's own `cuInit` does. The UVM descriptors are then open, and no
    // context exists yet.
    let _ = driver.init();
    let mut watch = Watch {
        driver,
        gpus: Vec::new(),
        memory_limit,
        state: ClientState::default(),
        told: None,
        has_told_of_no_beat: false,
        has_seen_a_context: false,
    };
    loop {
        if !is_leaving() {
            watch.tick();
        }
        barrier::count_call();
        if let Some(ticket) = barrier::await_request(TICK) {
            watch.serve(ticket);
        }
    }
}

pub fn is_leaving() -> bool {
    AGENT.is_exiting.load(SeqCst) || park::has_begun()
}

impl Watch {
    /// False until the workload's `cuInit` has succeeded.
    fn attach(&mut self) -> bool {
        if !AGENT.driver_is_up.load(SeqCst) {
            let Ok(devices) = self.driver.devices() else { return false };
            self.state.escrow = escrow::take();
            let _ = self.driver.relax_capture_mode();
            self.state.under_mps = devices.first().and_then(|device| device.is_under_mps().ok());
            let watched = |device: Device| Watched {
                device,
                uuid: device.uuid().ok(),
                heartbeat: Heartbeat::default(),
            };
            self.gpus = devices.into_iter().map(watched).collect();
            AGENT.driver_is_up.store(true, SeqCst);
        } else if self.state.escrow == Escrow::Held && AGENT.escrow.get().is_none() {
            self.state.escrow = escrow::take();
        }
        true
    }

    fn tick(&mut self) {
        if !self.attach() {
            return;
        }
        self.publish();
        let contexts = self.check_contexts();
        self.publish();
        idleness::answer_if_asked(contexts.iter().map(|(_, context)| context));

        // `check_contexts` may have waited for a lock until a drain began, and a beat would only
        // delay that drain.
        let may_beat = self.state.fault.is_none() && !is_leaving();
        let Some(interval) = link::timing().heartbeat.filter(|_| may_beat) else { return };
        for (index, context) in contexts {
            match self.gpus[index].heartbeat.tick(&context, interval) {
                Ok(Some(latency)) => drop(link::send(&Report::Beat { latency })),
                Ok(None) => {}
                Err(error) if self.record_fault(&error) || self.has_told_of_no_beat => {}
                Err(error) => {
                    self.has_told_of_no_beat =
                        link::send(&Report::Limitation(format!("no heartbeat: {error}")));
                }
            }
        }
        self.publish();
    }

    /// Checks the primary contexts in use for sticky errors, and returns the healthy ones with
    /// their indices in `gpus`.
    fn check_contexts(&mut self) -> Vec<(usize, Context)> {
        let mut contexts = Vec::new();
        for index in 0..self.gpus.len() {
            let found = self.gpus[index].device.existing_context();
            barrier::count_call();
            let heartbeat = &self.gpus[index].heartbeat;
            let checked = found.and_then(|found| {
                found
                    .map(|context| heartbeat.check_for_fault(&context).map(|()| context))
                    .transpose()
            });
            match checked {
                Ok(context) => contexts.extend(context.map(|context| (index, context))),
                Err(error) => drop(self.record_fault(&error)),
            }
        }
        if !contexts.is_empty() && !std::mem::replace(&mut self.has_seen_a_context, true) {
            exit::register();
        }
        if self.state.fault.is_none() {
            self.state.gpus =
                contexts.iter().filter_map(|(index, _)| self.gpus[*index].uuid.clone()).collect();
        }
        contexts
    }

    /// Records the error if it is a fault. True if the error means that the context has no work
    /// left to wait for.
    fn record_fault(&mut self, error: &Error) -> bool {
        let Some(code) = error.code() else { return false };
        if code.is_fatal() {
            self.state.fault.get_or_insert(code);
            AGENT.is_poisoned.store(true, SeqCst);
        }
        code.is_fatal() || code.is_context_gone()
    }

    fn serve(&mut self, ticket: Ticket) {
        let covered = if self.attach() { self.await_contexts(ticket) } else { Ok(0) };
        // A fault must reach the supervisor before the process leaves.
        self.publish();
        // A poisoned context has no work, and may be among those that we could not count.
        ticket.answer(if self.state.fault.is_some() { Ok(u32::MAX as usize) } else { covered });
    }

    fn await_contexts(&mut self, ticket: Ticket) -> Result<usize> {
        let mut contexts = Vec::new();
        for index in 0..self.gpus.len() {
            match self.gpus[index].device.existing_context() {
                Ok(context) => contexts.extend(context),
                Err(error) if self.record_fault(&error) => {}
                Err(error) => return Err(error),
            }
            barrier::count_call();
        }
        for current in current_contexts::all(self.driver) {
            if contexts.iter().all(|known| known.handle() != current.handle()) {
                contexts.push(current);
            }
        }
        if contexts.len() < ticket.expected_contexts() && self.state.fault.is_none() {
            return Ok(contexts.len());
        }
        let mut covered = 0;
        for context in &contexts {
            match ticket.await_work(context) {
                Ok(()) => covered += 1,
                Err(error) if self.record_fault(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(covered)
    }

    fn publish(&mut self) {
        let Some(session) = link::session() else { return };
        let told =
            self.told.as_ref().filter(|(told_on, _)| *told_on == session).map(|(_, told)| told);
        if told == Some(&self.state) || !AGENT.driver_is_up.load(SeqCst) {
            return;
        }
        if told.is_none() {
            route::resend_destination();
            let uvm = escrow::uvm_descriptors();
            if !uvm.is_ok_and(|uvm| link::send_with(&Report::Descriptors, &uvm)) {
                link::send(&Report::Limitation(NO_HOLD.into()));
            }
            if self.state.under_mps != Some(false) {
                let gpus = self.gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect();
                link::send(&Report::MemoryLimit { text: self.memory_limit.clone(), gpus });
            }
            if !self.driver.can_record_contexts() {
                link::send(&Report::Limitation(NO_CONTEXT_EVENTS.into()));
            }
        }
        if link::send(&Report::State(self.state.clone())) {
            self.told = Some((session, self.state.clone()));
        }
    }
}

const NO_HOLD: &str = "it cannot pass its UVM descriptors on, so nothing holds its memory after a \
    crash; raise its limit on open files (ulimit -n)";
const NO_CONTEXT_EVENTS: &str = "the driver has no cuCtxRecordEvent, so a drain must block and may \
    use up its time; upgrade to driver 555 or later";
