//! Each GPU's servers: which there should be, which takes newcomers, and how each is doing.
//!
//! A server here is a control daemon together with the MPS server that it starts.

mod checks;
mod log;
mod stages;
mod succession;
#[cfg(test)]
mod tests;
mod views;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use mps_shim_mps::control;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::status::daemon::State;

use self::log::LogState;
use self::succession::{Reason, Succession};
pub use self::views::Availability;
use self::watchdog::Watchdog;
use super::facts::{Occupancy, Place, ServerFault, ServerId, Sighting, Time};

/// The most servers on one GPU.
pub const MOST_SERVERS: usize = 8;

pub struct Servers {
    servers: BTreeMap<ServerId, Server>,
    places: BTreeMap<Place, Succession>,
    /// The groups that have had a server at some time.
    served: BTreeSet<usize>,
    replacements: BTreeMap<(usize, Reason), u64>,
    next_id: ServerId,
    news: Vec<News>,
}

/// What the rest of the daemon needs of the servers.
#[derive(Default)]
pub struct Demand {
    pub stop_deadline: Option<Time>,
    /// The places where shims run, or wait only for a server to start.
    pub places: BTreeSet<Place>,
    pub occupancy: BTreeMap<ServerId, Occupancy>,
    pub groups: Vec<GroupDemand>,
}

#[derive(Clone, Default)]
pub struct GroupDemand {
    pub is_evacuating: bool,
    /// A card is lost or needs a reset, so a new server would be no better than the old.
    pub is_broken: bool,
    pub why_no_second_server: Option<String>,
    /// The card may have unknown processes, which could be clients of a server whose client list we
    /// lack.
    pub may_have_unknown_clients: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum News {
    Seen {
        server: ServerId,
        group: usize,
        sighting: Sighting,
    },
    Faulted(ServerFault),
    /// A fault has cancelled the work of the clients that had arrived by then. `gpus` is `None` if
    /// it has done so on all of the server's GPUs.
    WorkCancelled {
        server: ServerId,
        gpus: Option<BTreeSet<Gpu>>,
        arrived_by: Time,
    },
    /// The MPS server has died under its clients. `Lost` follows.
    Died {
        server: ServerId,
        place: Place,
    },
    /// The server's clients have lost it, through no tenant's fault.
    Lost {
        server: ServerId,
        reason: String,
    },
    /// The server has refused a context because it has no free slot.
    Full(ServerId),
    /// These clients have kept their server in FAULT for longer than `--evict-faulted-after`.
    Overstayed(Vec<i32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Starting,
    /// The server takes the newcomers of its place.
    Current,
    /// The server keeps its clients, and ends after the last one has left.
    Retiring {
        since: Time,
    },
    Ending,
}

struct Server {
    place: Place,
    /// The server's GPUs, in the order in which it numbers them.
    gpus: Vec<Gpu>,
    stage: Stage,
    /// The place's `control` leads to this server. The link can remain after the server has begun
    /// to retire, since a newcomer that finds no socket runs outside MPS.
    is_linked: bool,
    born: Time,
    control_pid: Option<i32>,
    /// The pid of the latest MPS server, which is watched for its end.
    mps_server_pid: Option<i32>,
    /// The user for whom the MPS server was started.
    uid: Option<u32>,
    state: State,
    detail: Option<String>,
    watchdog: Watchdog,
    log: LogState,
    /// The MPS servers and clients in the control daemon's last answer.
    listed: Vec<control::Server>,
    /// Neither its log, its answers nor the last daemon's record has told us who is attached.
    has_unknown_clients: bool,
    /// Since when the server has had tenants without a break.
    busy_since: Option<Time>,
    /// Why a problem on our side keeps us from checking the server.
    own_trouble: Option<String>,
    /// The start time of the latest finished check.
    checked: Time,
    checking_since: Option<Time>,
    check_at: Time,
    is_on_trial: bool,
    /// The link has been requested, so newcomers may reach the server before the link is confirmed.
    is_being_linked: bool,
}

impl Servers {
    pub fn new(first_id: ServerId) -> Self {
        let (servers, places, served, replacements, news) = Default::default();
        Self { servers, places, served, replacements, next_id: first_id, news }
    }

    pub fn take_news(&mut self) -> Vec<News> {
        mem::take(&mut self.news)
    }

    fn at(&self, place: &Place, stage: Stage) -> Option<ServerId> {
        let mut servers = self.servers.iter();
        servers.find(|(_, it)| it.place == *place && it.stage == stage).map(|(&id, _)| id)
    }

    fn of_group(&self, group: usize) -> impl Iterator<Item = (ServerId, &Server)> {
        self.servers.iter().map(|(&id, it)| (id, it)).filter(move |(_, it)| it.place.group == group)
    }

    fn report(&mut self, server: ServerId, sighting: Sighting) {
        let group = self.servers[&server].place.group;
        self.news.push(News::Seen { server, group, sighting });
    }

    /// Whether ending the server could take anything from anyone.
    fn is_occupied(&self, id: ServerId, demand: &Demand) -> bool {
        let server = &self.servers[&id];
        let may_have_others = demand.groups[server.place.group].may_have_unknown_clients;
        server.unseen_clients() > 0
            || demand.occupancy.get(&id).is_some_and(|it| it.has_hold || !it.pids.is_empty())
            || (server.has_unknown_clients && may_have_others)
    }
}

impl Server {
    fn new(place: Place, gpus: Vec<Gpu>, stage: Stage, now: Time) -> Self {
        Self {
            place,
            gpus,
            stage,
            is_linked: stage == Stage::Current,
            born: now,
            control_pid: None,
            mps_server_pid: None,
            uid: None,
            state: State::Starting,
            detail: None,
            watchdog: Watchdog::default(),
            log: LogState::default(),
            listed: Vec::new(),
            has_unknown_clients: false,
            busy_since: None,
            own_trouble: None,
            checked: Time::ZERO,
            checking_since: None,
            check_at: now,
            is_on_trial: false,
            is_being_linked: false,
        }
    }

    fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Current | Stage::Retiring { .. })
    }

    fn check_soon(&mut self) {
        self.check_at = Time::ZERO;
    }

    fn listed_clients(&self) -> impl Iterator<Item = i32> {
        self.listed.iter().flat_map(|server| server.clients.iter().copied())
    }

    /// How many clients are outside our pid namespace. They all show as pid 0.
    fn unseen_clients(&self) -> usize {
        self.log.unseen.unwrap_or_else(|| self.listed_clients().filter(|&pid| pid <= 0).count())
    }
}
