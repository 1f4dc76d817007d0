//! Picks a GPU for a container that does not exist yet, and spreads those that start together.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::operator::Picked;
use mps_shim_protocol::share::Share;

use super::{Admissions, Conditions};
use crate::machine::facts::{Figures, Group, Time};

/// How long a pick is kept for its container's shim to come and claim it.
const UNCLAIMED: Duration = Duration::from_secs(10);
/// How long a tenant may take to allocate its memory.
const LOADING: Duration = Duration::from_secs(60);
/// Picks are bounded, since anyone who can reach the operator's socket may ask for them.
const MOST_PICKS: usize = 4096;

/// A lease on GPUs. It passes to the next shim that asks to start there.
pub struct Pick {
    gpus: Vec<Gpu>,
    share: Share,
    expires: Time,
}

/// How bad a GPU would be for a newcomer. The first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Crowding {
    is_too_small: bool,
    must_wait: bool,
    /// The sum of the shares there, if the newcomer asks for one.
    share_percent: u64,
    /// The newcomer's expected part of the free memory.
    free_bytes: Reverse<u64>,
    tenants: usize,
}

impl Admissions {
    /// Leases the least crowded of the choices that are open, as [`Crowding`] ranks them.
    pub fn pick(
        &mut self,
        choices: &[Vec<Gpu>],
        share: Share,
        default_budget: Option<u64>,
        conditions: &impl Conditions,
        now: Time,
    ) -> Picked {
        self.picks.retain(|pick| now < pick.expires);
        let mut closed = Vec::new();
        let mut open = Vec::new();
        for (position, gpus) in choices.iter().enumerate().filter(|(_, gpus)| !gpus.is_empty()) {
            let crowding =
                gpus.iter().map(|gpu| self.crowding(gpu, share, default_budget, conditions, now));
            match crowding.collect::<Result<Vec<_>, _>>() {
                Ok(of_each) => open.push((of_each.into_iter().max(), position)),
                Err(why) => closed.push(why),
            }
        }
        let Some((_, position)) = open.into_iter().min() else {
            return Picked::NoneOpen(closed.join(", "));
        };
        if self.picks.len() == MOST_PICKS {
            self.picks.pop_front();
        }
        self.picks.push_back(Pick {
            gpus: choices[position].clone(),
            share,
            expires: now + UNCLAIMED,
        });
        Picked::Leased(position)
    }

    /// Tenants with no budget, whose memory may not show yet, will share what is free. `Err` says
    /// why the GPU is not open.
    fn crowding(
        &self,
        gpu: &Gpu,
        share: Share,
        default_budget: Option<u64>,
        conditions: &impl Conditions,
        now: Time,
    ) -> Result<Crowding, String> {
        let groups = conditions.groups();
        let group = groups.iter().position(|group| group.gpus().any(|it| it == gpu));
        let group = group.ok_or_else(|| format!("{gpu} is not served"))?;
        if let Some(cordon) = self.cordon(&groups[group]) {
            return Err(format!("{gpu} is {cordon}"));
        } else if !conditions.takes_picks(group) {
            return Err(format!("{gpu} is {}", conditions.state(group)));
        }
        let picks =
            || self.picks.iter().filter(|pick| pick.gpus.contains(gpu)).map(|pick| pick.share);
        let budget_of = |share: Share| share.budget_bytes.or(default_budget);
        let arrivals = self
            .requests
            .values()
            .filter(|it| it.group == group && it.budget(default_budget).is_none());
        let loading = arrivals
            .filter_map(|request| request.arrival.as_ref())
            .filter(|(at, gpus)| now < *at + LOADING && (gpus.is_empty() || gpus.contains(gpu)));
        let sharers = 1 + loading.count() + picks().filter(|&it| budget_of(it).is_none()).count();
        let (usable, available) = match conditions.figures(gpu, now) {
            Figures::Known(card) if card.read_at.is_none() => (card.usable_bytes, 0),
            Figures::Known(card) => (card.usable_bytes, self.available_bytes(group, &card, groups)),
            Figures::Unread | Figures::Unavailable => (u64::MAX, 0),
        };
        let promised = picks()
            .filter_map(budget_of)
            .fold(self.queued_bytes(group, default_budget), u64::saturating_add);
        let (free, budget) = (available.saturating_sub(promised), budget_of(share).unwrap_or(0));
        let shares =
            self.share_percent(group) + picks().filter_map(|it| it.share_percent).sum::<f64>();
        Ok(Crowding {
            is_too_small: budget > usable,
            must_wait: budget > free,
            share_percent: share.share_percent.map_or(0, |_| shares as u64),
            free_bytes: Reverse(free / sharers as u64),
            tenants: conditions.tenant_count(group) + picks().count(),
        })
    }
}

/// Removes the group's oldest pick for this share and returns its GPUs, or an empty list if there
/// is no such pick.
pub fn claim(picks: &mut VecDeque<Pick>, group: &Group, share: Share, now: Time) -> Vec<Gpu> {
    let is_here = |pick: &Pick| {
        now < pick.expires && pick.share == share && group.gpus().any(|it| pick.gpus.contains(it))
    };
    let oldest = picks.iter().position(is_here).and_then(|position| picks.remove(position));
    oldest.map(|pick| pick.gpus).unwrap_or_default()
}
