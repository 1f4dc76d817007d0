//! The whole machine, in a world of servers and processes that does as it is told. Each module also
//! has tests of its own, which share the set-up here.

mod blame;
mod budgets;
mod examples;
mod play;
mod properties;
mod stuck;
mod world;

use std::rc::Rc;
use std::time::Duration;

use clap::{Args, Command, FromArgMatches};
use mps_shim_mps::gpus::Card;
use mps_shim_mps::usage::Usage;
use mps_shim_protocol::Gpu;

use super::turn::Turn;
use super::{Action, Group, Identity, Time};
use crate::options::Rules;

/// GPU 0 has servers of its own, and GPUs 1 and 2 share theirs.
pub const GROUPS: [&[u32]; 2] = [&[0], &[1, 2]];
pub const EPOCH: Time = Duration::from_secs(1_800_000_000);
pub const KILLED: i32 = 9;
pub const SUCCESS: i32 = 0;
pub const FAILURE: i32 = 3 << 8;

pub fn rules(options: &str) -> Rules {
    let command = Rules::augment_args(Command::new("daemon")).mut_args(|option| option.env(None));
    let found = command.no_binary_name(true).get_matches_from(options.split_whitespace());
    Rules { multi_user: true, ..Rules::from_arg_matches(&found).unwrap() }
}

pub fn gpu(index: u32) -> Gpu {
    Gpu(format!("GPU-a{index}"))
}

pub fn groups() -> Vec<Group> {
    let (name, driver) = (String::new, || "580".into());
    let card = |index| Card { index, uuid: gpu(index), name: name(), driver: driver(), mig: None };
    let group = |indices: &[u32]| Group {
        cards: indices.iter().copied().map(card).collect(),
        directory: "/pipes".into(),
    };
    GROUPS.map(group).into()
}

pub fn empty_card(gpu: &Gpu) -> Usage {
    Usage {
        used_bytes: Some(0),
        total_bytes: Some(80 << 30),
        ..Usage::without_figures(gpu.clone())
    }
}

/// That of the client with this pid, whose shim would have [`shim_pid`].
pub fn identity(pid: i32) -> Identity {
    let (command, ancestors) = (format!("job{pid}"), vec![shim_pid(pid)]);
    Identity { pid, started: Some(1), uid: Some(0), command, ancestors, ..Identity::default() }
}

pub fn shim_pid(client: i32) -> i32 {
    client + 100_000
}

/// Gives turns to a module that is tested alone.
pub struct Clock {
    pub now: Time,
    pub wake_at: Option<Time>,
    rules: Rules,
}

impl Clock {
    pub fn new(options: &str) -> Self {
        Self { now: EPOCH, wake_at: None, rules: rules(options) }
    }

    pub fn advance(&mut self, millis: u64) -> &mut Self {
        self.now += Duration::from_millis(millis);
        self
    }

    pub fn turn<T>(&mut self, step: impl FnOnce(&mut Turn) -> T) -> Vec<Action> {
        let mut turn = Turn::new(self.now, self.now, self.rules, Rc::new(groups()));
        step(&mut turn);
        let actions;
        (actions, self.wake_at) = turn.finish();
        actions
    }
}
