//! What a server's log tells, and what is done when it can't be relied on.

use std::collections::BTreeSet;

use mps_shim_mps::limits::LimitChange;
use mps_shim_mps::log::{Entry, LogTrouble};
use mps_shim_protocol::Gpu;
use tracing::{info, warn};

use super::succession::Reason;
use super::{News, Servers, Stage};
use crate::machine::event::Action;
use crate::machine::facts::{ServerFault, ServerId, Sighting, Time};
use crate::machine::turn::Turn;

#[derive(Default)]
pub struct LogState {
    /// How many clients are outside our pid namespace. `None` until the log has shown that it
    /// reports each client that attaches.
    pub unseen: Option<usize>,
    /// Why the log does not tell what happens, as of the last answer.
    pub trouble: Option<LogTrouble>,
    /// Why inotify cannot watch the log.
    pub unwatched: Option<String>,
    /// Clients may have come and died unseen until this time, and no check has begun since.
    pub gap_until: Option<Time>,
    /// Lines are missing since the last answer, so only another answer can tell who is attached.
    pub has_lost_lines: bool,
    /// The client that the log has blamed for the fault that it is about to report.
    named_pid: Option<i32>,
    /// The GPUs of the latest fault.
    faulted_gpus: BTreeSet<Gpu>,
}

impl Servers {
    pub fn logged(&mut self, id: ServerId, entry: Entry, turn: &mut Turn) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.stage != Stage::Ending) else {
            return;
        };
        server.watchdog.read(entry);
        let log = &mut server.log;
        match entry {
            Entry::ServerStarted { uid } => server.uid = uid,
            Entry::Attached(pid) => {
                *log.unseen.get_or_insert(0) += usize::from(pid <= 0);
                if server.listed.is_empty() {
                    server.check_soon();
                }
                self.report(id, Sighting::Attached(pid));
            }
            Entry::Detached(..=0) => log.unseen = log.unseen.map(|it| it.saturating_sub(1)),
            Entry::Detached(pid) => self.report(id, Sighting::Detached(pid)),
            // Up to driver 575, only a check can count the clients outside our pid namespace.
            Entry::ContextOpened(..=0) if log.unseen.is_none() => server.check_soon(),
            Entry::ContextOpened(pid) => self.report(id, Sighting::ContextOpened(pid)),
            Entry::ContextLocated { pid, device } => {
                if let Some(gpu) = server.gpus.iter().find(|gpu| device.is(gpu)).cloned() {
                    self.report(id, Sighting::ContextLocated(pid, gpu));
                }
            }
            Entry::ContextClosed(pid) => self.report(id, Sighting::ContextClosed(pid)),
            Entry::Full => self.news.push(News::Full(id)),
            Entry::Named(pid) => log.named_pid = Some(pid),
            Entry::Fault => {
                self.begin_fault(id);
                self.report_cancelled_work(id, turn.now);
            }
            Entry::DeviceReset(position) => {
                log.faulted_gpus.extend(server.gpus.get(position).cloned());
                self.report_cancelled_work(id, turn.now);
            }
            Entry::Quitting if server.stage == Stage::Current => {
                self.count_replacement(id, Reason::Quit, turn);
                self.retire(id, turn);
            }
            Entry::Quitting | Entry::Served | Entry::LostNewcomer => {}
        }
    }

    pub(super) fn begin_fault(&mut self, id: ServerId) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.check_soon();
        server.log.faulted_gpus.clear();
        self.news.push(News::Faulted(ServerFault {
            server: id,
            place: server.place.clone(),
            named_pid: server.log.named_pid.take(),
            was_unwatched: server.log.gap_until.is_some(),
        }));
    }

    /// A server with several GPUs cancels the work on those that its log lists, and no other.
    pub(super) fn report_cancelled_work(&mut self, id: ServerId, arrived_by: Time) {
        let server = &self.servers[&id];
        let faulted = &server.log.faulted_gpus;
        let is_everywhere = server.gpus.len() == 1 || faulted.len() == server.gpus.len();
        if is_everywhere || !faulted.is_empty() {
            let gpus = (!is_everywhere).then(|| faulted.clone());
            self.news.push(News::WorkCancelled { server: id, gpus, arrived_by });
        }
    }

    pub fn log_truncated(&mut self, id: ServerId, turn: &Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        warn!(
            gpu = turn.gpu(server.place.group),
            "the server's log was truncated, so lines may be lost; asking the server for its \
             clients. The daemon empties that file itself, so leave it out of log rotation"
        );
        server.check_soon();
        self.note_gap(id, turn.now);
    }

    pub(super) fn note_gap(&mut self, id: ServerId, now: Time) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        (server.log.gap_until, server.log.has_lost_lines) = (Some(now), true);
        self.report(id, Sighting::Gap);
    }

    pub fn log_unwatched(&mut self, id: ServerId, cause: String, turn: &Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        warn!(gpu = turn.gpu(server.place.group), "{}", describe_unwatched(&cause));
        server.log.unwatched = Some(cause);
    }

    /// Records whether the latest check found the log reliable, and logs a change.
    pub(super) fn judge_log(&mut self, id: ServerId, trouble: Option<LogTrouble>, turn: &Turn) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        let (gpu, asked) = (turn.gpu(server.place.group), server.checked);
        match (server.log.trouble, trouble) {
            (None, Some(trouble)) => warn!(gpu, "{}", describe(trouble)),
            (Some(_), None) => info!(gpu, "the server's log can be followed again"),
            _ => {}
        }
        server.log.trouble = trouble;
        if server.log.gap_until.take_if(|time| *time <= asked).is_some() {
            let listed = server.listed_clients().filter(|&pid| pid <= 0).count();
            server.log.unseen = server.log.unseen.map(|_| listed);
            server.log.has_lost_lines = false;
        }
        if trouble.is_some() {
            self.note_gap(id, turn.now);
        }
    }

    /// Restores the limits that our options set. Any other limit may be the operator's own, so it
    /// stays.
    pub fn limits_changed(&mut self, id: ServerId, change: LimitChange, turn: &mut Turn) {
        let Some(server) = self.servers.get(&id).filter(|it| it.is_serving()) else { return };
        let consequence = match change {
            LimitChange::Replaced => {
                turn.act(Action::SetLimits(id));
                "setting those of --memory-limit and --thread-percentage again"
            }
            LimitChange::Added => {
                "later clients get them, until `mps-shim gpu replace` starts a server without"
            }
        };
        warn!(
            gpu = turn.gpu(server.place.group),
            "somebody has changed the server's limits with nvidia-cuda-mps-control; {consequence}"
        );
    }
}

pub fn describe(trouble: LogTrouble) -> String {
    let cause = match trouble {
        LogTrouble::NotUnderstood => "the server's log is not understood",
        LogTrouble::Silent => "the server's log has stopped, perhaps as its file system is full",
    };
    format!(
        "{cause}, so clients are found and held only by frequent checks, short faults go unseen, \
         and a bad kernel's tenant is not named"
    )
}

pub fn describe_unwatched(cause: &str) -> String {
    format!(
        "the server's log cannot be watched ({cause}), so it is polled; raise \
         fs.inotify.max_user_instances and max_user_watches, and restart the daemon"
    )
}
