//! The control daemons' processes, their logs, and the questions put to them.

use std::cell::Cell;
use std::future::pending;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_console::exit::Failure;
use mps_shim_linux::packet::watched;
use mps_shim_linux::process::Process;
use mps_shim_mps::control::{Answer, Control, ToolError};
use mps_shim_mps::log::Log;
use mps_shim_mps::log_file::LogFile;
use mps_shim_mps::process::{ControlDaemon, Launch, START_DEADLINE, StartError};
use mps_shim_preflight::probe;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::sleep;

use super::{Host, adoption, trial};
use crate::machine::{Adopted, Event, Place, ServerId};

/// Where the user's inotify instances have all been taken.
const LOG_POLL: Duration = Duration::from_millis(20);

pub struct Running {
    group: usize,
    daemon: Rc<ControlDaemon>,
    file: LogFile,
    log: Log,
    last_line: String,
    hung_trial: Rc<Cell<Option<probe::Running>>>,
    /// They end with the server.
    tasks: JoinSet<()>,
}

pub struct LogWatch(Option<(Inotify, AsyncFd<std::os::fd::OwnedFd>)>);

impl LogWatch {
    pub fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let ready =
            inotify.as_ref().and_then(|it| it.as_fd().try_clone_to_owned().and_then(watched).ok());
        Self(inotify.zip(ready))
    }

    fn add(&self, path: &Path) {
        let _ =
            self.0.as_ref().map(|(inotify, _)| inotify.add_watch(path, AddWatchFlags::IN_MODIFY));
    }

    pub async fn changed(&self) {
        let Some((inotify, ready)) = &self.0 else { return sleep(LOG_POLL).await };
        if ready.async_io(Interest::READABLE, |_| Ok(inotify.read_events()?)).await.is_err() {
            pending().await
        }
    }
}

impl Host {
    pub(super) fn start(self: &Rc<Self>, id: ServerId, place: &Place) -> Event {
        let (daemon, file) = match self.launch(id, place) {
            Ok(launched) => launched,
            Err(why) => {
                self.root.remove_server(id, place.group);
                return Event::Failed { server: id, why };
            }
        };
        let (pid, gpus) = (daemon.pid().as_raw(), self.root.gpus(place.group).len());
        self.keep(id, place.group, daemon, file);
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
                Err(StartError::Ended(_)) => StartError::Ended(host.last_words(id)).to_string(),
                Err(error) => error.to_string(),
            };
            Some(Event::Failed { server: id, why })
        });
        Event::Spawned { server: id, pid }
    }

    fn launch(&self, id: ServerId, place: &Place) -> Result<(ControlDaemon, LogFile), String> {
        self.root.make_server(id, place.group).map_err(|error| error.to_string())?;
        let unwritable = |cause| format!("cannot open {:?}: {cause}", self.root.log(id));
        let file = LogFile::open(&self.root.log(id)).map_err(unwritable)?;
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
            // The tool was there when we started.
            Err(StartError::Tool(error @ ToolError::Start { .. })) => Err(error.cause()),
            Err(error) => Err(error.to_string()),
        }
    }

    pub(super) fn adopt(
        self: &Rc<Self>,
        server: Adopted,
        daemon: ControlDaemon,
    ) -> Result<Adopted, Failure> {
        let (id, group) = (server.id, server.place.group);
        self.keep(id, group, daemon, LogFile::open(&self.root.log(id))?);
        self.spawn_for(id, async move |_, daemon| {
            Some(Event::Failed { server: id, why: daemon.ended().await })
        });
        // The limits may have changed. One that does not answer is found out by its checks.
        self.spawn_for(id, async move |host, _| {
            let control = host.control(id, host.rules.check_timeout);
            let _ = control.limit(host.rules.limits, host.root.gpus(group).len()).await;
            None
        });
        Ok(server)
    }

    fn keep(&self, id: ServerId, group: usize, daemon: ControlDaemon, file: LogFile) {
        self.logs.add(&self.root.log(id));
        let (log, last_line, hung_trial, tasks) = Default::default();
        let running =
            Running { group, daemon: daemon.into(), file, log, last_line, hung_trial, tasks };
        self.servers.borrow_mut().insert(id, running);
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
            if let (Answer::Servers(listed), Some(running)) =
                (&mut answer, host.servers.borrow_mut().get_mut(&id))
            {
                let entry = running.log.compare(listed);
                events.extend(entry.map(|entry| Event::Logged { server: id, entry }));
            }
            events.push(Event::Checked { server: id, answer });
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

    pub(super) fn watch(self: &Rc<Self>, id: ServerId, pid: i32) {
        self.spawn_for(id, async move |_, daemon| {
            Process::open(Some(pid).filter(|&pid| pid > 0)?).ended().await;
            (!daemon.is_ending()).then_some(Event::ServerDied { server: id, pid })
        });
    }

    pub(super) fn end(self: &Rc<Self>, id: ServerId) {
        let (host, mut running) = (self.clone(), self.servers.borrow_mut().remove(&id));
        // Killing a trial in its handshake harms only the server, which is going anyway.
        running.iter_mut().for_each(|running| running.tasks.abort_all());
        spawn_local(async move {
            if let Some(Running { daemon, group, .. }) = running {
                if !daemon.end().await {
                    let gpu = host.root.gpus(group).remove(0).0;
                    tracing::error!(gpu, "an MPS server outlives SIGKILL; see the kernel log");
                }
                host.root.remove_server(id, group);
            }
            host.handle(Event::Gone(id));
        });
    }

    pub(super) fn read_logs(&self) -> Vec<Event> {
        let (mut events, machine) = (Vec::new(), self.machine());
        for (&server, Running { group, file, log, last_line, .. }) in
            &mut *self.servers.borrow_mut()
        {
            file.read(|line| {
                tracing::debug!(
                    gpu = machine.group(*group).uuid(),
                    line,
                    "the control daemon's log"
                );
                events.extend(log.read(line).map(|entry| Event::Logged { server, entry }));
                line.clone_into(last_line);
            });
        }
        events
    }

    pub(super) fn discard_logs(&self) {
        self.servers.borrow_mut().values_mut().for_each(|running| running.file.discard());
    }

    fn last_words(self: &Rc<Self>, id: ServerId) -> String {
        self.step(self.read_logs());
        self.servers.borrow().get(&id).map(|it| it.last_line.clone()).unwrap_or_default()
    }
}
