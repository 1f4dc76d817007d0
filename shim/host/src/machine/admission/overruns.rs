//! Adds up each tenant's processes, and acts on a tenant that stays over its budget.

use std::cmp::Reverse;
use std::time::Duration;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::Directive;
use mps_shim_protocol::share::mebibytes;
use tracing::warn;

use super::{Admissions, Conditions};
use crate::machine::event::Action;
use crate::machine::facts::{CardMemory, Figures, MemoryUse, ShimId, Time};
use crate::machine::turn::Turn;
use crate::options::OnOverBudget;

/// How long a tenant may stay over its budget. This lets an old worker exit while its replacement
/// starts.
const GRACE: Duration = Duration::from_secs(2);
/// Two reads that are further apart than this say nothing of the time between them.
const LONGEST_GAP: Duration = Duration::from_millis(1500);
/// How often a card is read while a tenant could exceed its budget. `OVERRUN_INTERVAL` applies
/// while one does.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const OVERRUN_INTERVAL: Duration = Duration::from_millis(200);
/// The driver's figure for a process at its cap can be a little above the cap.
const ROUNDING: u64 = 64 << 20;
const MOST_PROCESSES_NAMED: usize = 8;
const COMMAND_CHARACTERS: usize = 40;

/// Every read of the card from `since` to `latest` has found the tenant over its budget.
pub struct Overrun {
    since: Time,
    latest: Time,
}

impl Admissions {
    /// Called after each read of a card.
    pub fn check_budgets(&mut self, gpu: &Gpu, conditions: &impl Conditions, turn: &mut Turn) {
        let earlier = self.overruns.remove(gpu).unwrap_or_default();
        let is_here = |group: usize| turn.groups[group].gpus().any(|it| it == gpu);
        if !self.reservations.values().any(|it| is_here(it.group)) {
            return;
        }
        let Figures::Known(CardMemory { uses, read_at: Some(read_at), .. }) =
            conditions.figures(gpu, turn.now)
        else {
            return;
        };
        for (shim, used) in uses {
            let Some(budget) = self.reservations.get(&shim).map(|it| it.bytes) else { continue };
            let slack = if used.processes.len() == 1 { ROUNDING } else { 0 };
            let is_over =
                used.live_bytes() + charged_holds(&used, budget) > budget.saturating_add(slack);
            // A stop would free nothing of a tenant that has only holds.
            let is_alive = !used.processes.is_empty();
            let Some(request) = self.requests.get(&shim).filter(|_| is_over && is_alive) else {
                continue;
            };
            let (name, knows_budgets) =
                (request.tenant.name.to_string(), request.tenant.knows_budgets);
            let (reason, largest) = describe(used, budget);
            let ongoing = earlier.get(&shim).filter(|it| read_at < it.latest + LONGEST_GAP);
            let mut since = ongoing.map_or(read_at, |it| it.since);
            if !earlier.contains_key(&shim) {
                warn!(gpu = gpu.0, tenant = name, "{reason}");
                turn.act(Action::Tell(shim, Directive::OverBudget { reason }));
            } else if turn.rules.on_over_budget == OnOverBudget::Stop && read_at >= since + GRACE {
                warn!(
                    gpu = gpu.0,
                    tenant = name,
                    "stopping a tenant that has stayed over its budget"
                );
                if knows_budgets {
                    turn.act(Action::Tell(shim, Directive::EndOverrun { reason, largest }));
                } else {
                    self.stop(shim, &reason, turn);
                }
                // The shim may end just one client, so the grace period starts again.
                since = read_at;
            }
            self.overruns
                .entry(gpu.clone())
                .or_default()
                .insert(shim, Overrun { since, latest: read_at });
        }
    }

    /// The groups to read more often. MPS itself caps a tenant that has a single process, so most
    /// tenants need no extra reads.
    pub(super) fn intervals_for_overruns(
        &self,
        conditions: &impl Conditions,
    ) -> Vec<(usize, Duration)> {
        if self.reservations.is_empty() {
            return Vec::new();
        }
        let uncapped =
            conditions.shims_not_bounded_by_a_cap().into_iter().map(|it| (it, WATCH_INTERVAL));
        let over =
            self.overruns.values().flat_map(|it| it.keys()).map(|&it| (it, OVERRUN_INTERVAL));
        let with_group =
            |(shim, interval): (ShimId, _)| Some((self.reservations.get(&shim)?.group, interval));
        uncapped.chain(over).filter_map(with_group).collect()
    }
}

/// The held memory that counts against a running tenant. One restart of its workers can leave a
/// budget's worth for a few seconds, and that is excused. A crash loop piles up more.
fn charged_holds(used: &MemoryUse, budget: u64) -> u64 {
    used.stuck_bytes + (used.held_bytes - used.stuck_bytes).saturating_sub(budget)
}

/// Returns the message about an overrun, and the shim's number for the largest process.
fn describe(mut used: MemoryUse, budget: u64) -> (String, Option<u64>) {
    used.processes.sort_by_key(|it| Reverse(it.bytes));
    let mut named: Vec<_> = (used.processes.iter().take(MOST_PROCESSES_NAMED))
        .map(|it| {
            let command: String = it.command.chars().take(COMMAND_CHARACTERS).collect();
            let pid = it.number.map_or(format!("host pid {}", it.pid), |pid| format!("pid {pid}"));
            format!("{pid} ({command}) has {}", mebibytes(it.bytes))
        })
        .collect();
    let others = used.processes.len() - named.len();
    named.extend((others > 0).then(|| format!("{others} more have the rest")));
    let held = used.held_bytes;
    named.extend((held > 0).then(|| format!("{} is held for dead processes", mebibytes(held))));
    let (total, budget, named) =
        (mebibytes(used.live_bytes() + held), mebibytes(budget), named.join(", "));
    let reason = format!(
        "the tenant uses {total} of GPU memory, over its budget of {budget}: {named}; raise \
         --gpu-memory, or run fewer or smaller processes"
    );
    (reason, used.processes.first().and_then(|it| it.number))
}
