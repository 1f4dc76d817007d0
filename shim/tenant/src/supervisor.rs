//! The loop around the policy: turns what happens into events, and actions into effects.

use std::ffi::OsString;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_linux::Terminal;
use mps_shim_policy::{Action, Event, OnUnprotected};
use mps_shim_preflight::agent_library::AgentLibrary;
use mps_shim_preflight::gate::{Gate, MpsMode, Passed};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout_at};

use crate::input::Input;
use crate::reap::{self, Change};
use crate::{agents, gpu_opens, messages, notify, tenant};

/// `Break` means that the shim exits, with this outcome.
type Flow = ControlFlow<Outcome>;

pub struct Supervisor {
    pub tenant: Rc<tenant::Tenant>,
    pub command: Vec<OsString>,
    pub gate: Gate,
    pub at_gate: Option<JoinHandle<()>>,
    pub on_unprotected: OnUnprotected,
    pub wants_resident_probe: bool,
    pub agents: agents::Agents,
    pub terminal: Option<Terminal>,
    pub gpu_opens: Option<JoinHandle<()>>,
    pub _library: Option<AgentLibrary>,
}

impl Supervisor {
    pub async fn run(mut self, mut inputs: UnboundedReceiver<Input>) -> Outcome {
        self.open_gate(Duration::ZERO);
        loop {
            if let Break(outcome) = self.turn(&mut inputs).await {
                match &outcome {
                    Ok(exit) => self.tenant.routes.report_end(*exit, None),
                    Err(it) => self.tenant.routes.report_end(it.exit, Some(&it.message)),
                }
                return outcome;
            }
        }
    }

    async fn turn(&mut self, inputs: &mut UnboundedReceiver<Input>) -> Flow {
        let wake = self.tenant.machine.borrow().next_wake(Instant::now());
        let first = match wake {
            Some(time) => timeout_at(time.into(), inputs.recv()).await.unwrap_or_default(),
            None => inputs.recv().await,
        };
        self.take(first.unwrap_or(Input::Event(Event::Tick)))?;
        while let Ok(input) = inputs.try_recv() {
            self.take(input)?;
        }
        if self.tenant.machine.borrow().wants_scan(Instant::now()) {
            self.scan()?;
        }
        Continue(())
    }

    fn scan(&mut self) -> Flow {
        let (agents, tenant) = (&mut self.agents, &self.tenant);
        let tree = tenant.processes.borrow_mut().tree(|pid| agents.has_agent(pid));
        // Closed links are read after the scan, so that the policy knows how each client that is
        // missing from the scan has ended.
        let mut events = agents.read_all(false, tenant);
        events.extend(agents.take_in_agentless(&tree, tenant));
        events.into_iter().chain([Event::Scanned(tree)]).try_for_each(|event| self.decide(event))
    }

    fn take(&mut self, input: Input) -> Flow {
        let events = match input {
            Input::Event(event) => vec![event],
            Input::Signal(libc::SIGCHLD) => self.reap(),
            Input::Signal(signal) => {
                let main = self.tenant.machine.borrow().main_process();
                if let (libc::SIGCONT, Some(terminal), Some(main)) =
                    (signal, &mut self.terminal, main)
                {
                    terminal.continued(main);
                }
                vec![Event::Signal(signal)]
            }
            Input::GateDone(passed) => match passed.and_then(|passed| self.start(passed)) {
                Ok(started) => {
                    // The policy must know the main process before `reap`, in case that has already
                    // stopped or ended.
                    self.decide(started)?;
                    self.reap()
                }
                Err(failure) => return Break(Err(failure)),
            },
            Input::AgentConnected(socket) => {
                Vec::from_iter(self.agents.admit(socket, &self.tenant))
            }
            Input::FromClient(client) => self.agents.read(client, &self.tenant),
            Input::FromWorkload(packet) => notify::read(&packet, &self.tenant),
        };
        events.into_iter().try_for_each(|event| self.decide(event))?;
        self.tenant.processes.borrow_mut().just_reaped.clear();
        Continue(())
    }

    fn decide(&mut self, event: Event) -> Flow {
        let actions = self.tenant.machine.borrow_mut().handle(event, Instant::now());
        for action in actions {
            match action {
                Action::Signal { pid, signal } => {
                    self.tenant.processes.borrow_mut().signal(pid, signal)
                }
                Action::KillAll => self.kill_all(),
                Action::Tell { client, order } => self.agents.tell(client, &order),
                Action::Release(client) => self.agents.release(client),
                Action::Log(note) => {
                    notify::pass_upward(&note, &self.tenant);
                    self.tenant.routes.pass_on(&note);
                    messages::write(note, |pid| self.tenant.routes.is_covered(pid));
                }
                Action::Restart { after } => {
                    self.tenant.routes.report_end(Exit::GpuFault, None);
                    messages::restarting(after);
                    self.open_gate(after);
                }
                Action::Exit(exit) => return Break(Ok(exit)),
            }
        }
        Continue(())
    }

    fn open_gate(&mut self, after: Duration) {
        let (gate, tenant) = (self.gate.clone(), self.tenant.clone());
        let passing = spawn_local(async move {
            // Even a zero sleep lasts until the timer's next millisecond.
            if !after.is_zero() {
                sleep(after).await;
            }
            let _ = tenant.inputs.send(Input::GateDone(gate.pass(&tenant.routes.own).await));
        });
        self.at_gate.replace(passing).inspect(JoinHandle::abort);
    }

    fn start(&mut self, passed: Passed) -> Result<Event, Failure> {
        self.at_gate = None;
        let mut launcher = self.tenant.launcher.borrow_mut();
        launcher.follow_grant(passed.grant.as_ref());
        let share = self.tenant.routes.take_share(&passed);
        messages::share(&share, passed.grant.is_some());
        if passed.grant.is_some() {
            launcher.follow_limits(&self.tenant.routes.limits.borrow());
            self.tenant.share.replace(Some(share));
        }
        self.tenant.routes.withdraw_from_others();
        match passed.grant {
            Some(grant) => self.tenant.routes.own.running(grant.cell_directory),
            None => self.tenant.routes.own.withdraw(),
        }
        if passed.mps_required {
            // Under `auto`, a restart must not slip past a daemon that has died meanwhile.
            self.gate.mode = MpsMode::Require;
        }
        if let Some(reason) = passed.unprotected {
            accept_unprotected(self.on_unprotected, &reason)?;
        }
        self.gpu_opens.get_or_insert_with(|| {
            gpu_opens::watch(passed.uvm_device, passed.driver_library, self.tenant.inputs.clone())
        });
        let resident_probe =
            self.wants_resident_probe.then(|| launcher.resident_probe()).transpose().map_err(
                |error| {
                    Failure::new(
                        Exit::Shim,
                        format!(
                            "cannot start the resident probe: {error}; check that /proc is mounted"
                        ),
                    )
                },
            )?;
        let main =
            launcher.workload(&self.command, self.terminal.as_mut().and_then(Terminal::lend))?;
        tracing::debug!(pid = main.as_raw(), "the workload started");
        if !self.tenant.waits_for_ready {
            mps_shim_serve::notify::send("READY=1");
        }
        Ok(Event::Started { main, resident_probe, mps_required: passed.mps_required })
    }

    fn reap(&mut self) -> Vec<Event> {
        let machine = self.tenant.machine.borrow();
        let main = machine.main_process();
        let job = main.filter(|_| machine.is_running());
        let events = reap::changes().filter_map(|(pid, change)| match change {
            Change::Ended(exit) => {
                self.tenant.processes.borrow_mut().just_reaped.insert(pid);
                Some(Event::Reaped { pid, exit })
            }
            Change::Stopped { signal } => {
                self.terminal.as_mut().filter(|_| job == Some(pid))?.workload_stopped(pid, signal);
                None
            }
        });
        let ends: Vec<_> = events.collect();
        // A fault that was reported before the main process ended must be heard before its end.
        let is_main = |end: &Event| matches!(end, &Event::Reaped { pid, .. } if Some(pid) == main);
        let reports = ends.iter().any(is_main).then(|| self.agents.read_all(true, &self.tenant));
        reports.into_iter().flatten().chain(ends).collect()
    }

    fn kill_all(&self) {
        let main = self.tenant.machine.borrow().main_process();
        let mut processes = self.tenant.processes.borrow_mut();
        for pid in main.into_iter().chain(processes.pids()) {
            processes.signal(pid, libc::SIGKILL);
        }
    }
}

/// Applies `--on-unprotected` to what is known before the workload starts.
pub fn accept_unprotected(choice: OnUnprotected, reason: &str) -> Result<(), Failure> {
    let message = format!("CUDA clients here will be unprotected: {reason}");
    match choice {
        OnUnprotected::Warn => tracing::warn!("{message}"),
        OnUnprotected::Exit => return Err(Failure::new(Exit::WrongSettings, message)),
    }
    Ok(())
}
