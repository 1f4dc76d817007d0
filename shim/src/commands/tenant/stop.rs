use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::{Brief, printable};
use mps_shim_protocol::operator::{Order, Request};
use mps_shim_protocol::status::host::{History, Tenant, qualified, short_id};
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::text::listed;
use tokio::time::sleep;

use crate::commands::print;
use crate::commands::stop::PAST_DEADLINE;
use crate::naming::{Names, keep_best_fits};

const POLL: Duration = Duration::from_millis(100);

pub async fn run(daemon: &Daemon, typed: &str) -> Outcome {
    let tenant = only_match(tenants(daemon).await?, typed)?;
    let name = qualified(&tenant.name, tenant.project.as_deref());
    if !tenant.shim {
        let pids = listed(tenant.clients.iter().map(|client| client.pid.to_string()));
        let message = format!(
            "{name:?} has no shim, so the daemon cannot stop it safely; stop its processes \
             yourself (pid {})",
            pids.unwrap_or_default()
        );
        return Err(Failure::new(Exit::WrongSettings, message));
    }
    daemon.order(Order::Stop { name: name.clone(), id: tenant.id.clone() }).await?;

    let timeout = Duration::try_from_secs_f64(tenant.stop_timeout_seconds.unwrap_or_default());
    let patience = timeout.unwrap_or_default().saturating_add(PAST_DEADLINE);
    // A restart policy may bring the same container back, but with another shim.
    let is_same = |it: &Tenant| (&it.id, it.shim_pid) == (&tenant.id, tenant.shim_pid);
    let began = Instant::now();
    while tenants(daemon).await?.iter().any(is_same) {
        if began.elapsed() > patience {
            let message = format!(
                "{name:?} is still running after {}; see its log, and whether it is paused",
                Brief(patience)
            );
            return Err(Failure::new(Exit::NEGATIVE, message));
        }
        sleep(POLL).await;
    }
    let History { runs, .. } = daemon.ask(&Request::History).await?;
    let last = runs.iter().rfind(|run| run.id == tenant.id && run.ended_unix_seconds.is_some());
    let status = last.and_then(|run| run.exit_status);
    let status = status.map(|status| format!(", with status {status}")).unwrap_or_default();
    print(&format!("{name:?} has stopped{status}\n"))?;
    Ok(Exit::SUCCESS)
}

async fn tenants(daemon: &Daemon) -> Result<Vec<Tenant>, Failure> {
    Ok(daemon.list().await?.gpus.into_iter().flat_map(|gpu| gpu.tenants).collect())
}

fn only_match(mut tenants: Vec<Tenant>, typed: &str) -> Result<Tenant, Failure> {
    keep_best_fits(&mut tenants, typed, |it: &Tenant| Names {
        name: &it.name,
        project: it.project.as_deref(),
        ids: [Some(&it.id), it.allocation.as_deref()],
    });
    // A tenant is listed under each of its GPUs, and may have its shim's entry under only one.
    tenants.sort_by_key(|it| (it.id.clone(), it.name.clone(), !it.shim));
    tenants.dedup_by_key(|it| (it.id.clone(), it.name.clone()));
    let line = |it: &Tenant| {
        let id = short_id(&it.id);
        let name = qualified(&it.name, it.project.as_deref());
        format!("\n  {}", printable(&format!("{id}  {name}")))
    };
    let message = match &tenants[..] {
        [only] => return Ok(only.clone()),
        [] => format!("no tenant is called {typed:?}; see `mps-shim ps`"),
        several => format!(
            "{typed:?} matches several tenants, so none was stopped; give one of these ids:{}",
            several.iter().map(line).collect::<String>()
        ),
    };
    Err(Failure::new(Exit::WrongSettings, message))
}
