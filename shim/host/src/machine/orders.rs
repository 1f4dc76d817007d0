//! What the operator asks for, and the daemon's own start and stop.

use mps_shim_console::values::Brief;
use mps_shim_protocol::operator::Order;
use mps_shim_protocol::status::host::Restriction;
use tracing::info;

use super::Machine;
use super::admission::tenant_name;
use super::event::{Action, Place};
use super::server::Stage;
use super::stored::{MOST_TENANTS, Maintenance};

impl Machine {
    /// Why an order cannot be carried out, with the remedy.
    pub fn objection(&self, order: &Order) -> Option<String> {
        match order {
            Order::Cordon(gpu)
            | Order::Uncordon(gpu)
            | Order::Evacuate(gpu)
            | Order::Replace(gpu) => {
                let Some(group) = self.group_with(gpu) else {
                    return Some(format!("{gpu:?} is not served; see `mps-shim ps`"));
                };
                let is_closed = self.is_evacuating(group) || self.stop_deadline.is_some();
                (matches!(order, Order::Replace(_)) && is_closed).then(|| {
                    "it is being evacuated or stopped, so it is to have no new server; after an \
                     evacuation, `mps-shim gpu uncordon` starts one"
                        .into()
                })
            }
            Order::Isolate(name) | Order::Release(name) => match (order, tenant_name(name)) {
                (_, None) => Some("the name is empty; `mps-shim ps` has the tenants' names".into()),
                (Order::Release(_), Some(name)) if !self.ledger.tenants.contains_key(&name) => {
                    Some(format!(
                        "no tenant {name:?} is blamed, isolated or refused; see `mps-shim ps`"
                    ))
                }
                (Order::Isolate(_), Some(name)) if !self.ledger.has_room_for(&name) => Some(
                    format!("{MOST_TENANTS} tenants are isolated or refused; release one first"),
                ),
                _ => None,
            },
        }
    }

    pub(super) fn obey(&mut self, order: Order) {
        if self.objection(&order).is_some() {
            return;
        }
        info!(?order, "the operator's order");
        let (Order::Cordon(text)
        | Order::Uncordon(text)
        | Order::Evacuate(text)
        | Order::Replace(text)
        | Order::Isolate(text)
        | Order::Release(text)) = &order;
        let (group, name) =
            (self.group_with(text).unwrap_or(0), tenant_name(text).unwrap_or_default());
        let gpus = self.groups[group].cards.iter().map(|card| card.uuid.0.clone());
        let maintenance = &mut self.ledger.maintenance;
        match order {
            Order::Cordon(_) => gpus.for_each(|gpu| {
                maintenance.entry(gpu).or_insert(Maintenance::Cordon);
            }),
            Order::Evacuate(_) => {
                maintenance.extend(gpus.map(|gpu| (gpu, Maintenance::Evacuation)));
                // Something may have started since we last looked.
                self.groups[group].memory.vacant_since = None;
            }
            Order::Uncordon(_) => gpus.for_each(|gpu| {
                maintenance.remove(&gpu);
            }),
            Order::Replace(_) => {
                self.cells.entry(Place::common(group)).or_default().ask_for_replacement()
            }
            Order::Isolate(_) => {
                let record = self.ledger.tenant(&name).into_iter();
                record.for_each(|record| record.restriction = Some(Restriction::Isolated));
            }
            Order::Release(_) => drop(self.ledger.tenants.remove(&name)),
        }
    }

    fn group_with(&self, uuid: &str) -> Option<usize> {
        self.groups.iter().position(|group| group.cards.iter().any(|card| card.uuid.0 == uuid))
    }

    fn maintenance(&self, group: usize) -> Option<Maintenance> {
        let cards = self.groups[group].cards.iter();
        cards.filter_map(|card| self.ledger.maintenance.get(&card.uuid.0).copied()).max()
    }

    pub(super) fn is_cordoned(&self, group: usize) -> bool {
        self.maintenance(group).is_some()
    }

    pub(super) fn is_evacuating(&self, group: usize) -> bool {
        self.maintenance(group) == Some(Maintenance::Evacuation)
    }

    /// Whether the daemon is stopping, and leaves its servers to the next.
    pub(super) fn keeps_servers(&self) -> bool {
        self.rules.keep_servers && self.stop_deadline.is_some()
    }

    pub(super) fn stop(&mut self) {
        if self.stop_deadline.is_some() {
            return;
        }
        self.stop_deadline = Some(self.now + self.rules.stop_timeout);
        match self.rules.keep_servers {
            true => info!("stopping, and leaving the servers to the next daemon"),
            false => {
                info!(timeout = %Brief(self.rules.stop_timeout), "stopping once the clients have left")
            }
        }
    }

    pub(super) fn settle_life(&mut self) {
        let Some(deadline) = self.stop_deadline else { return self.settle_start() };
        let keeps = self.rules.keep_servers;
        let are_settled = self.servers.values().all(|server| keeps && server.is_serving());
        // A hold ends with this process.
        let is_holding = self.clients.values().any(|client| client.is_held());
        if are_settled && (!is_holding || self.has_come(deadline)) {
            self.actions.push(Action::Exit(Ok(())));
        }
    }

    fn settle_start(&mut self) {
        let failure = |group| self.cells.get(&Place::common(group))?.failure.clone();
        let is_served = |group| {
            self.is_evacuating(group)
                || self.server_at(&Place::common(group), Stage::Current).is_some()
        };
        let mut groups = 0..self.groups.len();
        if self.is_announced || !groups.clone().all(|it| is_served(it) || failure(it).is_some()) {
            return;
        }
        if groups.any(is_served) || self.servers.values().any(|server| server.is_serving()) {
            self.is_announced = true;
            self.actions.push(Action::AnnounceReady);
        } else {
            self.actions.push(Action::Exit(Err(failure(0).unwrap_or_default())));
        }
    }
}
