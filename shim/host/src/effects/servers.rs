//! The control daemons' processes, their logs, and the questions put to them.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_linux::process::Process;
use mps_shim_mps::control::{Answer, Control, ToolError};
use mps_shim_mps::log::{Log, command_in};
use mps_shim_mps::log_file::LogFile;
use mps_shim_mps::process::{ControlDaemon, Launch, START_DEADLINE, StartError};
use mps_shim_preflight::probe;
use tokio::task::{JoinSet, spawn_local};

use super::{Host, adoption, trial};
use crate::machine::{Adopted, Event, Place, ServerId};

pub struct Running {
    group: usize,
    daemon: Rc<ControlDaemon>,
    file: LogFile,
    /// Whether the kernel reports writes to the file.
    is_watched: bool,
    log: Log,
    last_line: String,
    hung_trial: Rc<Cell<Option<probe::Running>>>,
    /// The server's background tasks, which are aborted when it is ended.
    tasks: JoinSet<()>,
}

impl Host {
    pub(super) fn start(self: &Rc<Self>, id: ServerId, place: &Place, events: &mut Vec<Event>) {
        let (daemon, file) = match self.launch(id, place) {
            Ok(launched) => launched,
            Err(why) => {
                self.root.remove_server(id);
                return events.push(Event::Failed { server: id, why });
            }
        };
        let gpus = self.root.gpus(place.group).len();
        events.push(Event::Spawned { server: id, pid: daemon.pid().as_raw() });
        events.extend(self.track_server(id, place.group, daemon, file));
        self.spawn_for(id, async move |host, daemon| {
            let control = host.control(id, START_DEADLINE);
            let ready = async {
                daemon.answers(&control).await?;
                Ok::<_, StartError>(control.limit(host.rules.limits, gpus).await?)
            };
            let why = match ready.await {
                Ok(()) => {
                    host.handle(Event::Started(id));
                    daemon.ended().await
                }
                Err(StartError::Ended(_)) => StartError::Ended(host.last_log_line(id)).to_string(),
                Err(error) => error.to_string(),
            };
            Some(Event::Failed { server: id, why })
        });
    }

    fn launch(&self, id: ServerId, place: &Place) -> Result<(ControlDaemon, LogFile), String> {
        let file = self.root.make_server(id).map_err(|error| error.to_string())?;
        let unwritable = |cause| format!("cannot use the control daemon's log: {cause}");
        let file = LogFile::new(file).map_err(unwritable)?;
        let launch = Launch {
            directory: &self.root.server(id),
            gpus: &self.root.gpus(place.group),
            protocol: self.rules.protocol,
            multi_user: self.rules.multi_user,
            outlives_us: self.rules.keep_servers,
            labels: &adoption::labels(&self.root, id, place),
        };
        match launch.start(file.writer().map_err(unwritable)?) {
            Ok(daemon) => Ok((daemon, file)),
            // The tool was found when the daemon started, so the advice to install it is left out.
            Err(StartError::Tool(error @ ToolError::Start { .. })) => Err(error.cause()),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Gives the events for the machine's next step.
    pub(super) fn adopt(self: &Rc<Self>, server: Adopted, daemon: ControlDaemon) -> Vec<Event> {
        let (id, group, pid) = (server.id, server.place.group, server.control_pid);
        let file = match LogFile::of_process(pid) {
            Ok(file) => file,
            Err(error) => {
                let cause = error.to_string();
                tracing::warn!(
                    pid,
                    cause,
                    "cannot open the log of a control daemon that an earlier daemon left running, so it is not adopted; kill it once its tenants have left"
                );
                return Vec::new();
            }
        };
        self.root.adopt_server(&server);
        let unwatched = self.track_server(id, group, daemon, file);
        self.spawn_for(id, async move |_, daemon| {
            Some(Event::Failed { server: id, why: daemon.ended().await })
        });
        [Event::Adopted(server)].into_iter().chain(unwatched).collect()
    }

    /// Adds the server to those that are running. Returns an event if its log can't be watched.
    fn track_server(
        &self,
        id: ServerId,
        group: usize,
        daemon: ControlDaemon,
        file: LogFile,
    ) -> Option<Event> {
        let failure = self.watch.add_file(&file.path()).err();
        let (daemon, is_watched) = (daemon.into(), failure.is_none());
        let (log, last_line, hung_trial, tasks) = Default::default();
        let running =
            Running { group, daemon, file, is_watched, log, last_line, hung_trial, tasks };
        self.servers.borrow_mut().insert(id, running);
        failure.map(|cause| Event::LogUnwatched { server: id, cause: cause.desc().into() })
    }

    pub(super) fn control_pid(&self, id: ServerId) -> Option<i32> {
        self.servers.borrow().get(&id).map(|running| running.daemon.pid().as_raw())
    }

    pub(super) fn has_unwatched_log(&self) -> bool {
        self.servers.borrow().values().any(|running| !running.is_watched)
    }

    /// A failure here only warns, since the regular checks detect a control daemon that does not
    /// answer.
    pub(super) fn set_limits(self: &Rc<Self>, id: ServerId) {
        let Some(group) = self.servers.borrow().get(&id).map(|it| it.group) else { return };
        self.spawn_for(id, async move |host, _| {
            let control = host.control(id, START_DEADLINE);
            if let Err(error) = control.limit(host.rules.limits, host.root.gpus(group).len()).await {
                let gpu = host.root.gpus(group).remove(0).0;
                tracing::warn!(gpu, cause = error.cause(), "cannot set a running server's limits; `mps-shim gpu replace` starts one that has them");
            }
            None
        });
    }

    fn spawn_for(
        self: &Rc<Self>,
        id: ServerId,
        task: impl AsyncFnOnce(&Rc<Self>, &ControlDaemon) -> Option<Event> + 'static,
    ) {
        let mut servers = self.servers.borrow_mut();
        let Some(Running { daemon, tasks, .. }) = servers.get_mut(&id) else { return };
        while tasks.try_join_next().is_some() {}
        let (host, daemon) = (self.clone(), daemon.clone());
        tasks.spawn_local(async move {
            task(&host, &daemon).await.into_iter().for_each(|it| host.handle(it))
        });
    }

    fn control(&self, id: ServerId, deadline: Duration) -> Control {
        Control { directory: self.root.server(id), deadline }
    }

    pub(super) fn check(self: &Rc<Self>, id: ServerId) {
        self.spawn_for(id, async move |host, _| {
            let mut answer = host.control(id, host.rules.check_timeout).check().await;
            let mut events = host.read_logs();
            let log_trouble = match (&mut answer, host.servers.borrow_mut().get_mut(&id)) {
                (Answer::Servers(listed), Some(running)) => running.log.compare(listed),
                _ => None,
            };
            events.push(Event::Checked { server: id, answer, log_trouble });
            host.step(events);
            None
        });
    }

    pub(super) fn try_attach(self: &Rc<Self>, id: ServerId, uid: Option<u32>) {
        let Some(hung) = self.servers.borrow().get(&id).map(|it| it.hung_trial.clone()) else {
            return;
        };
        self.spawn_for(id, async move |host, _| {
            let mut attach = None;
            if let Some(probe) =
                trial::probe(&host.root.server_pipes(id), host.rules.multi_user, uid)
            {
                let trial = trial::run(probe, hung.take(), host.rules.attach_timeout).await;
                hung.set(trial.hung);
                attach = trial.attach;
            }
            Some(Event::Tried { server: id, attach })
        });
    }

    pub(super) fn watch_mps_server(self: &Rc<Self>, id: ServerId, pid: i32) {
        self.spawn_for(id, async move |_, daemon| {
            Process::open(Some(pid).filter(|&pid| pid > 0)?).ended().await;
            (!daemon.is_ending()).then_some(Event::ServerDied { server: id, pid })
        });
    }

    pub(super) fn end(self: &Rc<Self>, id: ServerId) {
        let (host, mut running) = (self.clone(), self.servers.borrow_mut().remove(&id));
        // Killing a trial client during its handshake harms only the server, which is ending
        // anyway.
        running.iter_mut().for_each(|running| running.tasks.abort_all());
        spawn_local(async move {
            if let Some(Running { daemon, group, .. }) = running {
                if !daemon.end().await {
                    let gpu = host.root.gpus(group).remove(0).0;
                    tracing::error!(gpu, "an MPS server outlives SIGKILL; see the kernel log");
                }
                host.root.remove_server(id);
            }
            host.handle(Event::Gone(id));
        });
    }

    pub(super) fn read_logs(&self) -> Vec<Event> {
        let mut events = Vec::new();
        for (&server, running) in &mut *self.servers.borrow_mut() {
            let Running { group, file, log, last_line, .. } = running;
            events.extend(file.rewind_if_truncated().then_some(Event::LogTruncated(server)));
            file.read(|line| {
                tracing::debug!(
                    gpu = self.root.gpus(*group)[0].0,
                    line,
                    "the control daemon's log"
                );
                events.extend(log.read(line).map(|entry| Event::Logged { server, entry }));
                let change = command_in(line).and_then(|it| self.rules.limits.change_by(it));
                events.extend(change.map(|change| Event::LimitsChanged { server, change }));
                line.clone_into(last_line);
            });
        }
        events
    }

    pub(super) fn discard_logs(&self) {
        self.servers.borrow_mut().values_mut().for_each(|running| running.file.discard());
    }

    fn last_log_line(self: &Rc<Self>, id: ServerId) -> String {
        self.step(self.read_logs());
        self.servers.borrow().get(&id).map(|it| it.last_line.clone()).unwrap_or_default()
    }
}
