//! Runs the gate's checks once, and prints them all. On a host it does so for each GPU.

mod host;

use std::path::PathBuf;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::duration;
use mps_shim_linux::User;
use mps_shim_preflight::PipeDirectory;
use mps_shim_preflight::agent_library::AgentLibrary;
use mps_shim_preflight::check::{Check, worst};
use mps_shim_preflight::probe::Probe;
use mps_shim_preflight::share::{self, Limits};
use mps_shim_preflight::share_checks;
use mps_shim_preflight::survey::Survey;
use mps_shim_protocol::OwnLimits;
use mps_shim_protocol::share::{InForce, Priority};
use mps_shim_protocol::status::Status;
use mps_shim_serve::socket::Target;

use super::print;

#[derive(clap::Args)]
pub struct Args {
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    /// Check as this user, as `run --user` would
    #[arg(long, env = "MPS_SHIM_USER", value_name = "UID[:GID]", value_parser = User::parse)]
    user: Option<User>,
    /// How long a call to the driver may take before it counts as a hang
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = patience)]
    patience: Duration,
    /// On a host: the daemon's --directory [default: that of the running daemon]
    #[arg(long, env = "MPS_SHIM_DIRECTORY")]
    directory: Option<PathBuf>,
    // These count only outside a running tenant.
    #[command(flatten)]
    share: share::Options,
}

#[derive(serde::Serialize)]
struct Verdict<'a> {
    ok: bool,
    checks: &'a [Check],
}

pub fn run(args: Args) -> Outcome {
    super::block_on(async {
        if let Some(directory) = host::find_daemon(args.directory.clone()).await {
            return host::check(directory, args.json).await;
        }
        // With no room for the agent, its check says so.
        let agent = AgentLibrary::place().ok();
        let mut variables = agent.as_ref().map(AgentLibrary::variables).unwrap_or_default();
        let in_force = share_in_force(&args.share).await?;
        let own = OwnLimits::from(|name| std::env::var_os(name));
        // A cap must name each GPU, so those are listed first.
        let lister = Probe { user: args.user, init_only: true, ..Probe::default() };
        let gpus = match in_force.share.budget_bytes {
            Some(_) => lister.run(args.patience).await?.seen.gpus,
            None => Vec::new(),
        };
        let limits = Limits::new(in_force.share, &gpus).driver_variables(&own);
        variables.extend(limits.into_iter().map(|(name, value)| (name.into(), value.into())));
        let probe = Probe { user: args.user, variables, ..Probe::default() };
        let pipe = PipeDirectory::locate();
        let (glance, attempt) = (Survey::at_a_glance(&pipe), probe.run(args.patience).await?);
        let mut survey = glance.complete(&pipe, &probe, args.patience, attempt).await?;
        survey.record(share_checks::check(&in_force, &survey.seen.gpus));
        let checks = survey.checks;

        let failure = worst(&checks);
        let text = if args.json {
            serde_json::to_string_pretty(&Verdict { ok: failure.is_none(), checks: &checks })?
        } else {
            checks
                .iter()
                .map(|it| row(it.status.name(), it.id.name(), &it.detail, &it.fix))
                .collect::<String>()
                + &summary(failure)
        };
        print(&(text + "\n"))?;
        Ok(failure.map_or(Exit::SUCCESS, Check::exit))
    })
}

/// That of the tenant in which this runs, or else what the options alone can bring about.
async fn share_in_force(options: &share::Options) -> Result<InForce, Failure> {
    const NO_TENANT: &str = "this is not a running tenant";
    if let Some(shim) = Target::own_tenant().await
        && let Ok(Status::Tenant(tenant)) = shim.status().await
        && let Some(in_force) = tenant.share
    {
        return Ok(in_force);
    }
    let share = options.resolve()?;
    let why_no_priority = (share.priority == Priority::High).then(|| NO_TENANT.into());
    Ok(InForce { share, why_not_reserved: Some(NO_TENANT.into()), why_no_priority })
}

fn patience(text: &str) -> Result<Duration, String> {
    let patience = duration(text)?;
    if patience.is_zero() {
        Err("no call is that quick; give a time above 0".into())
    } else {
        Ok(patience)
    }
}

fn row(status: &str, id: &str, detail: &str, fix: &str) -> String {
    let found = format!("{status}  {id:<18} {detail}\n");
    if fix.is_empty() { found } else { format!("{found}{:25}fix: {fix}\n", "") }
}

fn summary(failure: Option<&Check>) -> String {
    let Some(check) = failure else { return "\nA workload can start under MPS here.".into() };
    let state = match check.exit() {
        Exit::WrongSettings => "The settings here are wrong",
        _ => "MPS is unavailable",
    };
    format!("\n{state}. Begin with {}.", check.id.name())
}
