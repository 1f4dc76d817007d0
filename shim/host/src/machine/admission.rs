//! Registered shims: where each belongs, when it may start, and when it must stop.

use std::collections::BTreeSet;

use mps_shim_protocol::Departure;
use mps_shim_protocol::host::{Admission, Directive, Hello, LONGEST_NAME, Notice, cell_name};
use mps_shim_protocol::status::host::Restriction;

use super::Machine;
use super::event::{Action, Identity, Place, ShimId, Time};
use super::server::Stage;

pub struct Shim {
    pub identity: Identity,
    pub group: usize,
    pub hello: Hello,
    pub name: String,
    pub cell: Option<String>,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// It has asked for nothing, or has been refused.
    Idle,
    /// With what it was last told.
    Waiting(Option<Admission>),
    Admitted {
        since: Time,
    },
    Stopping,
}

impl Shim {
    pub fn place(&self) -> Place {
        Place { group: self.group, cell: self.cell.clone() }
    }

    /// No tenant can ask for it, since a cell's name has no colon.
    fn cell_of_its_own(&self) -> String {
        format!("isolated:{}", self.name)
    }
}

/// As it is shown, stored and typed again by an operator.
pub fn tenant_name(text: &str) -> Option<String> {
    let text = text.trim();
    let name = text[..text.floor_char_boundary(LONGEST_NAME)].trim_end().replace('\0', "\u{fffd}");
    Some(name).filter(|name| !name.is_empty())
}

impl Machine {
    pub(super) fn registered(
        &mut self,
        id: ShimId,
        group: usize,
        identity: Identity,
        hello: Hello,
    ) {
        let names = [hello.name.as_ref(), identity.container_name.as_ref(), Some(&hello.host_name)];
        let name = names.into_iter().flatten().find_map(|name| tenant_name(name));
        let name = name.or_else(|| identity.name()).unwrap_or_else(|| "unnamed".into());
        self.shims
            .insert(id, Shim { identity, group, hello, name, cell: None, phase: Phase::Idle });
        let attached = self.clients.iter().filter(|(_, client)| client.is_attached());
        for client in attached.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.find_shim(client);
        }
    }

    pub(super) fn unregistered(&mut self, id: ShimId) {
        self.shims.remove(&id);
        let clients = self.clients.values_mut().filter(|it| it.shim == Some(id));
        clients.for_each(|client| client.shim = None);
    }

    pub(super) fn told(&mut self, id: ShimId, notice: Notice) {
        let Some(shim) = self.shims.get_mut(&id) else { return };
        match notice {
            Notice::Starting => shim.phase = Phase::Waiting(None),
            Notice::Running { directory } => {
                let cells = [
                    shim.hello.cell.as_deref().and_then(|it| cell_name(it).ok()),
                    Some(shim.cell_of_its_own()),
                ];
                let places = cells.into_iter().map(|cell| Place { group: shim.group, cell });
                shim.cell = places.filter(|it| it.directory() == directory).find_map(|it| it.cell);
                if matches!(shim.phase, Phase::Idle | Phase::Waiting(_)) {
                    shim.phase = Phase::Admitted { since: Time::ZERO };
                }
            }
            Notice::Faulted { client, .. } => {
                let client =
                    self.introduced_client(id, client).and_then(|id| self.clients.get_mut(&id));
                let Some(client) = client else { return };
                client.reported = Some(Departure::Poisoned);
                for &server in &client.servers {
                    self.servers.entry(server).and_modify(|server| server.check_soon());
                }
            }
            Notice::Departed { client, how } => self.departed(id, client, how),
            Notice::Hello(_) | Notice::Attached { .. } => {}
        }
    }

    fn departed(&mut self, shim: ShimId, number: u64, how: Departure) {
        let client = self.introduced_client(shim, number).and_then(|id| self.clients.get_mut(&id));
        let Some(client) = client else { return };
        client.reported = Some(how);
        // Otherwise its server or its end will tell.
        if client.identity.pid == 0 || client.servers.is_empty() {
            client.gone.get_or_insert(self.now);
        }
    }

    /// Those for which shims are running, or are waiting for nothing but a server.
    pub(super) fn places_in_use(&self) -> BTreeSet<Place> {
        let place = |shim: &Shim| match shim.phase {
            Phase::Idle => None,
            Phase::Waiting(_) => self.destination(shim).ok(),
            Phase::Admitted { .. } | Phase::Stopping => Some(shim.place()),
        };
        self.shims.values().filter_map(place).collect()
    }

    pub(super) fn settle_shims(&mut self) {
        for id in self.shims.keys().copied().collect::<Vec<_>>() {
            let shim = &self.shims[&id];
            let (directive, phase, cell) = match &shim.phase {
                Phase::Admitted { .. } if self.is_evacuating(shim.group) => {
                    let reason = "the operator is evacuating this GPU".into();
                    (Directive::Stop { reason }, Phase::Stopping, shim.cell.clone())
                }
                Phase::Waiting(told) => {
                    let place = self.destination(shim);
                    let answer = place.as_ref().map_or_else(Clone::clone, |it| self.admission(it));
                    let phase = match answer {
                        _ if Some(&answer) == told.as_ref() => continue,
                        Admission::Granted { .. } => Phase::Admitted { since: self.now },
                        Admission::Refused { .. } => Phase::Idle,
                        _ => Phase::Waiting(Some(answer.clone())),
                    };
                    (Directive::Admission(answer), phase, place.ok().and_then(|place| place.cell))
                }
                _ => continue,
            };
            self.actions.push(Action::Tell(id, directive));
            self.shims.entry(id).and_modify(|shim| (shim.phase, shim.cell) = (phase, cell));
        }
    }

    /// `Err` is the answer to one that is to go nowhere for now.
    fn destination(&self, shim: &Shim) -> Result<Place, Admission> {
        let (group, index) = (shim.group, self.groups[shim.group].cards[0].alias());
        let restriction = self.ledger.restriction(&shim.name);
        if restriction == Some(Restriction::Refused) {
            Err(Admission::Refused { reason: self.ledger.refusal(&shim.name) })
        } else if self.is_cordoned(group) {
            let reason = format!("GPU {index} is cordoned, until `mps-shim gpu uncordon {index}`");
            Err(Admission::Cordoned { reason })
        } else if self.stop_deadline.is_some() {
            Err(Admission::Wait { reason: "the host's daemon is stopping".into() })
        } else if self.inquiries.iter().any(|inquiry| inquiry.place.group == group) {
            Err(Admission::Wait { reason: "the GPU has just faulted".into() })
        } else if restriction == Some(Restriction::Isolated) {
            Ok(Place { group, cell: Some(shim.cell_of_its_own()) })
        } else {
            let cell = shim.hello.cell.as_deref().map(cell_name).transpose();
            let refuse =
                |why| Admission::Refused { reason: format!("the cell's name is wrong; {why}") };
            Ok(Place { group, cell: cell.map_err(refuse)? })
        }
    }

    fn admission(&self, place: &Place) -> Admission {
        let is_starting = self.server_at(place, Stage::Starting).is_some();
        let failure = self.cells.get(place).and_then(|cell| cell.failure.as_ref());
        // A newcomer that joined now would keep the old server beside its successor.
        match (self.server_at(place, Stage::Current), failure, &place.cell) {
            (Some(id), ..) if !is_starting || (failure.is_some() && self.has_room(id)) => {
                Admission::Granted {
                    directory: place.directory(),
                    has_room: self.has_room(id),
                    isolation: None,
                }
            }
            (None, Some(why), Some(cell)) if !is_starting => {
                let (what, remedy) = match cell.strip_prefix("isolated:") {
                    Some(name) => {
                        ("it is isolated, and its cell".into(), self.ledger.way_back(name))
                    }
                    None => {
                        (format!("the cell {cell:?}"), "leave out --cell to share a server".into())
                    }
                };
                Admission::Refused { reason: format!("{what} can have no server: {why}; {remedy}") }
            }
            (None, Some(why), None) => {
                Admission::Wait { reason: format!("the GPU's server cannot be started: {why}") }
            }
            _ => Admission::Wait { reason: "a new server is starting".into() },
        }
    }
}
