//! Where the shim goes in a container's command.

use std::path::Path;

use crate::environment::{Environment, SHIM};
use crate::note;

pub const PREFIX: [&str; 3] = [SHIM, "run", "--"];

pub struct Placement {
    /// How many words stay in front of the shim, if there is a place for it.
    pub after: Option<usize>,
    pub variables: Vec<&'static str>,
}

/// Finds the shim's place in the command. The caller must set each of the returned `variables` to
/// 1.
pub fn place(words: &[String], environment: &Environment) -> Placement {
    let is_init = words.first().is_some_and(|program| program == "/init");
    if !(is_init && environment.has_any("S6_")) {
        if is_init {
            note(
                "if /init is s6-overlay's, which must be the first process, set the variable S6_KEEP_ENV=1",
            );
        }
        return Placement { after: Some(0), variables: Vec::new() };
    }
    // Otherwise s6-overlay drops the pipe directory's variable, and keeps the stop signal to itself.
    let has_command = words.len() > 1;
    let mut variables = vec!["S6_KEEP_ENV"];
    variables.extend(has_command.then_some("S6_CMD_RECEIVE_SIGNALS"));
    note(
        "s6-overlay stays the first process, so its services run under MPS but not under the shim; \
         put `mps-shim run --` before the GPU's program in its service's `run` script",
    );
    Placement { after: has_command.then_some(1), variables }
}

pub fn is_shim(program: &str) -> bool {
    Path::new(program).ends_with("mps-shim")
}
