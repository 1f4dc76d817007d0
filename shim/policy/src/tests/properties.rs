//! The machine's promises, for any rules and any order of events.

use std::collections::{BTreeMap, BTreeSet};

use mps_shim_protocol::{ClientState, Departure, Order, Report};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::ms;
use super::script::{STOP_SIGNALS, script};
use super::trace::Moment;
use super::world::{PROBE, play};
use crate::client::LONGEST_EXIT;
use crate::{Action, Cause, Event, Note, OnFault};

fn tells_of_fault(moment: &Moment) -> bool {
    matches!(
        moment.event,
        Event::Reported { report: Report::State(ClientState { fault: Some(_), .. }), .. }
    )
}

proptest! {
    #[test]
    fn sigkill_is_sent_by_the_deadline(script in script()) {
        let trace = play(&script);
        let deadline = trace.last_deadline().unwrap();
        let in_time = trace.moments.iter().filter(|moment| moment.at <= deadline);
        let killed: BTreeSet<_> = in_time.flat_map(Moment::killed).collect();
        let late = trace.moments.iter().filter(|moment| moment.at > deadline);
        for pid in late.chain(trace.moments.last()).flat_map(|moment| moment.tree.processes.keys()) {
            prop_assert!(killed.contains(pid), "{pid} was left alive");
        }
    }

    #[test]
    fn the_deadline_is_within_the_maximum(script in script()) {
        let (trace, rules) = (play(&script), &script.rules);
        let by_fault = trace.when(|action| {
            matches!(action, Action::Log(Note::Stopping { cause: Cause::Fault(_), .. }))
        });
        // A fault has a timeline of its own, which holds only until someone asks for a stop.
        let longest = by_fault.map_or(rules.max_stop_timeout, |_| rules.fault_grace + rules.drain_timeout);
        let (began, requested) = (trace.stop_began().unwrap(), trace.stop_requested());
        for deadline in trace.moments.iter().filter_map(|moment| moment.deadline) {
            prop_assert!(deadline <= began + longest);
        }
        if let Some(requested) = requested {
            prop_assert!(trace.last_deadline().unwrap() <= requested + rules.max_stop_timeout);
        }
    }

    #[test]
    fn no_process_gets_the_stop_signal_twice(script in script()) {
        let mut asked = BTreeSet::new();
        for (pid, signal) in play(&script).moments.iter().flat_map(Moment::signals) {
            prop_assert!(!STOP_SIGNALS.contains(&signal) || asked.insert(pid), "{pid}");
        }
    }

    #[test]
    fn nobody_gets_the_stop_signal_after_a_fault(mut script in script()) {
        if matches!(script.rules.on_fault, OnFault::Report | OnFault::Clients) {
            script.rules.on_fault = OnFault::Exit;
        }
        let trace = play(&script);
        let after = trace.moments.iter().skip_while(|moment| !tells_of_fault(moment));
        for (pid, signal) in after.flat_map(Moment::signals) {
            prop_assert!(!STOP_SIGNALS.contains(&signal), "{pid}");
        }
    }

    #[test]
    fn only_quiet_or_poisoned_clients_are_killed_early(script in script()) {
        let trace = play(&script);
        let deadline = trace.last_deadline().unwrap();
        let mut harmless = BTreeSet::from([PROBE]);
        for moment in trace.moments.iter().filter(|moment| moment.at < deadline) {
            if let Event::Reported { client, report } = &moment.event
                && (tells_of_fault(moment) || matches!(report, Report::Quiet { .. }))
            {
                harmless.insert(moment.links[client]);
            }
            let killed = moment.killed();
            for pid in moment.links.values().filter(|pid| killed.contains(pid)) {
                prop_assert!(harmless.contains(pid), "{pid} was killed {:?} early", deadline - moment.at);
            }
        }
    }

    #[test]
    fn only_a_fault_shortens_a_stop(script in script()) {
        let trace = play(&script);
        let mut promised = trace.stop_began().unwrap() + script.rules.stop_timeout;
        let before = trace.moments.iter().take_while(|moment| !tells_of_fault(moment));
        for deadline in before.filter_map(|moment| moment.deadline) {
            prop_assert!(deadline >= promised);
            promised = deadline;
        }
    }

    #[test]
    fn every_stop_ends_within_a_bound(script in script()) {
        let trace = play(&script);
        let one_scan = ms(20);
        let bound = trace.last_deadline().unwrap() + LONGEST_EXIT + one_scan;
        prop_assert!(trace.ending().is_some_and(|(at, _)| at <= bound));
    }

    #[test]
    fn a_requested_stop_never_restarts(script in script()) {
        let trace = play(&script);
        if let Some((_, Action::Restart { .. })) = trace.ending() {
            prop_assert_eq!((script.rules.on_fault, trace.stop_requested()), (OnFault::Restart, None));
        }
    }

    #[test]
    fn every_link_is_released_once(script in script()) {
        let mut open = BTreeSet::new();
        for moment in play(&script).moments {
            if let Event::Linked { client, .. } | Event::Held { client, .. } = moment.event {
                open.insert(client);
            }
            for action in moment.actions {
                if let Action::Release(client) = action {
                    prop_assert!(open.remove(&client), "{client:?} was released twice");
                }
            }
        }
        prop_assert!(open.is_empty(), "{open:?}");
    }

    #[test]
    fn ancestors_are_frozen_first_unless_they_are_draining(script in script()) {
        let mut still = BTreeSet::new();
        for moment in play(&script).moments {
            if let Event::Reported { client, report: Report::Parked } = &moment.event {
                still.extend(moment.links.get(client).copied());
            }
            for action in &moment.actions {
                if let Action::Tell { client, order: Order::Drain } = action {
                    still.extend(moment.links.get(client).copied());
                }
            }
            for (pid, _) in moment.signals().filter(|&(_, signal)| signal == libc::SIGSTOP) {
                still.insert(pid);
                // A client with no agent is frozen alone, so that the others can still be asked.
                let process = moment.tree.processes.get(&pid);
                let is_agentless = process.is_some_and(|process| process.uses_gpu)
                    && !moment.links.values().any(|&linked| linked == pid);
                let mut lineage = moment.tree.lineage(pid);
                prop_assert!(is_agentless || lineage.all(|above| still.contains(&above)), "{pid}");
            }
        }
    }

    #[test]
    fn the_loop_never_spins_and_sleeps_when_idle(script in script()) {
        for rest in play(&script).rests {
            prop_assert!(rest.wake.is_none_or(|wake| wake > rest.at), "a wake-up is overdue");
            prop_assert!(!rest.is_idle || rest.wake.is_none(), "an idle shim wakes up");
        }
    }
}

fn landmark(moment: &Moment, action: &Action) -> Option<&'static str> {
    Some(match action {
        Action::Log(Note::Departed { kind, .. }) => kind.name(),
        Action::Log(Note::Extended { asked, granted, .. }) if granted < asked => "capped extension",
        Action::Log(Note::Frozen(pid)) if moment.tree.lineage(*pid).count() > 1 => "deep freeze",
        Action::Log(Note::Fault { .. })
            if moment.actions.len() == 1 && moment.deadline.is_some() =>
        {
            "fault in a stop"
        }
        Action::Log(Note::Holding { .. }) => "hold",
        Action::Log(Note::NoAgent(_)) => "no agent",
        Action::Log(Note::Stalled(_)) => "stall",
        Action::Log(Note::Unkillable(_)) => "unkillable",
        Action::KillAll if moment.deadline > Some(moment.at) => "early clearing",
        Action::Restart { .. } => "restart",
        _ => return None,
    })
}

/// A property over runs that never get anywhere would hold for nothing.
#[test]
fn the_scripts_reach_every_landmark() {
    let (mut runner, scripts) = (TestRunner::deterministic(), script());
    let mut runs = BTreeMap::<_, u32>::new();
    for _ in 0..512 {
        let trace = play(&scripts.new_tree(&mut runner).unwrap().current());
        let reached = trace.moments.iter().flat_map(|moment| {
            moment.actions.iter().filter_map(move |action| landmark(moment, action))
        });
        for name in reached.collect::<BTreeSet<_>>() {
            *runs.entry(name).or_default() += 1;
        }
    }
    let stops = ["capped extension", "deep freeze", "fault in a stop", "early clearing"];
    let others = ["hold", "no agent", "stall", "unkillable", "restart"];
    for name in stops.into_iter().chain(others).chain(Departure::ALL.map(Departure::name)) {
        assert!(runs.get(name) >= Some(&8), "too few runs reach {name:?}: {runs:?}");
    }
}
