//! Decides which GiB of each GPU Nomad may use.
//!
//! Nomad subtracts its own allocations from the devices that are healthy. So the devices that its
//! tasks have stay healthy, and beside them only as many as the daemon has GiB free. A task names its
//! devices to the daemon as it starts. Until then they are among the free ones, and the same devices
//! are healthy before and after. So no allocation is counted twice.
//!
//! The daemon does not know of a task whose image is being pulled, or that is between two restarts.
//! Its devices must be among the healthy ones, or Nomad would not subtract them. So the free devices
//! are those that tasks have had most recently.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use mps_shim_protocol::status::daemon::State;
use mps_shim_protocol::status::host::{Card, Listing, Tenant};

pub const GIB: u64 = 1 << 30;

/// One GPU, or a group of GPUs that share their servers. A budget holds on each of those.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    /// The first GPU's UUID, which also names the pipe directory.
    pub name: String,
    /// The first GPU's index, as in `ps`.
    pub alias: String,
    pub uuids: Vec<String>,
    pub model: String,
    pub driver: String,
    pub state: String,
    pub total_bytes: u64,
    pub used_bytes: Option<u64>,
    pub closure: Option<Closure>,
    /// One for each GiB. There is at least one, so that Nomad has somewhere to show a closure.
    pub slots: Vec<Slot>,
    /// The numbers of the slots that tasks have had, the latest first.
    pub recently_used: Vec<usize>,
}

/// Why a GPU takes no new allocation.
#[derive(Clone, Debug)]
pub struct Closure {
    pub reason: String,
    /// It won't pass without an operator.
    pub is_lasting: bool,
}

#[derive(Clone, Debug)]
pub enum Slot {
    Free,
    /// A task that this plugin placed has it.
    Taken(Box<Tenant>),
    /// Tenants outside Nomad have it or wait for it, or it is held, or the driver needs it.
    Withheld,
}

impl Offer {
    /// A reservation names only its devices, so each id tells its GPU.
    pub fn device_id(&self, slot: usize) -> String {
        format!("gpu{}-{slot:03}", self.alias)
    }

    /// A running task's devices outlast a passing closure. Otherwise Nomad would replace the task at
    /// any update of its job.
    pub fn why_unhealthy(&self, slot: &Slot) -> Option<&str> {
        match (&self.closure, slot) {
            (Some(Closure { is_lasting: false, .. }), Slot::Taken(_)) => None,
            (Some(closure), _) => Some(&closure.reason),
            (None, Slot::Withheld) => Some("taken outside Nomad, or kept by the driver"),
            (None, _) => None,
        }
    }

    pub fn note_use(&mut self, slots: &BTreeSet<usize>) {
        self.recently_used.retain(|slot| !slots.contains(slot));
        self.recently_used.splice(..0, slots.iter().copied());
    }

    fn divide(&mut self, card: &Card, available_bytes: u64) {
        let mut taken = BTreeSet::new();
        for tenant in &card.tenants {
            for number in tenant.nomad_devices.iter().map(|&number| usize::from(number)) {
                let Some(slot) = self.slots.get_mut(number) else { continue };
                *slot = Slot::Taken(Box::new(tenant.clone()));
                taken.insert(number);
            }
        }
        self.note_use(&taken);
        // A newcomer would have to wait behind these.
        let queued =
            card.waiting.iter().filter_map(|it| it.budget_bytes).fold(0, u64::saturating_add);
        let mut free = available_bytes.saturating_sub(queued) / GIB;
        for number in self.recently_used.iter().copied().chain(0..self.slots.len()) {
            if let Some(slot @ Slot::Withheld) = self.slots.get_mut(number).filter(|_| free > 0) {
                (*slot, free) = (Slot::Free, free - 1);
            }
        }
    }
}

/// A card that tells no size, such as an evacuated one, keeps the size that it had in `earlier`.
pub fn from_listing(listing: &Listing, earlier: &[Offer]) -> Vec<Offer> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for card in &listing.gpus {
        let names = [card.group.clone(), card.uuid.clone(), format!("gpu{}", card.alias())];
        let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or_default();
        groups.entry(name).or_default().push(card);
    }
    let offer = |(name, cards): (String, Vec<&Card>)| {
        let first = cards[0];
        let earlier = earlier.iter().find(|it| it.name == name);
        let size = cards.iter().filter_map(|card| card.memory_total_bytes).min();
        let total_bytes = size.or(earlier.map(|it| it.total_bytes)).unwrap_or(0);
        let available = cards.iter().map(|card| card.memory_available_bytes).min().flatten();
        let mut offer = Offer {
            name,
            alias: first.alias(),
            uuids: cards.iter().map(|card| card.uuid.clone()).collect(),
            model: first.model.clone(),
            driver: first.driver.clone(),
            state: first.state.clone(),
            total_bytes,
            used_bytes: cards.iter().filter_map(|card| card.memory_used_bytes).max(),
            closure: closure(first, available.is_some()),
            slots: vec![Slot::Withheld; (total_bytes / GIB).max(1) as usize],
            recently_used: earlier.map(|it| it.recently_used.clone()).unwrap_or_default(),
        };
        offer.divide(first, available.unwrap_or(0));
        offer
    };
    groups.into_iter().map(offer).collect()
}

fn closure(card: &Card, has_figures: bool) -> Option<Closure> {
    let (gpu, state) = (card.alias(), &card.state);
    if card.is_in(State::Ready) || card.is_in(State::Busy) {
        let reason = format!("the daemon cannot tell how much memory GPU {gpu} has free");
        return (!has_figures).then_some(Closure { reason, is_lasting: false });
    }
    let detail = card.explanation().map(|detail| format!(": {detail}")).unwrap_or_default();
    Some(Closure {
        reason: format!("GPU {gpu} is {state}{detail}"),
        is_lasting: card.cordon.is_some() || card.is_broken(),
    })
}

/// The devices stay, since running tasks have some of them.
pub fn without_daemon(directory: &Path, is_lasting: bool, earlier: &[Offer]) -> Vec<Offer> {
    let reason = format!("no `mps-shim daemon` answers in {}", directory.display());
    let unknown =
        [Offer { name: "unknown".into(), slots: vec![Slot::Withheld], ..Offer::default() }];
    let close = |offer: &Offer| Offer {
        state: "no daemon".into(),
        used_bytes: None,
        closure: Some(Closure { reason: reason.clone(), is_lasting }),
        ..offer.clone()
    };
    (if earlier.is_empty() { &unknown } else { earlier }).iter().map(close).collect()
}

#[cfg(test)]
pub mod tests {
    use mps_shim_protocol::status::host::{Cordon, Waiting};
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    pub fn card(index: u32, available_gib: u64) -> Card {
        let uuid = format!("GPU-{index}");
        Card {
            index,
            group: uuid.clone(),
            uuid,
            state: "ready".into(),
            memory_total_bytes: Some(80 * GIB),
            memory_available_bytes: Some(available_gib * GIB + GIB / 4),
            ..Card::default()
        }
    }

    pub fn offers(gpus: impl IntoIterator<Item = Card>) -> Vec<Offer> {
        from_listing(&Listing { gpus: gpus.into_iter().collect(), ..Listing::default() }, &[])
    }

    fn healthy(offer: &Offer) -> BTreeSet<u16> {
        let slots = offer.slots.iter().zip(0..);
        slots.filter(|(slot, _)| offer.why_unhealthy(slot).is_none()).map(|it| it.1).collect()
    }

    #[test]
    fn a_waiting_tenant_s_budget_is_not_offered() {
        let waiting = vec![Waiting { budget_bytes: Some(25 * GIB), ..Waiting::default() }];
        assert_eq!(
            healthy(&offers([Card { waiting: waiting.clone(), ..card(0, 30) }])[0]).len(),
            5
        );
        assert_eq!(healthy(&offers([Card { waiting, ..card(0, 20) }])[0]).len(), 0);
    }

    #[test]
    fn a_group_is_offered_once_with_what_its_fullest_gpu_has_free() {
        let offers = offers([card(0, 30), Card { group: "GPU-0".into(), ..card(1, 12) }]);
        assert_eq!((offers.len(), healthy(&offers[0]).len()), (1, 12));
        assert_eq!(offers[0].uuids, ["GPU-0", "GPU-1"]);
    }

    #[test]
    fn a_closed_gpu_keeps_its_devices_and_offers_none() {
        let earlier = offers([card(0, 79)]);
        let evacuated = Card {
            state: "evacuated".into(),
            cordon: Some(Cordon::Evacuated),
            memory_total_bytes: None,
            ..card(0, 79)
        };
        let listing = Listing { gpus: vec![evacuated], ..Listing::default() };
        for later in
            [from_listing(&listing, &earlier), without_daemon(Path::new("/d"), true, &earlier)]
        {
            assert_eq!((later[0].slots.len(), healthy(&later[0]).len()), (80, 0));
        }
    }

    #[test]
    fn a_gpu_that_nothing_is_known_of_still_has_a_device_to_give_the_reason() {
        let lost = Card { index: 3, state: "lost".into(), ..Card::default() };
        let unread = Card { memory_total_bytes: None, memory_available_bytes: None, ..card(0, 0) };
        for (offers, reason) in [
            (offers([lost]), "GPU 3 is lost"),
            (offers([unread]), "cannot tell how much memory"),
            (without_daemon(Path::new("/d"), true, &[]), "answers in /d"),
        ] {
            assert!(offers[0].why_unhealthy(&offers[0].slots[0]).unwrap().contains(reason));
        }
    }

    #[test]
    fn a_running_task_s_devices_stay_healthy_while_the_daemon_restarts() {
        let tenants = vec![Tenant { nomad_devices: vec![4, 9], ..Tenant::default() }];
        let earlier = offers([Card { tenants, ..card(0, 77) }]);
        assert_eq!(healthy(&without_daemon(Path::new("/d"), false, &earlier)[0]), [4, 9].into());
    }

    #[derive(Clone, Debug)]
    enum Step {
        /// With the size, and which of the free devices Nomad takes.
        Place(usize, Index),
        /// A placed task's shim registers, or exits until its restart.
        StartOrExit(Index),
        Outsider(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            (1..30usize, any::<Index>()).prop_map(|(size, choice)| Step::Place(size, choice)),
            any::<Index>().prop_map(Step::StartOrExit),
            (1..30usize).prop_map(Step::Outsider),
        ]
    }

    proptest! {
        #[test]
        fn nomad_sees_what_neither_its_allocations_nor_others_have(
            steps in prop::collection::vec(step(), 1..24)
        ) {
            let (mut outside, mut offers) = (0, Vec::new());
            let mut tasks: Vec<(Vec<u16>, bool)> = Vec::new();
            for step in steps {
                let running = tasks.iter().filter(|task| task.1).map(|task| task.0.clone());
                let tenants: Vec<_> =
                    running.map(|nomad_devices| Tenant { nomad_devices, ..Tenant::default() }).collect();
                let reserved = outside + tenants.iter().map(|it| it.nomad_devices.len()).sum::<usize>();
                let gpus = vec![Card { tenants, ..card(0, 79 - reserved as u64) }];
                offers = from_listing(&Listing { gpus, ..Listing::default() }, &offers);

                let allocated = BTreeSet::from_iter(tasks.iter().flat_map(|task| task.0.clone()));
                let mut free = Vec::from_iter(&healthy(&offers[0]) - &allocated);
                prop_assert_eq!(free.len(), 79 - outside - allocated.len());
                match step {
                    Step::Place(size, choice) if size <= free.len() => {
                        let first = choice.index(free.len());
                        free.rotate_left(first);
                        offers[0].note_use(&free[..size].iter().map(|&it| it.into()).collect());
                        tasks.push((free[..size].to_vec(), false));
                    }
                    Step::StartOrExit(which) if !tasks.is_empty() => {
                        which.get_mut(&mut tasks).1 ^= true;
                    }
                    Step::Outsider(size) if size <= free.len() => outside += size,
                    _ => {}
                }
            }
        }
    }
}
