use super::*;

const SLOTS: usize = 4;
const RULES: Rules = Rules {
    on_wedge: OnWedge::Replace,
    misses: 3,
    attach_interval: Duration::from_secs(30),
    evict_faulted_after: None,
};

/// A watchdog that is given one check a second.
struct Bench(Watchdog, Instant);

impl Bench {
    fn new(rules: Rules) -> Self {
        Self(Watchdog::new(rules, SLOTS), Instant::now())
    }

    fn judge(&mut self, check: Check) -> Finding {
        self.1 += Duration::from_secs(1);
        self.0.judge(check, self.1)
    }

    fn see(&mut self, check: Check) -> (State, Option<Action>) {
        let Finding { state, action, .. } = self.judge(check);
        (state, action)
    }
}

fn silent() -> Check {
    Check { answer: Err("no answer".into()), attach: None, news: News::default(), occupied: true }
}

fn server(state: &str, clients: &[i32]) -> Check {
    Check {
        answer: Ok(vec![Server { pid: 9, state: state.into(), clients: clients.into() }]),
        ..silent()
    }
}

fn tried(attach: Attach) -> Check {
    Check { attach: Some(attach), ..server("ACTIVE", &[20]) }
}

fn hung() -> Check {
    tried(Attach::Failed("hung".into()))
}

fn logging_a_fault(check: Check) -> Check {
    Check { news: News { faults: 1, ..News::default() }, ..check }
}

#[test]
fn only_misses_in_a_row_make_a_wedge() {
    let mut bench = Bench::new(RULES);
    for _ in 0..3 {
        assert_eq!(bench.see(server("ACTIVE", &[])).0, State::Ready);
        assert_eq!(bench.see(silent()), (State::Busy, None));
        assert_eq!(bench.see(silent()), (State::Busy, None));
    }
    assert_eq!(bench.see(silent()), (State::Wedged, Some(Action::Replace)));
}

#[test]
fn a_daemon_that_serves_clients_is_never_wedged() {
    let mut bench = Bench::new(RULES);
    let news = News { served_a_client: true, ..News::default() };
    for _ in 0..10 {
        assert_eq!(bench.see(Check { news, ..silent() }), (State::Busy, None));
    }
}

#[test]
fn a_wedge_ends_running_clients_only_by_choice() {
    for (on_wedge, occupied, replaced) in [
        (OnWedge::WhenIdle, true, false),
        (OnWedge::WhenIdle, false, true),
        (OnWedge::Replace, true, true),
        (OnWedge::Report, false, false),
    ] {
        for (check, state) in [(silent(), State::Wedged), (hung(), State::Unattachable)] {
            let found =
                Bench::new(Rules { on_wedge, misses: 1, ..RULES }).see(Check { occupied, ..check });
            assert_eq!(
                (found.0, found.1 == Some(Action::Replace)),
                (state, replaced),
                "{on_wedge:?}"
            );
        }
    }
}

#[test]
fn failed_trials_are_repeated_until_one_attaches() {
    let mut bench = Bench::new(Rules { on_wedge: OnWedge::Report, ..RULES });
    for state in [State::Ready, State::Ready, State::Unattachable] {
        assert_eq!(bench.see(hung()), (state, Some(Action::TryAttach)));
    }
    assert_eq!(bench.see(server("ACTIVE", &[20])).0, State::Unattachable);
    assert_eq!(bench.see(tried(Attach::Attached)), (State::Ready, None));
    let wait = (1..100).find(|_| bench.see(server("ACTIVE", &[20])).1.is_some());
    assert_eq!(wait, Some(30));
}

#[test]
fn a_full_server_is_left_alone_and_so_is_its_last_slot() {
    let mut bench = Bench::new(Rules { misses: 1, ..RULES });
    assert_eq!(bench.see(server("ACTIVE", &[1, 2, 3, 4])), (State::Full, None));
    assert_eq!(bench.see(server("ACTIVE", &[1, 2, 3])), (State::Ready, None));
    assert_eq!(bench.see(tried(Attach::Full)), (State::Full, Some(Action::TryAttach)));
    assert_eq!(bench.see(tried(Attach::Attached)), (State::Ready, None));
    let news = News { turned_away_as_full: true, ..News::default() };
    assert_eq!(bench.see(Check { news, ..hung() }), (State::Full, None));
}

#[test]
fn a_fault_is_no_reason_to_replace_or_by_default_to_evict() {
    let mut bench = Bench::new(Rules { misses: 1, ..RULES });
    for _ in 0..100 {
        let check = Check { attach: hung().attach, ..server("FAULT", &[20]) };
        assert_eq!(bench.see(check), (State::Faulted, None));
    }
    assert_eq!(bench.see(logging_a_fault(hung())).0, State::Ready);
}

#[test]
fn each_fault_has_its_own_time_before_eviction() {
    let mut bench =
        Bench::new(Rules { evict_faulted_after: Some(Duration::from_secs(2)), ..RULES });
    let faulted = || server("FAULT", &[20, 21]);
    for check in [faulted(), faulted(), logging_a_fault(faulted()), faulted()] {
        assert_eq!(bench.see(check), (State::Faulted, None));
    }
    assert_eq!(bench.see(faulted()), (State::Faulted, Some(Action::Evict(vec![20, 21]))));
}

#[test]
fn a_fault_counts_once_whether_the_log_or_an_answer_shows_it() {
    let (active, faulted) = (|| server("ACTIVE", &[]), || server("FAULT", &[20]));
    for checks in [
        vec![logging_a_fault(active()), active()],
        vec![logging_a_fault(faulted()), faulted(), active()],
        vec![logging_a_fault(active()), silent(), faulted()],
        vec![faulted(), silent(), faulted(), active()],
    ] {
        let mut bench = Bench::new(RULES);
        assert_eq!(checks.into_iter().map(|check| bench.judge(check).new_faults).sum::<u64>(), 1);
    }
}
