//! Follows the daemon, and tells Nomad what it has to offer.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use futures_util::{Stream, stream};
use mps_shim_serve::operator::Daemon;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::messages::{Fingerprint, Stats, TaskAdditions};
use crate::offer::{self, Offer};
use crate::settings::{self, Settings};
use crate::{describe, reserve};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A daemon that takes longer to answer counts as absent.
const PATIENCE: Duration = Duration::from_secs(2);
/// A daemon that only restarts is back by then.
const BRIEF_ABSENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Plugin {
    pub shutdown: Notify,
    settings: OnceLock<Settings>,
    /// As of the last poll.
    offers: Mutex<Vec<Offer>>,
}

impl Plugin {
    pub fn configure(&self, msgpack: &[u8]) -> Result<(), String> {
        let settings = settings::read(msgpack)?;
        self.settings.get_or_init(|| settings);
        Ok(())
    }

    fn settings(&self) -> &Settings {
        self.settings.get_or_init(Settings::default)
    }

    /// The devices now, and again at each change. It never fails or ends, because Nomad would then
    /// give the plugin up until the agent restarts.
    pub fn fingerprints(self: &Arc<Self>) -> impl Stream<Item = Fingerprint> + use<> {
        stream::unfold(
            (self.clone(), None, Instant::now()),
            async |(plugin, sent, mut answered)| {
                loop {
                    plugin.poll(&mut answered).await;
                    let fingerprint = describe::fingerprint(&plugin.offers());
                    if sent.as_ref() != Some(&fingerprint) {
                        return Some((fingerprint.clone(), (plugin, Some(fingerprint), answered)));
                    }
                    sleep(POLL_INTERVAL).await;
                }
            },
        )
    }

    /// `answered` is when the daemon last did.
    async fn poll(&self, answered: &mut Instant) {
        let daemon = Daemon::at(self.settings().directory.clone());
        let listing = timeout(PATIENCE, daemon.list()).await.ok().and_then(Result::ok);
        if listing.is_some() {
            *answered = Instant::now();
        }
        let is_lasting = answered.elapsed() > BRIEF_ABSENCE;
        let mut offers = self.offers();
        *offers = match listing {
            Some(listing) => offer::from_listing(&listing, &offers),
            None => offer::without_daemon(&self.settings().directory, is_lasting, &offers),
        };
    }

    fn offers(&self) -> MutexGuard<'_, Vec<Offer>> {
        self.offers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stats(self: &Arc<Self>, interval: Duration) -> impl Stream<Item = Stats> + use<> {
        stream::unfold((self.clone(), Duration::ZERO), move |(plugin, pause)| async move {
            sleep(pause).await;
            let stats = describe::stats(&plugin.offers(), SystemTime::now());
            Some((stats, (plugin, interval)))
        })
    }

    pub fn reserve(&self, device_ids: &[String]) -> Result<TaskAdditions, String> {
        reserve::additions(&mut self.offers(), device_ids, self.settings())
    }
}
