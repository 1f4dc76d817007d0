//! The options of `run`, and the rules that follow from them.

use std::net::SocketAddr;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::{self, Brief, Limit, choice, duration, signal_name};
use mps_shim_linux::User;
use mps_shim_policy::{OnFault, OnUnprotected, Rules};
use mps_shim_preflight::gate::MpsMode;
use mps_shim_preflight::{setting, share};
use mps_shim_protocol::Timing;
use mps_shim_protocol::host::{NOMAD_DEVICES, cell_name};
use mps_shim_serve::http;
use nix::unistd::{getegid, geteuid};

use crate::signals::can_stop_on;

const STOP_TIMEOUT: Duration = Duration::from_secs(9);
/// Nomad kills after 5 s, and Docker after 10 s.
const STOP_TIMEOUT_UNDER_NOMAD: Duration = Duration::from_secs(4);
const LONGEST_DEFAULT_DRAIN: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Settings {
    /// Whether to check that MPS works before the workload starts; `auto` checks if a CUDA_MPS_ variable is set or a default pipe directory is in use
    #[arg(long, env = "MPS_SHIM_MPS", default_value = "auto", value_parser = choice::<MpsMode>())]
    pub mps: MpsMode,
    /// How long to wait for MPS, or `forever` [default: 30s, not counting waits at a cordon or for a budget]
    #[arg(long, env = "MPS_SHIM_START_TIMEOUT", value_name = "TIME", value_parser = values::duration_or_forever)]
    pub start_timeout: Option<Limit>,
    /// How long a stop may take before everything that is left is killed [default: 9s, or 4s under Nomad]
    #[arg(long, env = "MPS_SHIM_STOP_TIMEOUT", value_name = "TIME", value_parser = duration)]
    stop_timeout: Option<Duration>,
    /// How much of the stop timeout is kept for finishing queued GPU work [default: a third, at most 3s]
    #[arg(long, env = "MPS_SHIM_DRAIN_TIMEOUT", value_name = "TIME", value_parser = duration)]
    drain_timeout: Option<Duration>,
    /// The longest stop timeout that the workload may ask for through sd_notify [default: the stop timeout]
    #[arg(long, env = "MPS_SHIM_MAX_STOP_TIMEOUT", value_name = "TIME", value_parser = duration)]
    max_stop_timeout: Option<Duration>,
    /// The signals that start a stop; others are forwarded
    #[arg(long, env = "MPS_SHIM_STOP_ON", value_name = "SIGNALS", default_value = "TERM,INT", value_parser = Signals::parse)]
    stop_on: Vec<Signals>,
    /// The signal that the workload gets on a stop [default: the one received]
    #[arg(long, env = "MPS_SHIM_STOP_SIGNAL", value_name = "SIGNAL", value_parser = workload_signal)]
    stop_signal: Option<i32>,
    /// The exit status when the daemon orders the stop, as for `gpu evacuate` or `tenant stop`, so that a scheduler does not take the job for finished [default: the workload's, or 75 under the Nomad plugin]
    #[arg(long, env = "MPS_SHIM_EVACUATED_STATUS", value_name = "N", value_parser = status)]
    evacuated_status: Option<u8>,
    /// How long to keep the GPU memory of a crashed or killed CUDA process, so that its last kernels can finish
    #[arg(long, env = "MPS_SHIM_CRASH_HOLD", value_name = "TIME", default_value = "3s", value_parser = duration)]
    pub(crate) crash_hold: Duration,
    /// What to do when the GPU faults: exit with 75, restart the workload, end only the affected CUDA processes, or only report it, which keeps the GPU closed to all tenants
    #[arg(long, env = "MPS_SHIM_ON_FAULT", default_value = "exit", value_parser = choice::<OnFault>())]
    on_fault: OnFault,
    /// With `--on-fault restart`, exit after this many restarts [default: no limit]
    #[arg(long, env = "MPS_SHIM_MAX_RESTARTS", value_name = "COUNT", value_parser = count)]
    max_restarts: Option<u64>,
    /// A signal for the main process when the GPU faults
    #[arg(long, env = "MPS_SHIM_FAULT_SIGNAL", value_name = "SIGNAL", default_value = "none", value_parser = FaultSignal::parse)]
    fault_signal: FaultSignal,
    /// How long the workload has to print its own error after a fault
    #[arg(long, env = "MPS_SHIM_FAULT_GRACE", value_name = "TIME", default_value = "500ms", value_parser = duration)]
    fault_grace: Duration,
    /// How often each CUDA process runs an empty kernel to check that the GPU works, or `off`
    #[arg(long, env = "MPS_SHIM_HEARTBEAT_INTERVAL", value_name = "TIME", default_value = "1s", value_parser = interval)]
    heartbeat_interval: Limit,
    /// The tenant is not ready after this long with no finished heartbeat
    #[arg(long, env = "MPS_SHIM_STALL_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = duration)]
    stall_timeout: Duration,
    /// What to do when the shim cannot make a CUDA process's exit safe
    #[arg(long, env = "MPS_SHIM_ON_UNPROTECTED", default_value = "warn", value_parser = choice::<OnUnprotected>())]
    on_unprotected: OnUnprotected,
    /// Keep a small CUDA process running to notice faults, for workloads that use no primary context
    #[arg(long, env = "MPS_SHIM_RESIDENT_PROBE", value_parser = values::switch)]
    pub resident_probe: bool,
    /// The tenant is ready only once the workload has sent READY=1 through sd_notify
    #[arg(long, env = "MPS_SHIM_WAIT_FOR_READY", value_parser = values::switch)]
    pub wait_for_ready: bool,
    /// Run the workload, and the check of MPS, as this user
    #[arg(long, env = "MPS_SHIM_USER", value_name = "UID[:GID]", value_parser = User::parse)]
    pub user: Option<User>,
    /// Serve /livez, /readyz, /status and /metrics; `9400` is loopback only, `:9400` every interface
    #[arg(long, env = "MPS_SHIM_LISTEN", value_name = "ADDR", value_parser = http::parse_address)]
    pub listen: Option<SocketAddr>,
    #[command(flatten)]
    pub share: share::Options,
    /// Share an MPS server only with tenants that give the same name; needs `mps-shim daemon`
    #[arg(long, env = "MPS_SHIM_CELL", value_name = "NAME", value_parser = cell_name)]
    pub cell: Option<String>,
    /// The tenant's name, for the host's daemon and for `status`, `health`, `stop` and `exec`
    #[arg(long, env = "MPS_SHIM_NAME")]
    pub name: Option<String>,
}

impl Settings {
    pub fn resolve(&self) -> Result<(Rules, Timing), Failure> {
        let under_nomad = setting("NOMAD_ALLOC_ID").is_some();
        let stop_timeout = self.stop_timeout.unwrap_or(if under_nomad {
            STOP_TIMEOUT_UNDER_NOMAD
        } else {
            STOP_TIMEOUT
        });
        let drain_timeout =
            self.drain_timeout.unwrap_or(LONGEST_DEFAULT_DRAIN.min(stop_timeout / 3));
        let max_stop_timeout = self.max_stop_timeout.unwrap_or(stop_timeout);
        let Limit(heartbeat) = self.heartbeat_interval;

        in_order(("--drain-timeout", drain_timeout), ("--stop-timeout", stop_timeout))?;
        in_order(("--stop-timeout", stop_timeout), ("--max-stop-timeout", max_stop_timeout))?;
        in_order(
            ("--heartbeat-interval", heartbeat.unwrap_or_default()),
            ("--stall-timeout", self.stall_timeout),
        )?;
        if !geteuid().is_root()
            && self.user.is_some_and(|user| (user.uid, user.gid) != (geteuid(), getegid()))
        {
            return Err(Failure::new(
                Exit::Shim,
                "only root can change user; start the shim as root, or leave out --user",
            ));
        }

        let for_nomad = setting(NOMAD_DEVICES).map(|_| Exit::GpuFault.code());
        let rules = Rules {
            stop_timeout,
            drain_timeout,
            max_stop_timeout,
            crash_hold: self.crash_hold,
            stop_on: self.stop_on.iter().flat_map(|list| list.0.clone()).collect(),
            stop_signal: self.stop_signal,
            on_fault: self.on_fault,
            max_restarts: self.max_restarts,
            fault_signal: self.fault_signal.0,
            fault_grace: self.fault_grace,
            stall_timeout: heartbeat.map(|_| self.stall_timeout),
            on_unprotected: self.on_unprotected,
            evacuated_status: self.evacuated_status.or(for_nomad),
        };
        let longest_stop = max_stop_timeout.max(drain_timeout + self.fault_grace);
        Ok((rules, Timing { heartbeat, drain: drain_timeout, stop: longest_stop }))
    }
}

fn in_order(
    (shorter, low): (&str, Duration),
    (longer, high): (&str, Duration),
) -> Result<(), Failure> {
    if low <= high {
        return Ok(());
    }
    let (low, high) = (Brief(low), Brief(high));
    Err(Failure::new(
        Exit::Shim,
        format!(
            "{shorter} ({low}) is longer than {longer} ({high}); shorten the first or lengthen the second"
        ),
    ))
}

#[derive(Clone)]
pub struct Signals(Vec<i32>);

impl Signals {
    pub fn parse(text: &str) -> Result<Self, String> {
        let catchable = |name| match values::signal(name)? {
            signal if can_stop_on(signal) => Ok(signal),
            signal => Err(format!(
                "the shim cannot stop on {}; choose one such as TERM",
                signal_name(signal)
            )),
        };
        let signals: Vec<_> = text
            .split([',', ' '])
            .filter(|name| !name.is_empty())
            .map(catchable)
            .collect::<Result<_, _>>()?;
        if signals.is_empty() {
            Err("it names no signal; write it like TERM,INT".into())
        } else {
            Ok(Self(signals))
        }
    }
}

#[derive(Clone, Copy)]
struct FaultSignal(Option<i32>);

impl FaultSignal {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("none") {
            Ok(Self(None))
        } else {
            workload_signal(text).map(Some).map(Self)
        }
    }
}

fn workload_signal(text: &str) -> Result<i32, String> {
    match values::signal(text)? {
        signal @ (libc::SIGKILL | libc::SIGSTOP) => Err(format!(
            "{} leaves a client no way to drain; choose one such as TERM",
            signal_name(signal)
        )),
        signal => Ok(signal),
    }
}

fn interval(text: &str) -> Result<Limit, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(Limit(None));
    }
    match duration(text)? {
        Duration::ZERO => Err("zero is ambiguous; give a time such as 1s, or `off`".into()),
        interval => Ok(Limit(Some(interval))),
    }
}

fn count(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| "it is not a count; write a whole number such as 5".into())
}

fn status(text: &str) -> Result<u8, String> {
    text.trim().parse().map_err(|_| "it is no exit status; write a number from 0 to 255".into())
}
