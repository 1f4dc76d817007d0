//! The daemon's options, and its life from start to stop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::{Brief, choice, duration};
use mps_shim_mps::gpus;
use mps_shim_mps::limits::Defaults;
use mps_shim_mps::process::can_be_multi_user;
use mps_shim_mps::tool::ToolError;
use mps_shim_serve::{http, notify, socket};
use nix::sys::prctl::set_child_subreaper;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook_tokio::Signals;
use tracing::{info, warn};

use crate::directory::Root;
use crate::fleet::Fleet;
use crate::monitor::{Monitor, Settings};
use crate::orphans;
use crate::watchdog::{OnWedge, Rules};

#[derive(clap::Args)]
pub struct Options {
    /// An index, a UUID, or several with commas that share one daemon; repeatable [default: a daemon for each GPU]
    #[arg(long, env = "MPS_SHIM_GPU")]
    gpu: Vec<String>,
    /// Where the pipe directories go
    #[arg(long, env = "MPS_SHIM_DIRECTORY", default_value = "/run/mps-shim")]
    directory: PathBuf,
    #[command(flatten)]
    defaults: Defaults,
    /// What to do with a daemon that is wedged, or to which new clients cannot attach
    #[arg(long, env = "MPS_SHIM_ON_WEDGE", default_value = "when-idle", value_parser = choice::<OnWedge>())]
    on_wedge: OnWedge,
    /// Kill the clients that hold a server in FAULT for this long [default: never]
    #[arg(long, env = "MPS_SHIM_EVICT_FAULTED_AFTER", value_name = "DURATION", value_parser = duration)]
    evict_faulted_after: Option<Duration>,
    /// How long a stop waits for clients to leave
    #[arg(long, env = "MPS_SHIM_STOP_TIMEOUT", value_name = "DURATION", default_value = "7s", value_parser = duration)]
    stop_timeout: Duration,
    /// How often each daemon is asked for its state
    #[arg(long, env = "MPS_SHIM_CHECK_INTERVAL", value_name = "DURATION", default_value = "2s", value_parser = period)]
    check_interval: Duration,
    /// How long it has to answer
    #[arg(long, env = "MPS_SHIM_CHECK_TIMEOUT", value_name = "DURATION", default_value = "2s", value_parser = period)]
    check_timeout: Duration,
    /// How many checks in a row must fail before --on-wedge applies
    #[arg(long, env = "MPS_SHIM_MISSES", value_name = "N", default_value = "3", value_parser = misses)]
    misses: u32,
    /// How often a trial client attaches
    #[arg(long, env = "MPS_SHIM_ATTACH_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = period)]
    attach_interval: Duration,
    /// How long it may take
    #[arg(long, env = "MPS_SHIM_ATTACH_TIMEOUT", value_name = "DURATION", default_value = "10s", value_parser = period)]
    attach_timeout: Duration,
    /// Serve /livez, /readyz, /status and /metrics on this address
    #[arg(long, env = "MPS_SHIM_LISTEN", value_name = "ADDR", value_parser = http::parse_address)]
    listen: Option<SocketAddr>,
    /// The name by which status, health and stop find this process
    #[arg(long, env = "MPS_SHIM_NAME", default_value = "daemon")]
    name: String,
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&period| period >= Duration::from_millis(50))
        .ok_or_else(|| "give at least 50ms".into())
}

fn misses(text: &str) -> Result<u32, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| "give a whole number from 1 up".into())
}

pub async fn serve(args: Options) -> Outcome {
    set_child_subreaper(true)?;
    let mut stop_signals = Signals::new([SIGTERM, SIGINT, SIGQUIT])?;
    // SIGHUP, which some send to mean "reload", only wakes the reaper.
    tokio::task::spawn_local(orphans::reap(Signals::new([SIGCHLD, SIGHUP])?));
    let (_root, mut monitors) = tokio::select! {
        prepared = prepare(&args) => prepared?,
        _ = stop_signals.next() => return Ok(Exit::SUCCESS),
    };
    let fleet = Rc::new(Fleet::new(args.name.clone(), &monitors));
    socket::serve(fleet.clone(), Some(&args.name), None)?;
    if let Some(address) = args.listen {
        http::serve(fleet.clone(), address)?;
    }

    let outcome = tokio::select! {
        failure = keep_all(&mut monitors) => failure,
        _ = stop_signals.next() => Ok(Exit::SUCCESS),
        () = fleet.stop_asked.notified() => Ok(Exit::SUCCESS),
    };
    info!(timeout = %Brief(args.stop_timeout), "stopping once the clients have left");
    notify::send("STOPPING=1");
    fleet.stop_deadline.set(Some(Instant::now() + args.stop_timeout));
    join_all(monitors.iter_mut().map(|monitor| monitor.retire(args.stop_timeout))).await;
    outcome
}

async fn prepare(args: &Options) -> Result<(Root, Vec<Monitor>), Failure> {
    let groups = gpus::groups(&gpus::list().await?, &args.gpu)?;
    let multi_user = can_be_multi_user().await.map_err(ToolError::unavailable)?;
    let root = Root::claim(&args.directory, &groups).await?;
    if !multi_user {
        warn!(
            "each server takes clients of one uid only; sharing among uids needs root and a driver with multi-user MPS"
        );
    }
    let &Options { defaults, on_wedge, evict_faulted_after, misses, attach_interval, .. } = args;
    let &Options { check_interval, check_timeout, attach_timeout, .. } = args;
    let rules = Rules { on_wedge, misses, attach_interval, evict_faulted_after };
    let settings =
        Settings { rules, defaults, multi_user, check_interval, check_timeout, attach_timeout };
    let monitors =
        groups.iter().map(|group| Monitor::new(group, root.pipes(group), settings)).collect();
    Ok((root, monitors))
}

/// Returns only if a daemon fails its first start, which no retry is likely to mend.
async fn keep_all(monitors: &mut [Monitor]) -> Outcome {
    try_join_all(monitors.iter_mut().map(Monitor::start))
        .await
        .map_err(|error| Failure::new(Exit::MpsUnavailable, error))?;
    notify::send("READY=1");
    join_all(monitors.iter_mut().map(Monitor::keep)).await;
    Ok(Exit::SUCCESS)
}
