//! Picks a GPU for a container that does not exist yet, and spreads those that start together.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::operator::Picked;

use super::{Admissions, Conditions};
use crate::machine::facts::{Group, Time};

/// How long a pick is kept for its container's shim to come and claim it.
const UNCLAIMED: Duration = Duration::from_secs(10);
/// How long a tenant may take to allocate its memory.
const LOADING: Duration = Duration::from_secs(60);
/// Anyone who can look may ask for picks.
const MOST_PICKS: usize = 4096;

/// A lease on GPUs. It passes to the next shim that asks to start there.
pub struct Pick {
    gpus: Vec<Gpu>,
    expires: Time,
}

impl Admissions {
    /// Takes the open choice with the most memory for each of its newcomers.
    pub fn pick(
        &mut self,
        choices: &[Vec<Gpu>],
        conditions: &impl Conditions,
        now: Time,
    ) -> Picked {
        self.picks.retain(|pick| now < pick.expires);
        let mut closed = Vec::new();
        let mut open = Vec::new();
        for (position, gpus) in choices.iter().enumerate().filter(|(_, gpus)| !gpus.is_empty()) {
            let crowding = gpus.iter().map(|gpu| self.crowding(gpu, conditions, now));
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
        self.picks.push_back(Pick { gpus: choices[position].clone(), expires: now + UNCLAIMED });
        Picked::Leased(position)
    }

    /// Least is best. Tenants whose memory may not show yet will share what is free, and the number
    /// of tenants settles a tie. `Err` says why the GPU is not open.
    fn crowding(
        &self,
        gpu: &Gpu,
        conditions: &impl Conditions,
        now: Time,
    ) -> Result<(Reverse<u64>, usize), String> {
        let groups = conditions.groups();
        let group = groups.iter().position(|group| group.gpus().any(|it| it == gpu));
        let group = group.ok_or_else(|| format!("{gpu} is not served"))?;
        if let Some(cordon) = self.cordon(&groups[group]) {
            return Err(format!("{gpu} is {cordon}"));
        } else if !conditions.takes_picks(group) {
            return Err(format!("{gpu} is {}", conditions.state(group)));
        }
        let unclaimed = self.picks.iter().filter(|pick| pick.gpus.contains(gpu)).count();
        let arrivals = self.requests.values().filter(|request| request.group == group);
        let loading = arrivals
            .filter_map(|request| request.arrival.as_ref())
            .filter(|(at, gpus)| now < *at + LOADING && (gpus.is_empty() || gpus.contains(gpu)));
        let share = conditions.free_bytes(gpu) / (1 + unclaimed + loading.count()) as u64;
        Ok((Reverse(share), conditions.tenant_count(group) + unclaimed))
    }
}

/// Takes the group's oldest pick, and gives its GPUs. There are none if the group has no pick.
pub fn claim(picks: &mut VecDeque<Pick>, group: &Group, now: Time) -> Vec<Gpu> {
    let is_here = |pick: &Pick| now < pick.expires && group.gpus().any(|it| pick.gpus.contains(it));
    let oldest = picks.iter().position(is_here).and_then(|position| picks.remove(position));
    oldest.map(|pick| pick.gpus).unwrap_or_default()
}
