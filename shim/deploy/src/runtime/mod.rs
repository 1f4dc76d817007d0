//! `mps-shim-runtime`: edits what an engine asks of an OCI runtime, and becomes the next runtime.

mod call;
pub mod configure;
mod create;
mod error;
mod exec;
mod gpu;
mod host;
mod nodes;
mod platform;
mod spec;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use self::call::Call;
pub use self::configure::PROGRAM;
pub use self::create::wire;
pub use self::error::Error;
pub use self::host::Host;
pub use self::spec::Spec;

/// Returns only if it fails, and has then told the engine why.
pub async fn run(arguments: &[OsString]) -> Error {
    let call = Call::read(arguments);
    let error = match edit(&call).await {
        Ok(host) => Error::NextRuntime(host.next.clone(), host.next().args(arguments).exec()),
        Err(error) => error,
    };
    call.log(&format!("mps-shim: {error}"));
    error
}

async fn edit(call: &Call<'_>) -> Result<Host, Error> {
    let host = Host::read()?;
    match call.verb() {
        Some("create" | "run") => create::edit(&call.bundle(), call.id(), &host).await?,
        Some("exec") => exec::edit(call, &host).await?,
        _ => {}
    }
    Ok(host)
}
