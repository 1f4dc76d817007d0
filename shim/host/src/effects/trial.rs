//! The trial client, which shows whether a newcomer can attach. It makes no context, so it takes no slot.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use mps_shim_console::values::Brief;
use mps_shim_linux::User;
use mps_shim_preflight::probe::{CannotProbe, End, Probe, Running};
use mps_shim_preflight::{memory_limit, thread_percentage};
use mps_shim_protocol::{Code, INJECTION_VARIABLE};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;

use crate::machine::Attach;

/// These codes show a problem with the trial client's own memory, descriptors, devices or
/// libraries, as during an upgrade. They say nothing about the server.
const OWN_TROUBLE: [Code; 6] = [
    Code::OUT_OF_MEMORY,
    Code::STUB_LIBRARY,
    Code::NO_DEVICE,
    Code(304),
    Code::DRIVER_MISMATCH,
    Code::COMPAT_UNSUPPORTED,
];

/// `None` where a trial could keep a tenant waiting.
///
/// A single-user daemon gives its server to the first uid that comes, and makes every other wait.
pub fn probe(directory: &Path, multi_user: bool, server_uid: Option<u32>) -> Option<Probe> {
    let mut user = None;
    if !multi_user && geteuid().is_root() {
        user = Some(User::parse(&server_uid?.to_string()).ok()?).filter(|user| !user.uid.is_root());
    }
    let variables = vec![("CUDA_MPS_PIPE_DIRECTORY".into(), directory.into())];
    let without = vec![
        "CUDA_VISIBLE_DEVICES",
        memory_limit::VARIABLE,
        thread_percentage::VARIABLE,
        INJECTION_VARIABLE,
    ];
    Some(Probe { user, variables, without, init_only: true })
}

#[derive(Default)]
pub struct Trial {
    /// `None` where the trial says nothing about the daemon.
    pub attach: Option<Attach>,
    /// A trial client that has not finished. The next trial waits for it instead of starting
    /// another.
    pub hung: Option<Running>,
}

pub async fn run(probe: Probe, hung: Option<Running>, patience: Duration) -> Trial {
    static WARNED: Once = Once::new();
    let warn = |cause: &String| {
        WARNED.call_once(|| tracing::warn!(cause, "cannot check that new clients can attach"));
    };
    let attempt = async {
        let mut running = hung.map_or_else(|| probe.start(), Ok)?;
        Ok::<_, CannotProbe>((running.outcome(patience).await?.end, running))
    };
    let Ok((end, running)) = attempt.await.inspect_err(|error| warn(&error.to_string())) else {
        return Trial::default();
    };
    let hung = matches!(end, End::Hung).then_some(running);
    Trial { attach: judge(end, patience).inspect_err(warn).ok(), hung }
}

fn judge(end: End, patience: Duration) -> Result<Attach, String> {
    let failed = |how: String| Attach::Failed(format!("a new client {how}"));
    Ok(match end {
        End::Attached => Attach::Attached,
        End::Refused(error) => match error.code {
            Some(Code::MPS_CLIENT_LIMIT | Code::MPS_CONNECTION_LIMIT) => Attach::Full,
            Some(code) if !OWN_TROUBLE.contains(&code) => failed(format!("gets {code}")),
            _ => return Err(error.text),
        },
        End::OutsideMps => failed("runs outside MPS".into()),
        End::Hung => failed(format!("hangs for {}", Brief(patience))),
        End::Crashed { status, .. } if status.signal() == Some(Signal::SIGSEGV as i32) => {
            failed(format!("crashes ({status})"))
        }
        End::Crashed { status, last_words } => return Err(format!("{status}: {last_words}")),
    })
}
