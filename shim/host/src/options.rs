//! The daemon's options.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::values::{Limit, choice, duration, duration_or_forever, switch};
use mps_shim_mps::abilities::Protocol;
use mps_shim_mps::limits::{self, Defaults};
use mps_shim_serve::http;

#[derive(clap::Args)]
pub struct Options {
    /// A GPU to serve, by index or UUID; several with commas share one MPS server; repeat it for more [default: every GPU, each by itself]
    #[arg(long, env = "MPS_SHIM_GPU")]
    pub(crate) gpu: Vec<String>,
    /// Where each GPU's pipe directory and the daemon's own files go
    #[arg(long, env = "MPS_SHIM_DIRECTORY", default_value = "/run/mps-shim")]
    pub(crate) directory: PathBuf,
    #[command(flatten)]
    pub(crate) rules: Rules,
    /// Serve /livez, /readyz, /status and /metrics on this address
    #[arg(long, env = "MPS_SHIM_LISTEN", value_name = "ADDR", value_parser = http::parse_address)]
    pub(crate) listen: Option<SocketAddr>,
    /// The name by which status, health and stop find this process
    #[arg(long, env = "MPS_SHIM_NAME", default_value = "daemon")]
    pub(crate) name: String,
}

#[derive(clap::Args, Clone, Copy, Debug)]
#[group(skip)]
pub struct Rules {
    #[command(flatten)]
    pub limits: Defaults,
    /// The memory budget of each tenant that asks for none, such as 8G [default: no budget]
    #[arg(long = "default-gpu-memory", env = "MPS_SHIM_DEFAULT_GPU_MEMORY", value_name = "SIZE", value_parser = default_budget)]
    pub default_budget: Option<u64>,
    /// What to do with a tenant that stays over its memory budget
    #[arg(long, env = "MPS_SHIM_ON_OVER_BUDGET", default_value = "stop", value_parser = choice::<OnOverBudget>())]
    pub on_over_budget: OnOverBudget,
    /// How long to keep the GPU memory of a crashed or killed CUDA process, so that its last kernels can finish; 0 turns that off
    #[arg(long, env = "MPS_SHIM_HOLD", value_name = "DURATION", default_value = "3s", value_parser = duration)]
    pub hold: Duration,
    /// The longest to keep the memory of a dead process whose kernels never finish; releasing it can fault its neighbours
    #[arg(long, env = "MPS_SHIM_STUCK_HOLD", value_name = "DURATION", default_value = "forever", value_parser = duration_or_forever)]
    pub stuck_hold: Limit,
    /// What to do with an MPS server that stops answering or takes no new clients
    #[arg(long, env = "MPS_SHIM_ON_WEDGE", default_value = "when-idle", value_parser = choice::<OnWedge>())]
    pub on_wedge: OnWedge,
    /// What to do with a tenant that is blamed for two faults in ten minutes
    #[arg(long, env = "MPS_SHIM_ON_CULPRIT", default_value = "report", value_parser = choice::<OnCulprit>())]
    pub on_culprit: OnCulprit,
    /// Kill the CUDA processes that stay on a faulted MPS server for this long [default: never]
    #[arg(long, env = "MPS_SHIM_EVICT_FAULTED_AFTER", value_name = "DURATION", value_parser = duration)]
    pub evict_faulted_after: Option<Duration>,
    /// How long a cell's MPS server is kept after its last tenant has left
    #[arg(long, env = "MPS_SHIM_CELL_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub cell_timeout: Duration,
    /// Leave the MPS servers running when this daemon ends, so that tenants survive its restart
    #[arg(long, env = "MPS_SHIM_KEEP_SERVERS", value_parser = switch)]
    pub keep_servers: bool,
    /// How long the daemon's own stop waits for CUDA processes to leave
    #[arg(long, env = "MPS_SHIM_STOP_TIMEOUT", value_name = "DURATION", default_value = "7s", value_parser = duration)]
    pub stop_timeout: Duration,
    /// How often each of NVIDIA's control daemons is asked for its state
    #[arg(long, env = "MPS_SHIM_CHECK_INTERVAL", value_name = "DURATION", default_value = "2s", value_parser = period)]
    pub check_interval: Duration,
    /// How long a control daemon has to answer
    #[arg(long, env = "MPS_SHIM_CHECK_TIMEOUT", value_name = "DURATION", default_value = "2s", value_parser = period)]
    pub check_timeout: Duration,
    /// How many checks in a row must fail before --on-wedge applies
    #[arg(long, env = "MPS_SHIM_MISSES", value_name = "N", default_value = "3", value_parser = misses)]
    pub misses: u32,
    /// How often a trial client checks that each server takes new clients
    #[arg(long, env = "MPS_SHIM_ATTACH_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = period)]
    pub attach_interval: Duration,
    /// How long the trial client may take to attach
    #[arg(long, env = "MPS_SHIM_ATTACH_TIMEOUT", value_name = "DURATION", default_value = "10s", value_parser = period)]
    pub attach_timeout: Duration,
    /// Whether one server takes clients of every uid. It is found out, and no option.
    #[arg(skip)]
    pub multi_user: bool,
    /// That of new control daemons.
    #[arg(skip)]
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnWedge {
    /// Send new clients to a second server, and end the first after its last client
    WhenIdle,
    /// Replace the server at once, which ends the work of its clients
    Replace,
    /// Only say so
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnCulprit {
    /// Only say so
    Report,
    /// Start it in a cell of its own from then on
    Isolate,
    /// Keep it out
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnOverBudget {
    /// Stop it through its shim
    Stop,
    /// Only say so
    Report,
}

fn default_budget(text: &str) -> Result<u64, String> {
    let bytes = limits::budget(text)?;
    limits::why_too_small(bytes).map_or(Ok(bytes), Err)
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
