//! The machine, in a world of servers and processes that does as it is told.

mod blame;
mod examples;
mod properties;
mod world;

use clap::{Args, Command, FromArgMatches};

use crate::options::Rules;

pub fn rules(options: &str) -> Rules {
    let command = Rules::augment_args(Command::new("daemon")).mut_args(|option| option.env(None));
    let found = command.no_binary_name(true).get_matches_from(options.split_whitespace());
    Rules { multi_user: true, ..Rules::from_arg_matches(&found).unwrap() }
}
