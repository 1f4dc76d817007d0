//! Hands each of the operator's orders to the module that keeps it.

use mps_shim_protocol::host::{LONGEST_REASON, StandingOrders};
use mps_shim_protocol::operator::Order;
use tracing::info;

use super::Machine;
use super::stored::Maintenance;
use super::turn::Turn;

impl Machine {
    /// Why an order cannot be carried out, with the remedy.
    pub fn objection(&self, order: &Order) -> Option<String> {
        match order {
            Order::Cordon(gpu) | Order::Uncordon(gpu) | Order::Evacuate(gpu) => {
                self.group_with(gpu).err()
            }
            Order::Close { reason, .. } if reason.len() > LONGEST_REASON => {
                Some(format!("the reason is longer than {LONGEST_REASON} bytes; shorten it"))
            }
            Order::Close { gpu, .. } => self.group_with(gpu).err(),
            Order::Stop { name, id } => (self.admission.shims_of(name, id).is_empty())
                .then(|| format!("{name:?} has no shim here any more; see `mps-shim ps`")),
            Order::Replace(gpu) => self.group_with(gpu).map_or_else(Some, |group| {
                let is_closed = self.admission.is_evacuating(&self.groups[group])
                    || self.life.stop_deadline().is_some();
                let closed = "it is being evacuated or the daemon is stopping, so no server is started; \
                    after an evacuation, `mps-shim gpu uncordon` starts one";
                let breakdown = self.capacity.breakdown(group).map(|it| it.reason);
                is_closed.then(|| closed.into()).or(breakdown)
            }),
            Order::Isolate(name) => self.blame.objection_to_isolating(name),
            Order::Release(name) => self.blame.objection_to_releasing(name),
        }
    }

    pub(super) fn obey(&mut self, order: Order, turn: &mut Turn) {
        if self.objection(&order).is_some() {
            return;
        }
        info!(?order, "the operator's order");
        let group = order.gpu().and_then(|gpu| self.group_with(gpu).ok());
        match (order, group) {
            (Order::Cordon(_), Some(group)) => self.close(group, false, None, turn),
            (Order::Evacuate(_), Some(group)) => self.close(group, true, None, turn),
            (Order::Close { is_evacuation, reason, .. }, Some(group)) => {
                self.close(group, is_evacuation, Some(&reason), turn)
            }
            (Order::Uncordon(_), Some(group)) => self.admission.open(&turn.groups[group]),
            (Order::Replace(_), Some(group)) => {
                // A cell's server holds a stuck client's memory for as long as newcomers keep joining it.
                let stuck = self.tenants.occupancy().into_iter().filter(|it| it.1.has_stuck_hold);
                self.servers.ask_for_replacement(group, stuck.map(|(server, _)| server))
            }
            (Order::Isolate(name), _) => {
                self.blame.isolate(&name);
                self.blame.remember_containers(self.tenants.containers());
            }
            (Order::Release(name), _) => self.blame.release(&name),
            (Order::Stop { name, id }, _) => {
                for shim in self.admission.shims_of(&name, &id) {
                    self.admission.dismiss(shim, turn);
                }
            }
            (_, None) => {}
        }
    }

    fn close(&mut self, group: usize, is_evacuation: bool, reason: Option<&str>, turn: &Turn) {
        let how = if is_evacuation { Maintenance::Evacuation } else { Maintenance::Cordon };
        self.admission.close(&turn.groups[group], how, reason, turn.now);
        if is_evacuation {
            self.capacity.recheck_vacancy(group);
        }
    }

    /// What the shims of this group must obey while no daemon answers. It changes only with the
    /// stored ledger.
    pub fn standing_orders(&self, group: usize) -> StandingOrders {
        StandingOrders {
            cordon: self.admission.why_cordoned(&self.groups[group]),
            restricted: self.blame.restricted_tenants(),
            has_default_budget: self.rules.default_budget.is_some(),
        }
    }

    fn group_with(&self, uuid: &str) -> Result<usize, String> {
        let found = self.groups.iter().position(|group| group.gpus().any(|gpu| gpu.0 == uuid));
        found.ok_or_else(|| format!("{uuid:?} is not served; see `mps-shim ps`"))
    }
}
