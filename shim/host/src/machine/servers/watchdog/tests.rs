use std::time::Duration;

use super::*;
use crate::machine::tests::rules;

const SLOTS: usize = 4;

/// A watchdog that is given one check a second.
struct Bench(Watchdog, Rules, Time);

impl Bench {
    fn new(options: &str) -> Self {
        Self(Watchdog::default(), rules(options), Time::ZERO)
    }

    fn judge(&mut self, answer: Answer) -> Option<Finding> {
        self.2 += Duration::from_secs(1);
        self.0.judge(&answer, &self.1, SLOTS, self.2)
    }

    /// The state, and whether a trial is wanted.
    fn see(&mut self, answer: Answer) -> (State, bool) {
        self.judge(answer).map(|finding| (finding.state, finding.wants_trial)).unwrap()
    }

    fn after(&mut self, attach: Attach) -> &mut Self {
        self.0.tried(attach, self.2);
        self
    }

    fn reading(&mut self, entry: Entry) -> &mut Self {
        self.0.read(entry);
        self
    }
}

fn silent() -> Answer {
    Answer::Missed("no answer".into())
}

fn server(state: &str, clients: &[i32]) -> Answer {
    Answer::Servers(vec![Server { pid: 9, state: state.into(), clients: clients.into() }])
}

fn active() -> Answer {
    server("ACTIVE", &[20])
}

fn hung() -> Attach {
    Attach::Failed("hung".into())
}

#[test]
fn only_misses_in_a_row_make_a_wedge() {
    let mut bench = Bench::new("");
    for _ in 0..3 {
        assert_eq!(bench.see(active()).0, State::Ready);
        assert_eq!([bench.see(silent()), bench.see(silent())], [(State::Busy, false); 2]);
    }
    assert_eq!(bench.see(silent()).0, State::Wedged);
}

#[test]
fn a_question_that_was_not_asked_is_no_miss() {
    let mut bench = Bench::new("--misses 2");
    (0..10).for_each(|_| assert_eq!(bench.judge(Answer::NotAsked("no tool".into())), None));
    assert_eq!(bench.see(silent()).0, State::Busy);
}

#[test]
fn a_daemon_that_serves_clients_is_never_wedged() {
    let mut bench = Bench::new("");
    (0..10).for_each(|_| assert_eq!(bench.reading(Entry::Served).see(silent()).0, State::Busy));
}

#[test]
fn failed_trials_are_repeated_until_one_attaches() {
    let mut bench = Bench::new("");
    for state in [State::Ready, State::Ready, State::Unattachable] {
        assert_eq!(bench.after(hung()).see(active()), (state, true));
    }
    assert_eq!(bench.see(active()).0, State::Unattachable);
    assert_eq!(bench.after(Attach::Attached).see(active()), (State::Ready, false));
    assert_eq!((2..100).find(|_| bench.see(active()).1), Some(30));
}

#[test]
fn a_full_server_is_left_alone_and_so_is_its_last_slot() {
    let mut bench = Bench::new("--misses 1");
    assert_eq!(bench.see(server("ACTIVE", &[1, 2, 3, 4])), (State::Full, false));
    assert_eq!(bench.see(server("ACTIVE", &[1, 2, 3])), (State::Ready, false));
    assert_eq!(bench.after(Attach::Full).see(active()), (State::Full, true));
    assert_eq!(bench.after(Attach::Attached).see(active()), (State::Ready, false));
    assert_eq!(bench.after(hung()).reading(Entry::Full).see(active()), (State::Full, false));
}

#[test]
fn trials_that_fail_in_a_fault_do_not_count() {
    let mut bench = Bench::new("--misses 1");
    assert_eq!(bench.after(hung()).see(server("FAULT", &[20])), (State::Faulted, false));
    assert_eq!(bench.after(hung()).reading(Entry::Fault).see(active()).0, State::Ready);
}

#[test]
fn each_fault_has_its_own_beginning() {
    let mut bench = Bench::new("");
    for _ in 0..2 {
        bench.see(server("FAULT", &[20]));
        assert_eq!(bench.0.faulted_since, Some(Duration::from_secs(1)));
    }
    bench.reading(Entry::Fault).see(server("FAULT", &[20]));
    assert_eq!(bench.0.faulted_since, Some(Duration::from_secs(3)));
}

#[test]
fn an_answer_shows_a_new_fault_only_if_the_log_has_not() {
    let faulted = || server("FAULT", &[20]);
    for (is_logged, answers) in [
        (true, vec![active(), active()]),
        (true, vec![faulted(), faulted(), active()]),
        (true, vec![active(), silent(), faulted()]),
        (false, vec![faulted(), silent(), faulted(), active()]),
    ] {
        let mut bench = Bench::new("");
        bench.reading(if is_logged { Entry::Fault } else { Entry::Served });
        let new = answers.into_iter().filter(|it| bench.judge(it.clone()).unwrap().is_new_fault);
        assert_eq!(new.count(), usize::from(!is_logged));
    }
}
