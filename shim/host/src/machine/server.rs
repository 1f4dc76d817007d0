//! One control daemon with its MPS server, and what is learned of it.

use std::sync::Once;
use std::time::Duration;

use mps_shim_mps::control::{self, Answer};
use mps_shim_mps::log::Entry;
use mps_shim_protocol::status::daemon::State;
use tracing::{info, warn};

use super::Machine;
use super::event::{Action, Attach, Place, ServerId, Time};
use super::watchdog::{Finding, Watchdog};

/// A fault is usually over soon, and newcomers are waiting for that.
const CHECKS_IN_A_FAULT: Duration = Duration::from_millis(200);
const SHORT_FAULT: Duration = Duration::from_secs(10);
pub const UNREADABLE_LOG: &str = "the server's log is not understood, so clients are found and held \
    only at the next check, short faults go unseen, and a bad kernel's tenant is not named";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// It takes the newcomers of its place.
    Current,
    /// It keeps its clients, and ends after the last.
    Retiring {
        since: Time,
    },
    Ending,
}

pub struct Server {
    pub place: Place,
    pub stage: Stage,
    pub born: Time,
    pub control_pid: Option<i32>,
    pub state: State,
    pub detail: Option<String>,
    /// Why we cannot check it.
    pub own_trouble: Option<String>,
    pub watchdog: Watchdog,
    /// As of its last answer.
    pub listed: Vec<control::Server>,
    /// For whom its MPS server was started.
    pub uid: Option<u32>,
    /// Clients outside our pid namespace, once the log has shown that it reports clients.
    pub unseen: Option<usize>,
    /// It was adopted with no record of its clients, and has not listed them since.
    pub has_unknown_clients: bool,
    /// For as long as it has had a client.
    pub busy_since: Option<Time>,
    /// It was adopted, and its log may still tell of a time when nobody saw who died.
    pub is_catching_up: bool,
    /// How many contexts it had when it last refused one. Clients' settings can lower its limit.
    pub full_at: Option<usize>,
    /// When the latest check that has ended began.
    pub checked: Time,
    pub named: Option<i32>,
    pub has_unreadable_log: bool,
    /// Its latest MPS server.
    pub watched: Option<i32>,
    checking_since: Option<Time>,
    check_at: Time,
    is_on_trial: bool,
}

impl Server {
    pub fn new(place: Place, stage: Stage, now: Time) -> Self {
        Self {
            place,
            stage,
            born: now,
            control_pid: None,
            state: State::Starting,
            detail: None,
            own_trouble: None,
            watchdog: Watchdog::default(),
            listed: Vec::new(),
            uid: None,
            unseen: None,
            has_unknown_clients: false,
            busy_since: None,
            is_catching_up: false,
            full_at: None,
            checked: Time::ZERO,
            named: None,
            has_unreadable_log: false,
            watched: None,
            checking_since: None,
            check_at: now,
            is_on_trial: false,
        }
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Current | Stage::Retiring { .. })
    }

    pub fn check_soon(&mut self) {
        self.check_at = Time::ZERO;
    }

    pub fn listed_clients(&self) -> impl Iterator<Item = i32> {
        self.listed.iter().flat_map(|server| server.clients.iter().copied())
    }

    pub fn unseen_clients(&self) -> usize {
        self.unseen.unwrap_or_else(|| self.listed_clients().filter(|&pid| pid <= 0).count())
    }
}

impl Machine {
    pub(super) fn settle_checks(&mut self) {
        let idle = |(_, it): &(_, &Server)| it.is_serving() && it.checking_since.is_none();
        let next: Vec<_> =
            self.servers.iter().filter(idle).map(|(&id, it)| (id, it.check_at)).collect();
        for (id, time) in next {
            if self.has_come(time)
                && let Some(server) = self.servers.get_mut(&id)
            {
                server.checking_since = Some(self.now);
                server.check_at = self.now + self.rules.check_interval;
                self.actions.push(Action::Check(id));
            }
        }
    }

    pub(super) fn logged(&mut self, id: ServerId, entry: Entry) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.stage != Stage::Ending) else {
            return;
        };
        server.watchdog.read(entry);
        server.has_unreadable_log &= !matches!(entry, Entry::Attached(_) | Entry::ContextOpened(_));
        match entry {
            Entry::Unreadable => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| warn!("{UNREADABLE_LOG}"));
                server.has_unreadable_log = true;
            }
            // Up to driver 575 only a check can count those outside our pid namespace.
            Entry::ContextOpened(..=0) if server.unseen.is_none() => server.check_soon(),
            Entry::ServerStarted { uid } => server.uid = uid,
            Entry::Named(pid) => server.named = Some(pid),
            Entry::Fault => {
                self.faulted(id);
                self.poison(id, self.now);
            }
            Entry::Attached(pid) => {
                *server.unseen.get_or_insert(0) += usize::from(pid <= 0);
                if server.listed.is_empty() {
                    server.check_soon();
                }
                self.attached(id, pid);
            }
            Entry::Detached(..=0) => server.unseen = server.unseen.map(|it| it.saturating_sub(1)),
            Entry::Detached(pid) => self.detached(id, pid),
            Entry::ContextOpened(pid) => self.context_opened(id, pid),
            Entry::ContextClosed(pid) => self.context_closed(pid),
            Entry::Full => self.note_limit(id),
            Entry::Served | Entry::LostNewcomer => {}
        }
    }

    pub(super) fn checked(&mut self, id: ServerId, answer: Answer) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| it.is_serving()) else { return };
        let group = &self.groups[server.place.group];
        let began = server.checking_since.take().unwrap_or(self.now);
        (server.checked, server.is_catching_up) = (began, false);
        let finding = server.watchdog.judge(&answer, &self.rules, group.slots(), self.now);
        let was_in_trouble = server.own_trouble.take().is_some();
        match answer {
            Answer::NotAsked(cause) => {
                if !was_in_trouble {
                    warn!(
                        gpu = group.uuid(),
                        cause, "cannot check the control daemon, and leaves it be"
                    );
                }
                server.own_trouble = Some(cause);
            }
            Answer::Missed(_) => {}
            Answer::Servers(listed) => {
                if let Some(&control::Server { pid, .. }) = listed.last()
                    && server.watched.replace(pid) != Some(pid)
                {
                    self.actions.push(Action::Watch { server: id, pid });
                }
                (server.listed, server.has_unknown_clients) = (listed, false);
                let clients: Vec<_> = server.listed_clients().collect();
                self.listed(id, &clients, began);
            }
        }
        finding.into_iter().for_each(|finding| self.act_on(id, finding));
    }

    fn act_on(&mut self, id: ServerId, finding: Finding) {
        let Finding { state, mut detail, is_new_fault, wants_trial } = finding;
        if is_new_fault {
            self.faulted(id);
        }
        if state == State::Faulted {
            detail = Some(self.holders(id));
            self.follow_fault(id);
        }
        self.enter(id, state, detail);
        if wants_trial && self.servers[&id].stage == Stage::Current {
            self.start_trial(id);
        }
    }

    fn follow_fault(&mut self, id: ServerId) {
        let since = self.servers[&id].watchdog.faulted_since.unwrap_or(self.now);
        let lasted = self.since(since);
        // Whoever came after the question may have come after the fault's end.
        self.poison(id, self.servers[&id].checked.saturating_sub(Duration::from_nanos(1)));
        if self.rules.evict_faulted_after.is_some_and(|patience| lasted >= patience) {
            self.evict(id);
        }
        if let Some(server) = self.servers.get_mut(&id).filter(|_| lasted < SHORT_FAULT) {
            server.check_at = server.check_at.min(self.now + CHECKS_IN_A_FAULT);
        }
    }

    fn holders(&self, id: ServerId) -> String {
        let describe = |pid| match (pid, self.command_of(pid)) {
            (1.., Some(command)) => format!("{pid} ({command})"),
            (1.., None) => pid.to_string(),
            _ => "one outside this pid namespace".into(),
        };
        let holders: Vec<_> = self.servers[&id].listed_clients().map(describe).collect();
        if holders.is_empty() {
            return "the server is in FAULT, and lists no client".into();
        }
        format!("the server stays in FAULT until these clients have ended: {}", holders.join(", "))
    }

    pub(super) fn start_trial(&mut self, id: ServerId) {
        let Some(server) = self.servers.get_mut(&id).filter(|it| !it.is_on_trial) else { return };
        server.is_on_trial = true;
        let uid = server.uid.filter(|_| !server.listed.is_empty());
        self.actions.push(Action::Try { server: id, uid });
    }

    pub(super) fn tried(&mut self, id: ServerId, attach: Option<Attach>) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        server.is_on_trial = false;
        match (server.stage, attach) {
            (Stage::Starting, Some(Attach::Failed(why))) => return self.failed(id, why),
            (_, Some(attach)) => server.watchdog.tried(attach, self.now),
            (_, None) => {}
        }
        if server.stage == Stage::Starting {
            self.actions.push(Action::Link { server: id, place: server.place.clone() });
        }
    }

    /// Logs the change.
    pub(super) fn enter(&mut self, id: ServerId, state: State, detail: Option<String>) {
        let Some(server) = self.servers.get_mut(&id) else { return };
        if (state, &detail) == (server.state, &server.detail) {
            return;
        }
        (server.state, server.detail) = (state, detail);
        let (gpu, cell) = (self.groups[server.place.group].uuid(), server.place.cell.as_deref());
        let (pid, detail) = (server.control_pid, server.detail.as_deref());
        let which =
            if matches!(server.stage, Stage::Retiring { .. }) { "a retiring" } else { "the" };
        if state.is_healthy() {
            info!(gpu, cell, pid, detail, "{which} control daemon is {state}");
        } else {
            warn!(gpu, cell, pid, detail, "{which} control daemon is {state}");
        }
    }
}
