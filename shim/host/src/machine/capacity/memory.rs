//! What a card's memory can offer to tenants with budgets.

use std::time::Duration;

use mps_shim_mps::limits::SERVER_BYTES;
use mps_shim_mps::usage::Usage;
use mps_shim_protocol::Gpu;

use super::{Capacity, Reader};
use crate::machine::facts::{CardMemory, Figures, Time};

/// The driver keeps about this much of a card for itself, and does not count it as used.
const DRIVER_BYTES: u64 = 640 << 20;
/// A reservation needs figures newer than this, since tenants with no budget can take memory at any
/// time.
const FRESH_FOR: Duration = Duration::from_millis(400);

impl Capacity {
    /// The card's memory, with `uses` left for the caller to fill in. A card that has stopped
    /// answering keeps its last figures, since no better ones will come.
    pub fn figures(&self, gpu: &Gpu, now: Time) -> Figures {
        let Some(account) = self.accounts.get(gpu) else { return Figures::Unavailable };
        let Some(usage) = &account.last_known_usage else { return Figures::Unread };
        let Some(total_bytes) = usage.total_bytes else { return Figures::Unavailable };
        let is_answering = account.usage().is_some_and(|it| it.total_bytes.is_some());
        let used_bytes = usage.used_bytes.unwrap_or(0);
        let listed_bytes = usage.users.iter().filter_map(|user| user.bytes).sum();
        Figures::Known(CardMemory {
            total_bytes,
            // A server's memory shows only once it has had a client.
            usable_bytes: total_bytes.saturating_sub(DRIVER_BYTES + SERVER_BYTES),
            used_bytes: used_bytes.saturating_sub(SERVER_BYTES),
            unlisted_bytes: used_bytes.saturating_sub(listed_bytes),
            uses: Default::default(),
            read_at: self.read_at(gpu).filter(|_| is_answering),
            is_fresh: !is_answering || now < account.answered_at + FRESH_FOR,
        })
    }

    pub fn last_known_usage(&self, gpu: &Gpu) -> Option<&Usage> {
        self.accounts.get(gpu)?.last_known_usage.as_ref()
    }

    /// Brings the next read of the group's cards forward to `interval` after the last. The caller
    /// must repeat this at each step.
    pub fn read_every(&mut self, group: usize, interval: Duration) {
        for account in self.accounts.values_mut().filter(|it| it.group == group) {
            if account.reader == Reader::Idle
                && account.reading.as_ref().is_some_and(|it| it.0.is_ok())
            {
                account.read_by(account.answered_at + interval);
            }
        }
    }
}
