//! `docker exec` and its like. The engine knows nothing of the edited spec, so it builds a process
//! that would run outside MPS.

use std::time::Duration;

use serde_json::Value;
use tokio::process::Command;

use super::call::Call;
use super::error::Error;
use super::host::Host;
use super::spec::{self, ANNOTATION, Changes, Process, text};
use crate::environment::SHIM;
use crate::first_process::is_shim;
use crate::tool;

const STATE_LIMIT: Duration = Duration::from_secs(30);

pub async fn edit(call: &Call<'_>, host: &Host) -> Result<(), Error> {
    let Some((file, id)) = call.process() else { return Ok(()) };
    let mut state = Command::from(host.next());
    let state = tool::output(state.args(call.global).arg("state").arg(id), STATE_LIMIT).await;
    let state = state.map_err(|why| Error::NextRuntime(host.next.clone(), why))?;
    // Where there is no such container, the `exec` itself will say so.
    let state: Value = serde_json::from_slice(&state.stdout).unwrap_or_default();
    let Ok(changes) = serde_json::from_str::<Changes>(text(&state["annotations"][ANNOTATION]))
    else {
        return Ok(());
    };
    let mut process: Process = spec::load(&file)?;
    let environment = process.environment();
    for (name, (engines, ours)) in &changes.variables {
        // Any other value is the user's, for this command.
        if environment.get(name).is_none_or(|value| Some(value) == engines.as_deref()) {
            process.set_variable(name, ours);
        }
    }
    if changes.has_shim && process.args.first().is_some_and(|program| !is_shim(program)) {
        process.args.splice(..0, [SHIM, "runtime", "enter", "--"].map(String::from));
    }
    spec::store(&file, &process)
}
