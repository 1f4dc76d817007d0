//! What `nvidia-smi` last said of each GPU, and when to ask again.

use std::time::Duration;

use mps_shim_mps::usage::{Usage, User};

use super::Machine;
use super::event::{Action, Time};

const INTERVAL: Duration = Duration::from_secs(5);
/// However many are watching.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_WHILE_EVACUATING: Duration = Duration::from_secs(1);
/// A little more than was measured, on an H100 and an H200.
const SERVER_BYTES: u64 = 128 << 20;
const CONTEXT_BYTES: u64 = 640 << 20;

#[derive(Default)]
pub struct Memory {
    /// For each GPU of the group, unless `nvidia-smi` fails.
    pub usage: Vec<Usage>,
    /// When it was asked for.
    pub taken: Option<Time>,
    pub asked: Option<Time>,
    /// Since when nothing of ours has been on a GPU that is being evacuated.
    pub vacant_since: Option<Time>,
}

impl Memory {
    pub fn why_no_second_server(&self) -> Option<String> {
        if self.usage.iter().any(|usage| usage.is_exclusive) {
            let remedy = "`nvidia-smi --compute-mode=DEFAULT` allows more";
            return Some(format!(
                "the GPU's exclusive compute mode allows only one server ({remedy})"
            ));
        }
        let free = self.least_free().filter(|&free| free < SERVER_BYTES)?;
        Some(format!("the GPU has only {} MiB of memory free", free >> 20))
    }

    fn least_free(&self) -> Option<u64> {
        self.usage.iter().filter_map(Usage::free_bytes).min()
    }
}

impl Machine {
    pub(super) fn settle_memory(&mut self) {
        for index in 0..self.groups.len() {
            let is_vacant = self.is_evacuating(index)
                && self.servers_of(index).next().is_none()
                && self.clients.values().all(|it| it.group != index || it.released.is_some());
            let since = &mut self.groups[index].memory.vacant_since;
            *since = is_vacant.then(|| since.unwrap_or(self.now));
            if is_vacant && !self.is_evacuated(index) {
                let memory = &self.groups[index].memory;
                let has_looked = memory.taken >= memory.vacant_since;
                self.sample_within(if has_looked {
                    INTERVAL_WHILE_EVACUATING
                } else {
                    Duration::ZERO
                });
            }
        }
        let wanted: Vec<_> = (0..self.groups.len()).filter(|&it| !self.is_evacuated(it)).collect();
        if !wanted.is_empty() && self.sample_at.is_some_and(|time| self.has_come(time)) {
            self.sample_at = None;
            wanted.iter().for_each(|&index| self.groups[index].memory.asked = Some(self.now));
            let cards = wanted.iter().flat_map(|&index| &self.groups[index].cards);
            self.actions.push(Action::Sample(cards.map(|card| card.uuid.clone()).collect()));
        }
    }

    pub(super) fn sample_within(&mut self, delay: Duration) {
        let last = self.groups.iter().filter_map(|group| group.memory.taken).max();
        let wanted = (self.now + delay).max(last.unwrap_or_default() + SHORTEST_INTERVAL);
        self.sample_at = self.sample_at.map(|time| time.min(wanted));
    }

    pub(super) fn sampled(&mut self, usage: Vec<Usage>) {
        self.sample_at = Some(self.now + INTERVAL);
        for group in self.groups.iter_mut().filter(|group| group.memory.asked.is_some()) {
            let is_its_own = |usage: &&Usage| group.cards.iter().any(|card| card.uuid == usage.gpu);
            group.memory.usage = usage.iter().filter(is_its_own).cloned().collect();
            group.memory.taken = group.memory.asked.take();
        }
    }

    pub fn awaits_first_sample(&self) -> bool {
        self.groups.iter().any(|group| group.memory.taken.is_none())
    }

    /// Nothing of ours is on it, but `nvidia-smi` could not say whether anything else is.
    pub(super) fn is_evacuated_unseen(&self, group: usize) -> bool {
        self.is_evacuated(group) && self.groups[group].memory.usage.is_empty()
    }

    /// Nothing is known to be on it, and we no longer so much as look at it.
    pub(super) fn is_evacuated(&self, group: usize) -> bool {
        let Memory { usage, taken, asked, vacant_since } = &self.groups[group].memory;
        vacant_since.is_some()
            && taken >= vacant_since
            && asked.is_none()
            && usage.iter().all(|usage| usage.users.is_empty())
    }

    pub(super) fn outsiders<'a>(&self, usage: &'a Usage) -> impl Iterator<Item = &'a User> {
        let is_known = |pid| self.clients.values().any(|client| client.identity.pid == pid);
        usage.users.iter().filter(move |user| !is_known(user.pid))
    }

    pub(super) fn may_have_outsiders(&self, group: usize) -> bool {
        let usage = &self.groups[group].memory.usage;
        usage.is_empty() || usage.iter().any(|usage| self.outsiders(usage).next().is_some())
    }

    /// Beside those that have arrived too lately to show in the figures.
    pub(super) fn has_memory_for(&self, group: usize, contexts: usize) -> bool {
        let memory = &self.groups[group].memory;
        let shows = |pid| memory.usage.iter().flat_map(|it| &it.users).any(|user| user.pid == pid);
        let late = self.clients.values().filter(|it| {
            it.group == group && it.is_attached() && it.is_tenant_s() && !shows(it.identity.pid)
        });
        let needed = (contexts + late.count()) as u64 * CONTEXT_BYTES;
        self.rules.limits.memory_limit.is_none_or(|mebibytes| mebibytes << 20 >= CONTEXT_BYTES)
            && memory.least_free().is_none_or(|free| free >= needed)
    }
}
