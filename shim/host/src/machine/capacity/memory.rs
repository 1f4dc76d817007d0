//! What a card's memory can offer to tenants with budgets.

use std::time::Duration;

use mps_shim_protocol::Gpu;

use super::{Capacity, Reader, SERVER_BYTES};
use crate::machine::facts::{CardMemory, Figures, Time};

/// The driver keeps about this much of a card for itself, and does not count it as used.
const DRIVER_BYTES: u64 = 640 << 20;
/// Tenants with no budget can take memory at any time, so older figures promise nothing.
const FRESH_FOR: Duration = Duration::from_millis(400);

impl Capacity {
    /// The caller adds what each tenant uses. A card that has stopped answering counts as empty, so
    /// that budgets are still weighed against its size.
    pub fn figures(&self, gpu: &Gpu, now: Time) -> Figures {
        let Some(account) = self.accounts.get(gpu) else { return Figures::Unavailable };
        let Some((_, read_at)) = account.reading else { return Figures::Unread };
        let Some(total_bytes) = account.total_bytes else { return Figures::Unavailable };
        let used_bytes = account.usage().and_then(|usage| usage.used_bytes);
        Figures::Known(CardMemory {
            total_bytes,
            // A server's memory shows only once it has had a client.
            usable_bytes: total_bytes.saturating_sub(DRIVER_BYTES + SERVER_BYTES),
            used_bytes: used_bytes.unwrap_or(0).saturating_sub(SERVER_BYTES),
            uses: Default::default(),
            read_at,
            is_fresh: used_bytes.is_none() || now < account.answered_at + FRESH_FOR,
        })
    }

    /// Holds until the next step.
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
