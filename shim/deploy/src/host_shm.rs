//! Whether a container gets the host's `/dev/shm`. Older drivers crash without the control daemon's.

use mps_shim_console::values;

use crate::Error;
use crate::environment::Environment;

/// A container keeps a `/dev/shm` that its user has sized or chosen, unless the variable says otherwise.
pub fn is_wanted(environment: &Environment, has_its_own: bool) -> Result<bool, Error> {
    Ok(environment.parse("MPS_SHIM_HOST_SHM", values::switch)?.unwrap_or(!has_its_own))
}
