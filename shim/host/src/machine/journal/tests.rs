use std::time::Duration;

use super::*;
use crate::machine::facts::TenantName;

const RUNNING: Notice = Notice::Running { directory: None };

fn at(seconds: u64) -> Time {
    Duration::from_secs(seconds)
}

fn register(journal: &mut Journal, shim: u64, name: &str) -> ShimId {
    let tenant = Applicant {
        name: TenantName { name: name.into(), project: None },
        instance: name.into(),
        ..Applicant::default()
    };
    journal.register(ShimId(shim), &tenant, "GPU-0", at(1));
    ShimId(shim)
}

fn ended(status: u8) -> Notice {
    Notice::Ended { status, failure: None }
}

#[test]
fn a_restart_in_place_is_another_run_with_a_peak_of_its_own() {
    let mut journal = Journal::default();
    let shim = register(&mut journal, 1, "web");
    for (start, peak, status) in [(10, 900, 75), (20, 500, 0)] {
        journal.heard(shim, &Notice::Starting, at(start));
        journal.heard(shim, &RUNNING, at(start + 2));
        journal.note_memory(shim, peak);
        journal.note_memory(shim, 100);
        journal.heard(shim, &ended(status), at(start + 5));
    }
    journal.unregister(shim, at(30));
    let summary = |it: &Run| (it.waited_seconds, it.peak_memory_bytes, it.exit_status);
    let runs: Vec<_> = journal.runs().iter().map(summary).collect();
    assert_eq!(runs, [(Some(2.0), 900, Some(75)), (Some(2.0), 500, Some(0))]);
}

#[test]
fn a_run_goes_on_under_the_next_daemon_if_its_shim_comes_back() {
    let mut journal = Journal::default();
    for (number, name) in [(1, "back"), (2, "gone")] {
        let shim = register(&mut journal, number, name);
        journal.heard(shim, &Notice::Starting, at(10 + number));
        journal.heard(shim, &RUNNING, at(15));
    }
    let mut next = Journal::new(journal.stored());
    let shim = register(&mut next, 7, "back");
    next.heard(shim, &RUNNING, at(50));
    let [back, gone] = &next.runs()[..] else { panic!("there should be two runs") };
    assert_eq!(*back, journal.runs()[0]);
    assert_eq!(gone.ended_by.as_deref(), Some(NOT_BACK));
}

#[test]
fn a_crash_loop_pushes_out_only_its_own_runs() {
    let mut journal = Journal::default();
    for number in 0..2000 {
        let shim = register(&mut journal, number, if number == 0 { "calm" } else { "looping" });
        journal.heard(shim, &Notice::Starting, at(number));
        journal.unregister(shim, at(number));
    }
    let runs = journal.runs();
    assert_eq!((runs.len(), &*runs[0].tenant), (ENDED_RUNS_KEPT, "calm"));
    assert_eq!(runs.last().unwrap().asked_unix_seconds, 1999.0);
}

#[test]
fn what_the_daemon_did_not_see_is_not_made_up() {
    let mut journal = Journal::default();
    let shim = register(&mut journal, 1, "early");
    journal.heard(shim, &RUNNING, at(50));
    journal.heard(shim, &ended(0), at(60));
    let run = &journal.runs()[0];
    assert_eq!((run.waited_seconds, &*run.waited_for[0]), (None, UNSEEN_START));
    assert_eq!(run.ended_by.as_deref(), Some("unknown"));
}

#[test]
fn a_shim_that_withdraws_is_not_called_killed() {
    let mut journal = Journal::default();
    let shim = register(&mut journal, 1, "web");
    journal.heard(shim, &Notice::Starting, at(10));
    journal.heard(shim, &Notice::Withdrawn, at(12));
    journal.unregister(shim, at(12));
    assert_eq!(journal.runs()[0].ended_by.as_deref(), Some("it no longer needed this GPU"));
}

#[test]
fn a_stop_between_two_runs_is_on_record() {
    let mut journal = Journal::default();
    let shim = register(&mut journal, 1, "web");
    journal.said(shim, &Directive::Stop { reason: "the operator".into() }, at(10));
    journal.heard(shim, &ended(143), at(10));
    let run = &journal.runs()[0];
    assert_eq!((run.exit_status, run.ended_by.as_deref()), (Some(143), Some("the operator")));
}

#[test]
fn the_first_reason_for_a_wait_stays_first() {
    let mut journal = Journal::default();
    let shim = register(&mut journal, 1, "web");
    journal.heard(shim, &Notice::Starting, at(10));
    for reason in ["memory", "an upgrade", "memory"] {
        journal.said(
            shim,
            &Directive::Admission(Admission::Wait { reason: reason.into() }),
            at(11),
        );
    }
    assert_eq!(journal.runs()[0].waited_for, ["memory", "an upgrade"]);
}
