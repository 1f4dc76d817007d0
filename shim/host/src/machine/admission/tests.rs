use mps_shim_protocol::operator::Picked;
use mps_shim_protocol::share::Share;

use super::*;
use crate::machine::facts::CardMemory;
use crate::machine::tests::{Clock, gpu, groups};

/// Conditions that a test sets by hand.
struct Set {
    groups: Vec<Group>,
    restriction: Option<Restriction>,
    slots: usize,
    with_contexts: BTreeSet<ShimId>,
    free_gibibytes: [u64; 3],
}

impl Conditions for Set {
    fn groups(&self) -> &[Group] {
        &self.groups
    }

    fn restriction(&self, name: &TenantName) -> Option<Restricted> {
        let (cell, reason) = (isolation_cell(&name.name), "it is restricted".into());
        Some(Restricted { how: self.restriction?, cell, reason, remedy: String::new() })
    }

    fn why_closed(&self, _: usize) -> Option<String> {
        None
    }

    fn offer(&self, _: &Place) -> Offer {
        let free_slots = self.slots - self.with_contexts.len();
        Offer::Open(Room { free_slots, sure_slots: free_slots, sure_contexts: usize::MAX })
    }

    fn shims_with_clients(&self, _: usize) -> BTreeSet<ShimId> {
        self.with_contexts.clone()
    }

    fn shims_with_contexts(&self, _: usize) -> BTreeSet<ShimId> {
        self.with_contexts.clone()
    }

    fn state(&self, _: usize) -> String {
        "ready".into()
    }

    fn takes_picks(&self, _: usize) -> bool {
        true
    }

    fn figures(&self, of: &Gpu, now: Time) -> Figures {
        let free = (0..3)
            .find(|&index| gpu(index) == *of)
            .map_or(0, |it| self.free_gibibytes[it as usize] << 30);
        let (total_bytes, usable_bytes, uses) = (80 << 30, 80 << 30, BTreeMap::new());
        let used_bytes = total_bytes - free;
        Figures::Known(CardMemory {
            total_bytes,
            usable_bytes,
            used_bytes,
            uses,
            unlisted_bytes: 0,
            read_at: Some(now),
            is_fresh: true,
        })
    }

    fn has_memory(&self, _: ShimId) -> bool {
        false
    }

    fn holds_of(&self, _: ShimId) -> Holds {
        Holds::None
    }

    fn shims_not_bounded_by_a_cap(&self) -> BTreeSet<ShimId> {
        BTreeSet::new()
    }

    fn tenant_count(&self, _: usize) -> usize {
        0
    }
}

struct Bench {
    admission: Admissions,
    set: Set,
    clock: Clock,
}

impl Bench {
    fn new() -> Self {
        let (groups, with_contexts) = (groups(), BTreeSet::new());
        let set =
            Set { groups, restriction: None, slots: 48, with_contexts, free_gibibytes: [80; 3] };
        Self { admission: Admissions::default(), set, clock: Clock::new("") }
    }

    fn ask(&mut self, shim: u64) -> Vec<Action> {
        let name = TenantName { name: "web".into(), project: None };
        let tenant = Applicant { name, ..Applicant::default() };
        self.clock.turn(|turn| self.admission.register(ShimId(shim), 0, tenant, turn));
        self.clock.turn(|turn| self.admission.ask(ShimId(shim), turn));
        self.settle()
    }

    fn settle(&mut self) -> Vec<Action> {
        self.clock.turn(|turn| self.admission.settle(&self.set, turn))
    }

    /// These shims have waited at a cordon, which has just been lifted.
    fn with_queue(shims: impl Iterator<Item = u64>) -> Self {
        let mut bench = Self::new();
        bench.admission.close(&bench.set.groups[0], Maintenance::Cordon, None, Time::ZERO);
        shims.for_each(|shim| assert_eq!(granted(bench.ask(shim)), [0; 0]));
        bench.admission.open(&bench.set.groups[0]);
        bench
    }

    fn pick(&mut self) -> Picked {
        self.pick_for(Share::default())
    }

    fn pick_for(&mut self, share: Share) -> Picked {
        self.admission.pick(
            &[0, 1, 2].map(|index| vec![gpu(index)]),
            share,
            None,
            &self.set,
            self.clock.now,
        )
    }
}

fn granted(actions: Vec<Action>) -> Vec<u64> {
    let shim = |action| match action {
        Action::Tell(shim, Directive::Admission(Admission::Granted { .. })) => Some(shim.0),
        _ => None,
    };
    actions.into_iter().filter_map(shim).collect()
}

#[test]
fn the_queue_starts_a_few_at_a_time_in_order_of_arrival() {
    let mut bench = Bench::with_queue((1..=20).rev());
    assert_eq!(granted(bench.settle()), [20, 19, 18, 17, 16, 15, 14, 13]);
    bench.clock.turn(|turn| bench.admission.runs(ShimId(15), None, turn));
    assert_eq!(granted(bench.settle()), [12]);
}

#[test]
fn the_queue_waits_for_slots_with_no_deadline_and_no_newcomer_overtakes_it() {
    let mut bench = Bench::with_queue(1..=3);
    bench.set.slots = 2;
    assert_eq!(granted(bench.settle()), [1, 2]);
    bench.set.with_contexts.extend([ShimId(1), ShimId(2)]);
    bench.clock.advance(3_600_000);
    let told = bench.ask(4);
    assert!(matches!(
        told[..],
        [Action::Tell(_, Directive::Admission(Admission::Cordoned { .. }))]
    ));
    bench.set.with_contexts.pop_first();
    assert_eq!(granted(bench.settle()), [3]);
}

#[test]
fn one_that_makes_no_context_holds_up_the_queue_only_for_its_turn() {
    let mut bench = Bench::with_queue(1..=2);
    bench.set.slots = 1;
    assert_eq!(granted(bench.settle()), [1]);
    bench.clock.now = bench.clock.wake_at.unwrap();
    assert_eq!(granted(bench.settle()), [2]);
}

#[test]
fn with_no_queue_a_newcomer_finds_out_for_itself_that_a_server_is_full() {
    let mut bench = Bench::new();
    bench.set.slots = 0;
    let told = bench.ask(1);
    assert!(matches!(
        told[..],
        [Action::Tell(_, Directive::Admission(Admission::Granted { has_room: false, .. }))]
    ));
}

#[test]
fn an_evacuation_stops_each_lease_once_and_a_cordon_does_not_call_it_off() {
    let mut bench = Bench::new();
    bench.ask(1);
    bench.admission.close(&bench.set.groups[0], Maintenance::Evacuation, None, Time::ZERO);
    bench.admission.close(&bench.set.groups[0], Maintenance::Cordon, None, Time::ZERO);
    assert!(matches!(bench.settle()[..], [Action::Tell(ShimId(1), Directive::Stop { .. })]));
    assert_eq!(bench.settle(), []);
}

#[test]
fn a_tenant_is_stopped_if_its_client_gets_past_an_order() {
    let isolated = Some(Restriction::Isolated);
    let own_cell = Place { group: 0, cell: Some(isolation_cell("web")) };
    for (at_its_start, afterwards, is_other_cordoned, place, is_stopped) in [
        (isolated, isolated, false, Place::common(0), true),
        (isolated, isolated, false, own_cell, false),
        (None, isolated, false, Place::common(0), false),
        (None, Some(Restriction::Refused), false, Place::common(1), true),
        (None, None, true, Place::common(1), true),
        (None, None, false, Place::common(1), false),
    ] {
        let mut bench = Bench::new();
        bench.set.restriction = at_its_start;
        bench.ask(1);
        bench.set.restriction = afterwards;
        if is_other_cordoned {
            bench.admission.close(&bench.set.groups[1], Maintenance::Cordon, None, Time::ZERO);
        }
        let Bench { admission, set, clock } = &mut bench;
        let actions = clock.turn(|turn| admission.check_arrival(ShimId(1), &place, set, turn));
        assert_eq!(actions.len(), usize::from(is_stopped), "{afterwards:?} {place:?}");
    }
}

#[test]
fn picks_are_spread_by_free_memory_and_count_once_when_their_shims_come() {
    let mut bench = Bench::new();
    bench.set.free_gibibytes = [80, 30, 10];
    assert_eq!([(); 3].map(|()| bench.pick()), [0, 0, 1].map(Picked::Leased));
    (1..=2).for_each(|shim| _ = bench.ask(shim));
    bench.clock.advance(30_000);
    // GPU 0 has two tenants that are loading, and the pick of GPU 1 has expired unclaimed.
    assert_eq!([(); 2].map(|()| bench.pick()), [1, 0].map(Picked::Leased));
}

#[test]
fn a_cordoned_gpu_is_not_picked() {
    let mut bench = Bench::new();
    bench.admission.close(&bench.set.groups[0], Maintenance::Cordon, None, Time::ZERO);
    assert_eq!(bench.pick(), Picked::Leased(1));
    bench.admission.close(&bench.set.groups[1], Maintenance::Evacuation, None, Time::ZERO);
    let states = "GPU-a0 is cordoned, GPU-a1 is evacuating, GPU-a2 is evacuating";
    assert_eq!(bench.pick(), Picked::NoneOpen(states.into()));
}

#[test]
fn a_pick_goes_where_its_budget_fits_and_then_where_shares_are_fewest() {
    let mut bench = Bench::new();
    bench.set.free_gibibytes = [80, 45, 10];
    let budget = Share { budget_bytes: Some(40 << 30), ..Share::default() };
    assert_eq!([(); 3].map(|()| bench.pick_for(budget)), [0, 1, 0].map(Picked::Leased));

    let mut bench = Bench::new();
    bench.set.free_gibibytes = [80, 30, 10];
    let half =
        Share { budget_bytes: Some(12 << 30), share_percent: Some(50.0), ..Share::default() };
    assert_eq!([(); 3].map(|()| bench.pick_for(half)), [0, 1, 0].map(Picked::Leased));
}
