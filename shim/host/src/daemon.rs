//! The daemon's life from start to stop, and what `status`, `health` and HTTP see of it.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::StreamExt;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_mps::abilities::Abilities;
use mps_shim_mps::gpus::{self, Card};
use mps_shim_mps::tool::ToolError;
use mps_shim_protocol::status::Status;
use mps_shim_protocol::status::daemon::{Phase, Snapshot, Stop};
use mps_shim_serve::{Subject, http, socket};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use prometheus_client::registry::Registry;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::task::spawn_local;

use crate::effects::{Host, orphans};
use crate::machine::Event;
use crate::metrics;
use crate::options::{Options, Rules};

/// The limit on open files. The daemon keeps four descriptors for each client, and an MPS server,
/// which inherits the limit, keeps more.
const DESCRIPTORS: u64 = 65_536;

pub async fn serve(options: Options) -> Outcome {
    set_child_subreaper(true)?;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(DESCRIPTORS)), hard)?;
    let mut stop_signals = Signals::new([SIGTERM, SIGINT, SIGQUIT])?;
    // SIGHUP, which some send to mean "reload", only wakes the reaper.
    spawn_local(orphans::reap(Signals::new([SIGCHLD, SIGHUP])?));
    let host = tokio::select! {
        host = prepare(&options) => host?,
        _ = stop_signals.next() => return Ok(Exit::SUCCESS),
    };
    let daemon = Rc::new(Daemon { name: options.name.clone(), host: host.clone() });
    socket::serve(daemon.clone(), Some(&options.name), None)?;
    if let Some(address) = options.listen {
        http::serve(daemon.clone(), address)?;
    }
    spawn_local(async move {
        stop_signals.next().await;
        daemon.stop();
        // Later stop signals are consumed, so that they do not end this process.
        while stop_signals.next().await.is_some() {}
    });
    host.run().await
}

async fn prepare(options: &Options) -> Result<Rc<Host>, Failure> {
    let (groups, lost) = gpus::groups(&gpus::inventory().await?, &options.gpu)?;
    if let ([], [card, ..]) = (&groups[..], &lost[..]) {
        let message = format!(
            "no GPU can be served, as GPU {} is lost ({}); see the kernel's log",
            card.index, card.cause
        );
        return Err(Failure::new(Exit::MpsUnavailable, message));
    }
    let Abilities { protocol, multi_user, complaint } =
        Abilities::find().await.map_err(ToolError::unavailable)?;
    let blind_spots: BTreeSet<_> = groups.iter().flatten().filter_map(Card::blind_spots).collect();
    complaint.into_iter().chain(blind_spots).for_each(|warning| tracing::warn!("{warning}"));
    let host =
        Host::new(&options.directory, groups, Rules { multi_user, protocol, ..options.rules });
    let host = host.await?;
    spawn_local(host.clone().await_lost_cards(lost, options.gpu.clone()));
    if !multi_user {
        tracing::warn!(
            "each server takes clients of one uid only; sharing among uids needs root and a driver with multi-user MPS"
        );
    }
    Ok(host)
}

struct Daemon {
    name: String,
    host: Rc<Host>,
}

impl Subject for Daemon {
    fn status(&self) -> Status {
        let machine = self.host.machine();
        let left = machine.stop_deadline().map(|time| time.saturating_sub(self.host.now()));
        Status::Daemon(Snapshot {
            pid: Pid::this().as_raw(),
            name: self.name.clone(),
            state: if left.is_some() { Phase::Stopping } else { Phase::Running },
            stop: left.map(|left| Stop { deadline_in_seconds: left.as_secs_f64() }),
            keeps_servers: self.host.rules.keep_servers,
            daemons: machine.control_daemons(),
        })
    }

    /// The daemon is always live, since a restart for one GPU's sake could end the tenants of all
    /// the others.
    fn live(&self) -> Result<(), String> {
        Ok(())
    }

    fn ready(&self) -> Result<(), String> {
        let machine = self.host.machine();
        if machine.stop_deadline().is_some() {
            return Err("the daemon is stopping".into());
        }
        let troubles = machine.troubles();
        if troubles.is_empty() { Ok(()) } else { Err(troubles.join("; ")) }
    }

    fn metrics(&self, registry: &mut Registry) {
        metrics::register(&self.host.machine(), self.host.now(), registry);
    }

    fn stop(&self) {
        mps_shim_serve::notify::send("STOPPING=1");
        self.host.handle(Event::Stop);
    }

    fn adopt(&self, _: Pid) -> Result<Vec<(String, String)>, String> {
        Err("`daemon` has no workload to join; use `mps-shim run`, or name a tenant's shim".into())
    }
}
