//! `doctor` on a host: each of the daemon's GPUs, and each installed engine's runtime.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use clap::ValueEnum;
use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::printable;
use mps_shim_deploy::runtime::configure::{Engine, Standing};
use mps_shim_linux::child::Child;
use mps_shim_preflight::{PIPE_VARIABLE, PipeDirectory, setting};
use mps_shim_protocol::status::daemon::State;
use mps_shim_protocol::status::host::{Card, Listing};
use mps_shim_serve::operator::{Daemon, USUAL_DIRECTORY};
use mps_shim_serve::socket::Target;
use mps_shim_serve::text;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;

use super::row;
use crate::commands::print;

/// A check as `doctor --json` prints it.
#[derive(Serialize, Deserialize)]
struct Finding {
    id: String,
    status: String,
    detail: String,
    fix: String,
    /// The GPU's index, as in `ps`.
    gpu: Option<String>,
}

#[derive(Deserialize)]
struct Report {
    checks: Vec<Finding>,
}

/// The daemon's directory, if this is its host. Where a CUDA program would find a pipe directory, that
/// is the place to check instead. So is a container that merely has the daemon's directory mounted.
pub async fn find_daemon(given: Option<PathBuf>) -> Option<PathBuf> {
    if setting(PIPE_VARIABLE).is_some() || PipeDirectory::locate().captures_unasked() {
        None
    } else if given.is_some() {
        given
    } else if Daemon::at(USUAL_DIRECTORY.into()).is_in_our_pid_namespace().await {
        Some(USUAL_DIRECTORY.into())
    } else {
        Some(Target::only_daemon().await?.daemons.first()?.directory.parent()?.into())
    }
}

pub async fn check(directory: PathBuf, is_json: bool) -> Outcome {
    let (of_daemon, listing) = match Daemon::at(directory.clone()).list().await {
        Ok(listing) => {
            (finding("daemon", "pass", format!("it answers in {directory:?}"), ""), listing)
        }
        Err(failure) => {
            let fix = "see `systemctl status mps-shim`, or the daemon's log";
            (finding("daemon", "fail", failure.message, fix), Listing::default())
        }
    };
    let (mut findings, mut exit) = (vec![of_daemon], Exit::SUCCESS);
    for card in &listing.gpus {
        let mut of_card = vec![state_of(card)];
        // A cordoned GPU is to get no new client, and an evacuated one must stay closed.
        if card.cordon.is_none() && !card.is_broken() {
            let (checks, status) = check_pipes(&directory.join(&card.uuid)).await?;
            of_card.extend(checks);
            exit = if exit == Exit::SUCCESS { status } else { exit };
        }
        findings.extend(of_card.into_iter().map(|it| Finding { gpu: Some(card.alias()), ..it }));
    }
    for engine in Engine::value_variants() {
        findings.extend(runtime_of(*engine).await);
    }
    let failure = findings.iter().find(|it| it.status == "fail");
    print(&match is_json {
        true => text::json(&json!({ "ok": failure.is_none(), "checks": findings })),
        false => page(&findings) + &summary(failure, &listing),
    })?;
    Ok(if exit == Exit::SUCCESS && failure.is_some() { Exit::MpsUnavailable } else { exit })
}

fn finding(id: &str, status: &str, detail: String, fix: &str) -> Finding {
    let (id, status, detail, fix) = (id.into(), status.into(), printable(&detail), fix.into());
    Finding { id, status, detail, fix, gpu: None }
}

fn state_of(card: &Card) -> Finding {
    let why = card.explanation().map(|why| format!(": {why}"));
    let gpu = card.alias();
    let detail = format!("GPU {gpu} is {}{}", card.state, why.unwrap_or_default());
    if card.is_broken() {
        finding(
            "gpu-state",
            "fail",
            detail,
            &format!("run `mps-shim gpu evacuate {gpu}`, and reset it"),
        )
    } else if card.cordon.is_some() {
        let fix = format!("`mps-shim gpu uncordon {gpu}` opens it; until then it is not checked");
        finding("gpu-state", "warn", detail, &fix)
    } else if !card.is_in(State::Ready) || !card.blind.is_empty() {
        finding("gpu-state", "warn", detail, "see `mps-shim ps` and the daemon's log")
    } else {
        finding("gpu-state", "pass", detail, "")
    }
}

/// The checks read this process's environment, so each GPU gets a `doctor` of its own. That one
/// bounds each of its waits.
async fn check_pipes(pipes: &Path) -> Result<(Vec<Finding>, Exit), Failure> {
    let mut doctor = Command::new("/proc/self/exe");
    doctor.args(env::args_os().skip(1).filter(|word| word != "--json")).arg("--json");
    // The server numbers its GPUs by itself, so the shell's choice among the host's means nothing.
    doctor.env(PIPE_VARIABLE, pipes).env_remove("CUDA_VISIBLE_DEVICES");
    let output = Child::spawn(doctor.stdin(Stdio::null()).stdout(Stdio::piped()))?.output().await?;
    let exit = Exit::Code(output.status.code().map_or(Exit::Shim.code(), |code| code as u8));
    let report: Report = serde_json::from_slice(&output.stdout).map_err(|_| {
        Failure::new(exit, format!("could not check {pipes:?}; see the line above"))
    })?;
    Ok((report.checks, exit))
}

async fn runtime_of(engine: Engine) -> Option<Finding> {
    let name = engine.to_possible_value()?.get_name().to_owned();
    let id = format!("runtime-{name}");
    Some(match engine.standing().await? {
        Standing::Present(program) => {
            finding(&id, "pass", format!("{name} has the runtime, {program}"), "")
        }
        Standing::Needless(why) => finding(&id, "skip", why, ""),
        Standing::Absent { why, fix } => finding(&id, "warn", why, &fix),
    })
}

/// A GPU's checks that pass are only counted, since a host may have many GPUs.
fn page(findings: &[Finding]) -> String {
    let mut page = String::new();
    for same_gpu in findings.chunk_by(|one, next| one.gpu == next.gpu) {
        let is_counted =
            |it: &&Finding| it.gpu.is_some() && it.id != "gpu-state" && it.status == "pass";
        let (counted, shown): (Vec<_>, Vec<_>) = same_gpu.iter().partition(is_counted);
        page.extend(shown.iter().map(|it| row(&it.status, &it.id, &it.detail, &it.fix)));
        if !counted.is_empty() {
            page += &row("pass", "", &format!("{} more checks of this GPU", counted.len()), "");
        }
        page += "\n";
    }
    page
}

fn summary(failure: Option<&Finding>, listing: &Listing) -> String {
    match failure {
        Some(Finding { id, gpu: Some(gpu), .. }) => {
            format!("GPU {gpu} cannot take a workload. Begin with {id}.\n")
        }
        Some(_) => "The daemon does not answer, so no GPU was checked.\n".into(),
        None if listing.gpus.iter().all(|card| card.cordon.is_some()) => {
            "Every GPU is cordoned, so none was checked.\n".into()
        }
        None => "A workload can start under MPS on each GPU that is not cordoned.\n".into(),
    }
}
