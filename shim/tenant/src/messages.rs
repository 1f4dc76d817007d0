//! The supervisor's log messages.

use std::path::Path;
use std::time::Duration;

use mps_shim_console::values::{Brief, printable, signal_name};
use mps_shim_policy::{Cause, Note, Rules};
use mps_shim_protocol::host::{Blame, Directive};
use mps_shim_protocol::share::{InForce, Share, mebibytes};
use nix::errno::Errno;
use nix::unistd::Pid;
use tracing::{debug, error, info, warn};

const STUCK: &str = "its GPU work did not end, and may be waiting for a rank that has gone";

pub fn timeline(rules: &Rules) {
    let stop_on: Vec<_> = rules.stop_on.iter().map(|&signal| signal_name(signal)).collect();
    info!(
        "on {}: ask the workload at once, drain its GPU work at {}, kill at {} (at most {})",
        stop_on.join(" or "),
        Brief(rules.stop_timeout - rules.drain_timeout),
        Brief(rules.stop_timeout),
        Brief(rules.max_stop_timeout),
    );
}

pub fn restarting(after: Duration) {
    info!("restarting the workload in {}, once MPS is back", Brief(after));
}

pub fn from_daemon(directive: &Directive) {
    match directive {
        Directive::Blame(Blame::You) => {
            error!("the host's daemon blames this tenant for the fault")
        }
        Directive::Blame(Blame::Tenant(culprit)) => {
            warn!(culprit, "another tenant caused the fault")
        }
        Directive::Blame(Blame::Unknown) => {
            warn!("the host's daemon cannot tell who caused the fault")
        }
        Directive::ServerEnding { reason } => {
            warn!(reason, "this tenant loses its MPS server; no tenant faulted the GPU")
        }
        Directive::OverBudget { reason } => warn!("{}", printable(reason)),
        Directive::Admission(_)
        | Directive::Covered { .. }
        | Directive::Stop { .. }
        | Directive::EndOverrun { .. } => {}
    }
}

pub fn share(in_force: &InForce, is_under_mps: bool) {
    let InForce { share, why_not_reserved, why_no_priority } = in_force;
    if *share == Share::default() {
        return;
    } else if !is_under_mps {
        return warn!("--gpu-memory, --priority and --gpu-share have no effect without MPS");
    }
    let (budget, percent) = (share.budget_bytes.map(mebibytes), share.share_percent);
    info!(budget, priority = %share.priority, percent, "the tenant's share of the GPU");
    if let Some(why) = why_not_reserved {
        warn!(
            "the budget is only a cap on each process, and is neither reserved nor added up: {why}"
        );
    }
    if let Some(why) = why_no_priority {
        warn!(
            "this tenant of high priority runs on the same MPS server as the others: {}",
            printable(why)
        );
    }
}

pub fn isolated(reason: &str) {
    warn!(reason, "this tenant is isolated, and runs on an MPS server of its own");
}

pub fn daemon_unreachable(directory: &Path, errno: Errno) {
    warn!(
        ?directory,
        "cannot connect to the host's daemon ({}), so only its standing orders apply; check the \
         permissions of its socket, and the limit on open files",
        errno.desc()
    );
}

pub fn redirected(pid: Pid, directory: &Path) {
    info!(
        pid = pid.as_raw(),
        ?directory,
        "client named another server than this tenant was granted, and is sent to the right one"
    );
}

pub fn may_not_signal(pid: Pid, signal: i32) {
    error!(
        pid = pid.as_raw(),
        "not permitted to send {} to another user's process; keep the KILL capability",
        signal_name(signal)
    );
}

/// `is_covered` tells whether the host's daemon will hold a client's memory if it is stuck.
pub fn write(note: Note, is_covered: impl Fn(Pid) -> bool) {
    match note {
        Note::Attached { pid, command } => info!(pid = pid.as_raw(), command, "client attached"),
        Note::Unprotected { pid, reason } => {
            warn!(pid = pid.as_raw(), reason, "client is unprotected: it cannot take the escrow")
        }
        Note::NoAgent(pid) => warn!(
            pid = pid.as_raw(),
            "client is unprotected: it has no agent; let CUDA_INJECTION64_PATH and MPS_SHIM_LINK reach it unchanged"
        ),
        Note::NoRoom(pid) => warn!(
            pid = pid.as_raw(),
            "client is unprotected: the shim is out of descriptors; raise its hard limit on open files (ulimit -Hn)"
        ),
        Note::PartialScan => warn!(
            "cannot read all of /proc, so a client may be missed; raise the shim's limits on open files and memory"
        ),
        Note::OutsideMps(pid) => error!(
            pid = pid.as_raw(),
            "client is outside MPS, where no limit applies; run mps-shim doctor with its environment"
        ),
        Note::EndingLargest { pid, reason } => {
            error!(pid = pid.as_raw(), "ending the largest client, since {reason}")
        }
        Note::OverBudget(reason) => error!("{reason}"),
        Note::NotAdmitted(reason) => error!("a client cannot use the GPU that it named: {reason}"),
        Note::Limitation { pid, text } => {
            warn!(pid = pid.as_raw(), reason = text, "client is only partly covered")
        }
        Note::Fault { pid, code } => error!(
            pid = pid.as_raw(),
            code = code.0,
            "{} under this client: {code}; {}",
            code.event(),
            code.cause()
        ),
        Note::KeepsGpuDown => warn!(
            "--on-fault report leaves poisoned clients running, which keeps the GPU down for every tenant"
        ),
        Note::Recovered => info!("the poisoned clients have gone, and the tenant runs on"),
        Note::Stalled(pid) => warn!(
            pid = pid.as_raw(),
            "not ready: no heartbeat has finished within the stall timeout"
        ),
        Note::Resumed(pid) => info!(pid = pid.as_raw(), "the heartbeat is back"),
        Note::ProbeEnded(exit) => {
            warn!(status = exit.code(), "the resident probe has ended; run mps-shim doctor")
        }
        Note::Stopping { cause: Cause::MainEnded, .. } => debug!("stopping: {}", Cause::MainEnded),
        Note::Stopping { cause, deadline_in } => {
            info!("stopping: {cause}; SIGKILL in {}", Brief(deadline_in))
        }
        Note::Extended { asked, granted, deadline_in } if granted == asked => {
            info!("the workload was granted {}; SIGKILL in {}", Brief(granted), Brief(deadline_in));
        }
        Note::Extended { asked, granted, .. } => {
            warn!(
                "refused the workload {}, and granted {}; raise --max-stop-timeout",
                Brief(asked),
                Brief(granted)
            );
        }
        Note::ExtensionRefused(reason) => warn!("refused the workload more time: {reason}"),
        Note::Quiet { pid, parkings } => debug!(pid = pid.as_raw(), parkings, "client is quiet"),
        Note::CannotDrain { pid, obstacle } => {
            warn!(pid = pid.as_raw(), "client cannot be drained: {obstacle}")
        }
        Note::Frozen(pid) => warn!(pid = pid.as_raw(), "client frozen, so that its queue runs dry"),
        Note::LongWait { pid, is_waiting: true } => {
            info!(pid = pid.as_raw(), "client is still waiting for its GPU work")
        }
        Note::LongWait { .. } => {}
        Note::Stuck(pid) if is_covered(pid) => error!(
            pid = pid.as_raw(),
            "client is stuck: {STUCK}. The host's daemon holds its memory; see mps-shim ps there"
        ),
        Note::Stuck(pid) => error!(
            pid = pid.as_raw(),
            "the stop was unsafe, and neighbours may fault: client is stuck: {STUCK}. No daemon holds its memory; run \
             mps-shim daemon on the host, or raise --drain-timeout if its queue is only long"
        ),
        Note::Deadline { unsafe_clients } if unsafe_clients.is_empty() => {
            warn!("the stop timeout has run out; killing what is left")
        }
        Note::Deadline { unsafe_clients } => error!(
            pids = list(&unsafe_clients),
            "the stop was unsafe: killing clients that may have work on the GPU; raise --drain-timeout if neighbours fault"
        ),
        Note::Departed { pid, kind, took } => info!(
            pid = pid.as_raw(),
            how = kind.name(),
            took_ms = took.as_millis() as u64,
            "client left"
        ),
        Note::Holding { pid, time } => info!(
            pid = pid.as_raw(),
            "keeping its GPU memory mapped for up to {}, in case a kernel still runs",
            Brief(time)
        ),
        Note::Released(pid) => debug!(pid = pid.as_raw(), "let go of its GPU memory"),
        Note::Unkillable(pids) => {
            error!(pids = list(&pids), "giving up on processes that outlived SIGKILL")
        }
        Note::OutOfRestarts(restarts) => {
            error!(restarts, "not restarting again: --max-restarts is used up")
        }
    }
}

fn list(pids: &[Pid]) -> String {
    pids.iter().map(Pid::to_string).collect::<Vec<_>>().join(",")
}
