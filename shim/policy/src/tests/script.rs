//! Random rules, and random things that happen to a tenant.

use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use proptest::option::{of, weighted};
use proptest::prelude::*;
use proptest::sample::select;

use super::ms;
use crate::{OnFault, OnUnprotected, Rules};

/// No forwarded signal or fault signal is among these.
pub const STOP_SIGNALS: [i32; 3] = [SIGTERM, SIGINT, SIGQUIT];

#[derive(Clone, Debug)]
pub struct Script {
    pub rules: Rules,
    pub main: Temper,
    pub has_probe: bool,
    /// Each after a pause. With none, it joins the same batch of events, with no scan between.
    pub steps: Vec<(Option<Duration>, Step)>,
}

/// How a process and its agent respond. `None` is never.
#[derive(Clone, Copy, Debug, Default)]
pub struct Temper {
    pub obeys_after: Option<Duration>,
    pub answers_after: Option<Duration>,
    pub drain: Drain,
    pub dying_takes: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Drain {
    #[default]
    Cannot,
    QuietAfter(Duration),
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Signal(i32),
    StopCommand,
    Innocent,
    Extend(Duration),
    Guest(Temper),
    /// The number picks one of the processes that can do this, oldest first.
    Process(usize, Deed),
}

#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Fork(Temper),
    Attach,
    OpenGpuWithoutAgent,
    Crash,
    Exit,
    Exec,
    Reconnect,
    Beat,
    Fault,
    LoseEscrow,
    LeaveMps,
}

impl Deed {
    pub fn needs_agent(self) -> bool {
        use Deed::*;
        matches!(self, Exec | Reconnect | Beat | Fault | LoseEscrow | LeaveMps)
    }
}

/// Often zero or round, so that events meet each other and the deadlines exactly.
fn time(longest: u64) -> impl Strategy<Value = Duration> {
    prop_oneof![1 => Just(0), 3 => (0..=longest / 100).prop_map(|n| n * 100), 4 => 0..=longest]
        .prop_map(ms)
}

prop_compose! {
    fn rules()(
        (first_step, drain_timeout, extra) in (time(1500), time(1000), time(1000)),
        (crash_hold, fault_grace, stall_timeout) in (time(3000), time(1000), of(1..2000u64)),
        (stop_signal, fault_signal) in (of(Just(SIGQUIT)), of(Just(SIGUSR1))),
        on_fault in select(&[OnFault::Exit, OnFault::Restart, OnFault::Report, OnFault::Clients][..]),
        on_unprotected in select(&[OnUnprotected::Warn, OnUnprotected::Exit][..]),
        max_restarts in weighted(0.3, 0..2u64),
    ) -> Rules {
        Rules {
            stop_timeout: first_step + drain_timeout,
            drain_timeout,
            max_stop_timeout: first_step + drain_timeout + extra,
            crash_hold,
            stop_on: vec![SIGTERM, SIGINT],
            stop_signal,
            on_fault,
            max_restarts,
            fault_signal,
            fault_grace,
            stall_timeout: stall_timeout.map(ms),
            on_unprotected,
            evacuated_status: None,
        }
    }
}

prop_compose! {
    fn temper()(
        obeys_after in of(time(1000)),
        answers_after in weighted(0.85, time(100)),
        drain in prop_oneof![1 => Just(Drain::Cannot), 2 => time(800).prop_map(Drain::QuietAfter)],
        dying_takes in prop_oneof![20 => time(50), 8 => time(2000), 1 => Just(ms(3_600_000))],
    ) -> Temper {
        Temper { obeys_after, answers_after, drain, dying_takes }
    }
}

/// What builds a tenant up, and ends nothing at once.
fn growth() -> impl Strategy<Value = Step> {
    let deed = prop_oneof![
        6 => temper().prop_map(Deed::Fork),
        6 => Just(Deed::Attach),
        1 => Just(Deed::OpenGpuWithoutAgent),
        1 => Just(Deed::Beat),
    ];
    prop_oneof![14 => by_any_process(deed), 1 => temper().prop_map(Step::Guest)]
}

fn upset() -> impl Strategy<Value = Step> {
    use Deed::*;
    prop_oneof![
        4 => select(&[SIGTERM, SIGINT, SIGHUP][..]).prop_map(Step::Signal),
        1 => Just(Step::StopCommand),
        3 => prop_oneof![time(3000), Just(Duration::from_micros(u64::MAX))].prop_map(Step::Extend),
        4 => by_any_process(Just(Fault)),
        6 => by_any_process(select(&[Crash, Exit, Exec, Reconnect, LoseEscrow, LeaveMps][..])),
    ]
}

fn by_any_process(deed: impl Strategy<Value = Deed>) -> impl Strategy<Value = Step> {
    (0..12usize, deed).prop_map(|(who, deed)| Step::Process(who, deed))
}

prop_compose! {
    pub fn script()(
        (rules, main, has_probe) in (rules(), temper(), prop::bool::weighted(0.25)),
        start in prop::collection::vec((of(time(300)), growth()), 0..12),
        rest in prop::collection::vec((of(time(700)), prop_oneof![1 => growth(), 2 => upset()]), 0..16),
    ) -> Script {
        Script { rules, main, has_probe, steps: [start, rest].concat() }
    }
}
