//! An account for each GPU: its memory, its servers' slots, and the card's health.
//!
//! Each card is read by itself, so that one that is lost or hangs takes nothing from the others.

mod memory;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mps_shim_mps::gpus::LostCard;
use mps_shim_mps::limits::{CONTEXT_BYTES, SERVER_BYTES};
use mps_shim_mps::usage::{ReadError, Usage};
use mps_shim_protocol::Gpu;
use mps_shim_protocol::status::daemon::State;
use mps_shim_protocol::status::host::{BlindTo, Blindness};
use tracing::{info, warn};

use super::event::Action;
use super::facts::{Group, ServerId, Time};
use super::turn::Turn;
use crate::options::Rules;

/// The longest time between two reads of a card.
const INTERVAL: Duration = Duration::from_secs(5);
/// The shortest time between two reads of a card, however many callers ask for figures.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const INTERVAL_WHILE_EVACUATING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Capacity {
    accounts: BTreeMap<Gpu, Account>,
    /// How many contexts a server had when it last refused one. Clients' settings can lower its limit.
    slot_limits: BTreeMap<ServerId, usize>,
    unlisted: Vec<LostCard>,
}

struct Account {
    group: usize,
    /// The index by which an operator names the card.
    alias: String,
    /// The latest result, and when it was asked for.
    reading: Option<(Result<Usage, ReadError>, Time)>,
    answered_at: Time,
    /// The result of the last read that gave memory figures. A card that never gives any keeps its
    /// first result.
    last_known_usage: Option<Usage>,
    /// Set by the last conclusive read. A read that fails does not clear a breakdown.
    breakdown: Option<Breakdown>,
    reader: Reader,
    next_read: Time,
    /// Since when the card has been under evacuation with nothing of ours on it.
    vacant_since: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Idle,
    Reading {
        since: Time,
    },
    Closing,
    /// The card is evacuated, and we leave it alone so that it can be reset.
    Closed,
}

/// Why a group can take no tenant until an operator has seen to a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breakdown {
    pub state: State,
    pub reason: String,
}

impl Capacity {
    pub fn open_accounts(&mut self, index: usize, group: &Group) {
        for card in &group.cards {
            let account = Account {
                group: index,
                alias: card.alias(),
                reading: None,
                answered_at: Time::ZERO,
                last_known_usage: None,
                breakdown: None,
                reader: Reader::Idle,
                next_read: Time::ZERO,
                vacant_since: None,
            };
            self.accounts.insert(card.uuid.clone(), account);
        }
    }

    fn of_group(&self, group: usize) -> impl Iterator<Item = &Account> {
        self.accounts.values().filter(move |account| account.group == group)
    }

    pub fn card_read(&mut self, gpu: &Gpu, usage: Result<Usage, ReadError>, turn: &Turn) {
        let Some(account) = self.accounts.get_mut(gpu) else { return };
        let Reader::Reading { since } = account.reader else { return };
        let before = account.trouble();
        account.breakdown = account.breakdown_after(&usage);
        if let Ok(usage) = &usage
            && (usage.total_bytes.is_some() || account.last_known_usage.is_none())
        {
            account.last_known_usage = Some(usage.clone());
        }
        account.answered_at = turn.now;
        (account.reading, account.reader) = (Some((usage, since)), Reader::Idle);
        account.next_read = account.next_read.max(turn.now + SHORTEST_INTERVAL);
        match account.trouble() {
            trouble if trouble == before => {}
            Some(trouble) => warn!(gpu = gpu.0, "{trouble}"),
            None => info!(gpu = gpu.0, "the card is in order again"),
        }
    }

    pub fn card_closed(&mut self, gpu: &Gpu, is_closed: bool) {
        let Some(account) = self.accounts.get_mut(gpu) else { return };
        account.reader = Reader::Closed;
        if let (false, Some((usage, _))) = (is_closed, &mut account.reading) {
            let cause = "the process that read it is stuck in the driver";
            *usage = Err(ReadError::Unreadable(cause.into()));
        }
    }

    pub fn note_unlisted(&mut self, cards: Vec<LostCard>) {
        for card in cards.iter().filter(|card| !self.unlisted.contains(card)) {
            warn!(
                index = card.index,
                cause = card.cause,
                "a GPU is lost, and will be served once it is back; see the kernel's log"
            );
        }
        self.unlisted = cards;
    }

    pub fn read_within(&mut self, group: usize, delay: Duration, turn: &Turn) {
        let accounts = self.accounts.values_mut().filter(|account| account.group == group);
        accounts.for_each(|account| account.read_by(turn.now + delay));
    }

    pub fn read_all_soon(&mut self, turn: &Turn) {
        self.accounts.values_mut().for_each(|account| account.read_by(turn.now));
    }

    /// Makes an evacuated card be read again, since something may have started on it after the last
    /// read.
    pub fn recheck_vacancy(&mut self, group: usize) {
        let accounts = self.accounts.values_mut().filter(|account| account.group == group);
        accounts.for_each(|account| account.vacant_since = None);
    }

    /// `vacated` has the groups under evacuation that have nothing of ours left on them.
    pub fn settle(&mut self, vacated: &BTreeSet<usize>, turn: &mut Turn) {
        for (gpu, account) in &mut self.accounts {
            let is_vacated = vacated.contains(&account.group);
            if is_vacated && account.vacant_since.is_none() {
                account.read_by(turn.now);
            }
            account.vacant_since = is_vacated.then(|| account.vacant_since.unwrap_or(turn.now));
            match (account.reader, account.is_found_empty()) {
                (Reader::Idle, true) => {
                    account.reader = Reader::Closing;
                    turn.act(Action::CloseCard(gpu.clone()));
                }
                (Reader::Idle, false) if turn.now < account.next_read => {
                    turn.wake_at(account.next_read)
                }
                (Reader::Idle | Reader::Closed, false) => {
                    let interval = if is_vacated { INTERVAL_WHILE_EVACUATING } else { INTERVAL };
                    account.reader = Reader::Reading { since: turn.now };
                    account.next_read = turn.now + interval;
                    turn.act(Action::ReadCard(gpu.clone()));
                }
                (Reader::Reading { .. } | Reader::Closing, _) | (Reader::Closed, true) => {}
            }
        }
    }

    pub fn note_slot_limit(&mut self, server: ServerId, contexts: usize) {
        self.slot_limits.insert(server, contexts);
    }

    /// Forgets a learned slot limit once the server has exceeded it, or has lost all the clients
    /// whose settings may have caused it.
    pub fn review_slot_limits(&mut self, slots_in_use: impl Fn(ServerId) -> usize) {
        self.slot_limits.retain(|&server, limit| (1..=*limit).contains(&slots_in_use(server)));
    }

    /// How many contexts the server is sure to take on any one of its GPUs.
    pub fn slots(&self, server: ServerId, group: &Group) -> usize {
        let slots = group.cards[0].client_slots();
        self.slot_limits.get(&server).map_or(slots, |&found| found.min(slots))
    }

    /// How many more contexts are sure to find memory, beside those of these attached clients.
    pub fn contexts_that_fit(&self, group: usize, clients: &[i32], rules: &Rules) -> usize {
        let is_limit_low = rules.limits.memory_limit.is_some_and(|size| size << 20 < CONTEXT_BYTES);
        if is_limit_low || self.blindness(group).is_some() {
            return 0;
        }
        let users = || self.of_group(group).filter_map(Account::usage).flat_map(|it| &it.users);
        let not_shown_yet = clients.iter().filter(|&&pid| !users().any(|user| user.pid == pid));
        let fit = self.least_free(group).map_or(usize::MAX, |free| (free / CONTEXT_BYTES) as usize);
        fit.saturating_sub(not_shown_yet.count())
    }

    pub fn why_no_second_server(&self, group: usize) -> Option<String> {
        if self.of_group(group).filter_map(Account::usage).any(|usage| usage.is_exclusive) {
            let remedy = "`nvidia-smi --compute-mode=DEFAULT` allows more";
            return Some(format!(
                "the GPU's exclusive compute mode allows only one server ({remedy})"
            ));
        }
        let free = self.least_free(group).filter(|&free| free < SERVER_BYTES)?;
        Some(format!("the GPU has only {} MiB of memory free", free >> 20))
    }

    fn least_free(&self, group: usize) -> Option<u64> {
        self.of_group(group).filter_map(|account| account.usage()?.free_bytes()).min()
    }

    /// Whether a process that is neither a server nor among `known` may be using the group.
    pub fn may_have_outsiders(&self, group: usize, known: &BTreeSet<i32>) -> bool {
        self.of_group(group).any(|account| {
            let usage = account.usage().filter(|usage| usage.total_bytes.is_some());
            usage.is_none_or(|it| {
                it.users.iter().any(|it| !it.is_server && !known.contains(&it.pid))
            })
        })
    }

    pub fn breakdown(&self, group: usize) -> Option<Breakdown> {
        self.of_group(group).find_map(|account| account.breakdown.clone())
    }

    pub fn blindness(&self, group: usize) -> Option<Blindness> {
        let detail = self.of_group(group).find_map(Account::blindness)?;
        Some(Blindness { to: BlindTo::Card, detail })
    }

    /// Whether nothing is known to be on the group's cards, and we have closed them.
    pub fn is_evacuated(&self, group: usize) -> bool {
        self.of_group(group).all(|it| it.reader == Reader::Closed && it.is_found_empty())
    }

    /// Why the daemon cannot confirm that an evacuated group is empty.
    pub fn why_evacuation_is_unconfirmed(&self, group: usize) -> Option<String> {
        let cause = self.of_group(group).find_map(|account| match &account.reading {
            Some((Err(ReadError::Lost(cause) | ReadError::Unreadable(cause)), _)) => {
                Some(cause.as_str())
            }
            Some((Ok(Usage { total_bytes: None, recovery_action: Some(_), .. }), _)) => {
                Some("it gives no figures until it has been reset")
            }
            _ => None,
        })?;
        Some(format!(
            "the card cannot be read ({cause}), so only the daemon's own servers are known to have \
             gone; evacuate again once it can"
        ))
    }

    pub fn usage(&self, gpu: &Gpu) -> Option<&Usage> {
        self.accounts.get(gpu)?.usage()
    }

    pub fn read_at(&self, gpu: &Gpu) -> Option<Time> {
        self.accounts.get(gpu)?.reading.as_ref().map(|&(_, time)| time)
    }

    /// Cards that are closed, or known not to answer, are not waited for.
    pub fn has_figures_since(&self, time: Time) -> bool {
        self.accounts.values().all(|account| {
            let is_recent = account.reading.as_ref().is_some_and(|&(_, read)| read >= time);
            is_recent || account.reader == Reader::Closed || account.blindness().is_some()
        })
    }

    /// Cards that were lost before our start, of which only the index is known.
    pub fn unlisted(&self) -> &[LostCard] {
        &self.unlisted
    }
}

impl Account {
    fn usage(&self) -> Option<&Usage> {
        self.reading.as_ref()?.0.as_ref().ok()
    }

    fn read_by(&mut self, time: Time) {
        let earliest = self.reading.as_ref().map_or(Time::ZERO, |it| it.1 + SHORTEST_INTERVAL);
        self.next_read = self.next_read.min(time.max(earliest));
    }

    /// Whether a read since we vacated the card has found no process on it, not even a server.
    fn is_found_empty(&self) -> bool {
        let (Some((usage, read)), Some(vacated)) = (&self.reading, self.vacant_since) else {
            return false;
        };
        *read >= vacated && usage.iter().all(|usage| usage.users.is_empty())
    }

    fn trouble(&self) -> Option<String> {
        self.breakdown.clone().map(|breakdown| breakdown.reason).or_else(|| self.blindness())
    }

    fn breakdown_after(&self, reading: &Result<Usage, ReadError>) -> Option<Breakdown> {
        let alias = &self.alias;
        let (state, reason) = match reading {
            Err(ReadError::Unreadable(_)) => return self.breakdown.clone(),
            Err(ReadError::Lost(cause)) => {
                (State::Lost, format!("GPU {alias} is lost ({cause}); see the kernel's log"))
            }
            Ok(usage) => {
                let action = usage.recovery_action.as_ref()?;
                let reason = format!(
                    "GPU {alias} needs the recovery action {action:?}; run `mps-shim gpu evacuate \
                     {alias}`, carry that out, and uncordon it"
                );
                (State::NeedsReset, reason)
            }
        };
        Some(Breakdown { state, reason })
    }

    fn blindness(&self) -> Option<String> {
        let Some((Err(ReadError::Unreadable(cause)), _)) = &self.reading else { return None };
        Some(format!(
            "GPU {} cannot be read ({cause}), so its memory and health are unknown, and each \
             newcomer tests it with a context",
            self.alias
        ))
    }
}
