//! Why the runtime could not go on. The engine shows it to the user.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "found no OCI runtime to run the container; install runc, or name one in MPS_SHIM_NEXT_RUNTIME"
    )]
    NoNextRuntime,
    #[error(
        "cannot run the OCI runtime {0:?} ({1}); mend it, or name another in MPS_SHIM_NEXT_RUNTIME"
    )]
    NextRuntime(PathBuf, io::Error),
    #[error("cannot edit {0:?} ({1}); check that the engine gives this runtime runc's arguments")]
    File(PathBuf, io::Error),
    #[error(
        "the image has musl and no glibc, so the shim cannot start in it; use another image, or set the variable MPS_SHIM_RUNTIME=off"
    )]
    NoGlibc,
    #[error(transparent)]
    Container(#[from] crate::Error),
}
