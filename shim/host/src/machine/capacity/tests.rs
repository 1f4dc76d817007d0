use mps_shim_mps::usage::User;

use super::*;
use crate::machine::tests::{Clock, empty_card, gpu, groups, rules};

struct Bench {
    capacity: Capacity,
    vacated: BTreeSet<usize>,
    clock: Clock,
}

impl Bench {
    /// The first read of each card is under way.
    fn new() -> Self {
        let mut capacity = Capacity::default();
        groups().iter().enumerate().for_each(|(index, it)| capacity.open_accounts(index, it));
        let mut bench = Self { capacity, vacated: BTreeSet::new(), clock: Clock::new("") };
        assert_eq!(bench.after(0), [0, 1, 2].map(gpu).map(Action::ReadCard));
        bench
    }

    fn after(&mut self, millis: u64) -> Vec<Action> {
        self.clock.advance(millis).turn(|turn| self.capacity.settle(&self.vacated, turn))
    }

    fn read(&mut self, index: u32, usage: Result<Usage, ReadError>) {
        self.clock.turn(|turn| self.capacity.card_read(&gpu(index), usage, turn));
    }

    fn state(&self, group: usize) -> Option<State> {
        self.capacity.breakdown(group).map(|breakdown| breakdown.state)
    }
}

fn empty() -> Usage {
    empty_card(&gpu(0))
}

#[test]
fn a_card_that_hangs_holds_up_no_other() {
    let mut bench = Bench::new();
    bench.read(0, Ok(empty()));
    assert_eq!(bench.after(5000), [Action::ReadCard(gpu(0))]);
}

#[test]
fn a_lost_card_or_one_that_needs_a_reset_breaks_its_own_group_until_it_is_back() {
    let needs_reset = Usage { recovery_action: Some("Reset".into()), ..empty() };
    for (reading, state) in
        [(Err(ReadError::Lost("gone".into())), State::Lost), (Ok(needs_reset), State::NeedsReset)]
    {
        let mut bench = Bench::new();
        bench.read(2, reading);
        assert_eq!([bench.state(0), bench.state(1)], [None, Some(state)]);
        bench.after(5000);
        bench.read(2, Err(ReadError::Unreadable("no answer".into())));
        assert_eq!(bench.state(1), Some(state));
        bench.after(5000);
        bench.read(2, Ok(empty()));
        assert_eq!(bench.state(1), None);
    }
}

#[test]
fn a_card_that_cannot_be_read_promises_no_memory_and_is_not_broken() {
    let mut bench = Bench::new();
    bench.read(0, Err(ReadError::Unreadable("no answer".into())));
    assert!(bench.state(0).is_none() && bench.capacity.blindness(0).is_some());
    assert_eq!(bench.capacity.contexts_that_fit(0, &[], &rules("")), 0);
}

#[test]
fn clients_that_the_figures_do_not_show_yet_count_against_the_memory() {
    let mut bench = Bench::new();
    let users = vec![User { pid: 7, program: String::new(), bytes: None, is_server: false }];
    bench.read(0, Ok(Usage { used_bytes: Some(78 << 30), users, ..empty() }));
    let fit = |clients: &[i32]| bench.capacity.contexts_that_fit(0, clients, &rules(""));
    assert_eq!([fit(&[7]), fit(&[7, 8])], [3, 2]);
}

#[test]
fn a_card_is_evacuated_once_a_fresh_read_finds_not_even_a_server_and_it_is_closed() {
    let mut bench = Bench::new();
    bench.vacated.insert(0);
    bench.after(10);
    // This read began before the card was vacated.
    bench.read(0, Ok(empty()));
    assert_eq!(bench.after(50), [Action::ReadCard(gpu(0))]);
    let users = vec![User { pid: 7, program: String::new(), bytes: None, is_server: true }];
    bench.read(0, Ok(Usage { users, ..empty() }));
    assert_eq!(bench.after(500), [Action::ReadCard(gpu(0))]);
    bench.read(0, Ok(empty()));
    assert_eq!(bench.after(0), [Action::CloseCard(gpu(0))]);
    assert!(!bench.capacity.is_evacuated(0));
    bench.capacity.card_closed(&gpu(0), true);
    assert!(
        bench.capacity.is_evacuated(0) && bench.capacity.why_evacuation_is_unconfirmed(0).is_none()
    );

    bench.clock.turn(|turn| bench.capacity.read_all_soon(turn));
    assert_eq!(bench.after(60_000), []);
    bench.vacated.clear();
    assert_eq!(bench.after(0), [Action::ReadCard(gpu(0))]);
}

#[test]
fn a_learned_slot_limit_lasts_until_the_server_exceeds_it_or_is_empty() {
    for (in_use, slots) in [(3, 3), (1, 3), (4, 48), (0, 48)] {
        let mut capacity = Bench::new().capacity;
        capacity.note_slot_limit(1, 3);
        capacity.review_slot_limits(|_| in_use);
        assert_eq!(capacity.slots(1, &groups()[0]), slots, "{in_use}");
    }
}
