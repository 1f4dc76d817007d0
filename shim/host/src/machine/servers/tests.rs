use mps_shim_mps::control::Answer;
use mps_shim_mps::log::{Entry, LogTrouble};
use mps_shim_protocol::status::host::BlindTo;

use super::*;
use crate::machine::tests::{Clock, gpu};
use crate::machine::{Action, Attach};

/// The first servers of GPU 0, and of the group of GPUs 1 and 2.
const ALONE: ServerId = 1;
const SHARED: ServerId = 2;

struct Bench {
    servers: Servers,
    demand: Demand,
    clock: Clock,
}

impl Bench {
    fn new(options: &str) -> Self {
        let demand = Demand { groups: vec![GroupDemand::default(); 2], ..Demand::default() };
        let mut bench = Self { servers: Servers::new(ALONE), demand, clock: Clock::new(options) };
        bench.settle();
        [ALONE, SHARED].into_iter().for_each(|id| bench.bring_up(id));
        bench.settle();
        bench
    }

    fn settle(&mut self) -> Vec<Action> {
        self.clock.turn(|turn| self.servers.settle(&self.demand, turn))
    }

    fn bring_up(&mut self, id: ServerId) {
        self.clock.turn(|turn| {
            self.servers.started(id, turn);
            self.servers.tried(id, Some(Attach::Attached), turn);
            self.servers.linked(id, turn);
        });
    }

    fn log(&mut self, id: ServerId, entries: &[Entry]) -> Vec<News> {
        self.clock.turn(|turn| entries.iter().for_each(|&it| self.servers.logged(id, it, turn)));
        self.servers.take_news()
    }

    fn answer(&mut self, id: ServerId, trouble: Option<LogTrouble>) {
        let answer = Answer::Servers(Vec::new());
        self.clock.turn(|turn| self.servers.checked(id, answer, trouble, &|_| None, turn));
    }

    fn blindness(&self, group: usize) -> Vec<BlindTo> {
        self.servers.blindness(group).iter().map(|it| it.to).collect()
    }
}

fn is_start(action: &Action) -> bool {
    matches!(action, Action::Start { .. })
}

#[test]
fn a_server_that_was_told_to_quit_gets_a_successor_and_keeps_its_clients() {
    for on_wedge in ["when-idle", "replace", "report"] {
        let mut bench = Bench::new(&format!("--on-wedge {on_wedge}"));
        bench.demand.occupancy.insert(ALONE, Occupancy { pids: vec![7], ..Occupancy::default() });
        bench.log(ALONE, &[Entry::Quitting]);
        assert_eq!(bench.settle(), [Action::Start { server: 3, place: Place::common(0) }]);
        assert_eq!(bench.servers.availability(&Place::common(0)), Availability::Starting);
        bench.bring_up(3);
        bench.answer(ALONE, None);
        bench.clock.advance(1000);
        assert!(!bench.settle().contains(&Action::End(ALONE)));
        bench.answer(ALONE, None);
        bench.demand.occupancy.clear();
        assert_eq!(bench.settle(), [Action::End(ALONE)]);
    }
}

#[test]
fn a_fault_cancels_work_only_on_the_gpus_that_the_log_lists() {
    let mut bench = Bench::new("");
    let mut cancelled = |id, entries: &[Entry]| {
        let gpus = |news| match news {
            News::WorkCancelled { gpus, .. } => Some(gpus),
            _ => None,
        };
        Vec::from_iter(bench.log(id, entries).into_iter().filter_map(gpus))
    };
    assert_eq!(cancelled(ALONE, &[Entry::Fault]), [None]);
    assert_eq!(cancelled(SHARED, &[Entry::Fault]), []);
    assert_eq!(cancelled(SHARED, &[Entry::DeviceReset(1)]), [Some([gpu(2)].into())]);
    assert_eq!(cancelled(SHARED, &[Entry::DeviceReset(0)]), [None]);
}

#[test]
fn a_silent_log_is_shown_for_its_gpu_alone_and_checks_come_sooner() {
    let mut bench = Bench::new("");
    bench.answer(ALONE, Some(LogTrouble::Silent));
    bench.answer(SHARED, None);
    assert_eq!((bench.blindness(0), bench.blindness(1)), (vec![BlindTo::Log], vec![]));
    bench.clock.advance(200);
    assert_eq!(bench.settle(), [Action::Check(ALONE)]);
    bench.answer(ALONE, None);
    assert_eq!(bench.blindness(0), []);
}

#[test]
fn a_fault_just_after_a_truncation_is_one_that_nobody_watched() {
    let mut bench = Bench::new("");
    bench.answer(ALONE, None);
    bench.clock.turn(|turn| bench.servers.log_truncated(ALONE, turn));
    for expected in [true, false] {
        let is_so = |news: &News| matches!(news, News::Faulted(it) if it.was_unwatched == expected);
        assert!(bench.log(ALONE, &[Entry::Fault]).iter().any(is_so));
        assert!(bench.settle().contains(&Action::Check(ALONE)));
        bench.answer(ALONE, None);
    }
}

#[test]
fn a_broken_card_gets_no_new_server_until_it_is_back() {
    let mut bench = Bench::new("");
    bench.demand.groups[0].is_broken = true;
    bench.clock.turn(|turn| bench.servers.failed(ALONE, "killed".into(), turn));
    bench.servers.gone(ALONE);
    assert!(!bench.settle().iter().any(is_start));
    bench.demand.groups[0].is_broken = false;
    assert!(bench.settle().iter().any(is_start));
}

#[test]
fn a_cell_starts_on_demand_and_is_unlinked_after_its_timeout() {
    let (mut bench, cell) = (Bench::new(""), Place { group: 1, cell: Some("lab".into()) });
    bench.demand.places.insert(cell.clone());
    assert_eq!(bench.settle(), [Action::Start { server: 3, place: cell.clone() }]);
    bench.bring_up(3);
    bench.demand.places.clear();
    for (millis, is_unlinked) in [(0, false), (29_999, false), (1, true)] {
        bench.clock.advance(millis);
        assert_eq!(bench.settle().contains(&Action::Unlink(cell.clone())), is_unlinked);
    }
}
