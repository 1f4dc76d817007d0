//! One CUDA process, from its arrival until its memory has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitStatus;

use mps_shim_protocol::host::ClientLimit;
use mps_shim_protocol::{Departure, Gpu};

use super::stuck::Stuck;
use crate::machine::facts::{Identity, ServerId, ShimId, TenantId, Time};

pub struct Client {
    pub identity: Identity,
    /// `None` for a probe, and until the process has been identified.
    pub tenant: Option<TenantId>,
    /// The shim that introduced it, and that shim's number for it.
    pub introduction: Option<(ShimId, u64)>,
    pub group: usize,
    /// A context that is made after a succession may be on the new server.
    pub servers: BTreeSet<ServerId>,
    /// The servers that the client left while it was still on another. A dying client leaves its
    /// servers one by one.
    pub past_servers: BTreeSet<ServerId>,
    pub arrived: Time,
    pub presence: Presence,
    pub contexts: Contexts,
    /// The client's memory on each GPU, as last read while it was attached. The driver does not
    /// list a dead client.
    pub memory_bytes: BTreeMap<Gpu, u64>,
    /// The memory limit that it gave the driver, if its shim has said.
    pub limit: Option<ClientLimit>,
    /// We have copies of its UVM descriptors, or had them until its release.
    pub has_descriptors: bool,
    /// When a fault or the loss of its server cancelled all of its work.
    pub poisoned: Option<Time>,
    /// Whether the process has ended. A process that calls `exec` leaves its server but lives on.
    pub has_ended: bool,
    pub status: Option<ExitStatus>,
    /// How its shim says that it left.
    pub reported: Option<Departure>,
    /// Set while its shim says that its work may never end.
    pub stuck: Option<Stuck>,
    /// When its shim said that it was closing its own copies of the descriptors.
    pub released_by_shim: Option<Time>,
    /// When its server was first found not to list it any more, or `Time::MAX` while it does. A
    /// forked child keeps a dead client listed, and keeps its memory mapped too.
    pub listed_until: Time,
    pub is_in_history: bool,
    pub is_evicted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Attached,
    /// The client has left its server. If we have its descriptors, its memory is held.
    Departed {
        at: Time,
    },
    Released {
        departed: Time,
        at: Time,
    },
}

/// What the log has told of a client's contexts.
#[derive(Default)]
pub struct Contexts {
    /// Whether these counts are complete: the log showed the client's arrival, and has had no gap
    /// since.
    pub is_complete: bool,
    pub open: usize,
    pub ever_opened: usize,
    /// For how many of the contexts ever opened the log named the GPU.
    pub located: usize,
    pub gpus: BTreeSet<Gpu>,
}

impl Client {
    pub fn new(identity: Identity, group: usize, now: Time) -> Self {
        Self {
            identity,
            limit: None,
            tenant: None,
            introduction: None,
            group,
            servers: BTreeSet::new(),
            past_servers: BTreeSet::new(),
            arrived: now,
            presence: Presence::Attached,
            contexts: Contexts::default(),
            memory_bytes: BTreeMap::new(),
            stuck: None,
            has_descriptors: false,
            poisoned: None,
            has_ended: false,
            status: None,
            reported: None,
            released_by_shim: None,
            listed_until: Time::ZERO,
            is_in_history: false,
            is_evicted: false,
        }
    }

    pub fn is_attached(&self) -> bool {
        self.presence == Presence::Attached
    }

    /// Whether it is dead, and we keep its memory mapped.
    pub fn is_held(&self) -> bool {
        self.has_descriptors && matches!(self.presence, Presence::Departed { .. })
    }

    /// The servers on which it may have work.
    pub fn servers_at_risk(&self) -> BTreeSet<ServerId> {
        let past = self.past_servers.iter().filter(|_| !self.is_attached());
        self.servers.iter().chain(past).copied().collect()
    }

    /// The most contexts that the client can have on this GPU. `None` stands for any GPU that it is
    /// not known to use.
    pub fn most_contexts_on(&self, gpu: Option<&Gpu>) -> usize {
        match self.gpus() {
            Some(gpus) if gpu.is_some_and(|gpu| gpus.contains(gpu)) => {
                self.contexts.open.min(self.contexts.ever_opened + 1 - gpus.len())
            }
            Some(_) => 0,
            None => self.open_contexts(),
        }
    }

    pub fn is_released(&self) -> bool {
        matches!(self.presence, Presence::Released { .. })
    }

    pub fn is_listed(&self) -> bool {
        self.listed_until == Time::MAX
    }

    pub fn delist(&mut self, now: Time) {
        self.listed_until = self.listed_until.min(now);
    }

    pub fn depart(&mut self, now: Time) {
        if self.is_attached() {
            self.presence = Presence::Departed { at: now };
        }
    }

    /// The GPUs on which it has had contexts, if all of them are known.
    pub fn gpus(&self) -> Option<&BTreeSet<Gpu>> {
        let Contexts { is_complete, ever_opened, located, gpus, .. } = &self.contexts;
        (*is_complete && located == ever_opened).then_some(gpus)
    }

    /// A client whose contexts the log has not reported is assumed to have one, unless it is a
    /// probe.
    pub fn open_contexts(&self) -> usize {
        let is_untold = !self.contexts.is_complete && self.contexts.ever_opened == 0;
        if is_untold { usize::from(!self.identity.is_probe) } else { self.contexts.open }
    }

    /// Whether its shim says that it left no work on the GPU.
    pub fn is_drained(&self) -> bool {
        matches!(self.reported, Some(Departure::Exited | Departure::Drained | Departure::Poisoned))
    }

    /// Whether it is known to have called `exit` or `exec`, rather than died.
    pub fn left_by_itself(&self) -> bool {
        match self.status {
            Some(status) => status.code().is_some(),
            None => !self.has_ended && self.introduction.is_none(),
        }
    }

    /// `None` if nothing tells how it left.
    pub fn departure(&self) -> Option<Departure> {
        // With no exit status, a client that a shim introduced counts as killed, since the shim
        // would have reported an orderly end.
        let was_killed = self.status.map_or(self.introduction.is_some(), |it| it.code().is_none());
        self.reported.or(match self.status {
            _ if self.stuck.is_some() => Some(Departure::Stuck),
            _ if was_killed => Some(Departure::Abrupt),
            _ if self.poisoned.is_some() => Some(Departure::Poisoned),
            Some(_) => Some(Departure::Exited),
            None => None,
        })
    }
}
