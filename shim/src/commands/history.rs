use std::collections::BTreeSet;

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_host::tables;
use mps_shim_protocol::operator::Request;
use mps_shim_protocol::status::host::{Departed, Fault, History, Run, qualified};
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::text;

use super::{block_on, print};
use crate::naming::{Fit, Names, keep_best_fits};

#[derive(clap::Args)]
pub struct Args {
    /// Show what happened to this tenant: its name as in `ps`, or its container's or allocation's id
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(Args { name, json, daemon }: Args) -> Outcome {
    block_on(async {
        let Some(name) = name else {
            print(&match json {
                true => text::json(&daemon.ask(&Request::History).await?),
                false => tables::history(&daemon.ask(&Request::History).await?),
            })?;
            return Ok(Exit::SUCCESS);
        };
        let history = of_tenant(daemon.ask(&Request::History).await?, &name);
        let is_empty =
            history.runs.is_empty() && history.departures.is_empty() && history.faults.is_empty();
        if json {
            print(&text::json(&serde_json::to_value(&history)?))?;
        } else if !is_empty {
            print(&(tables::runs(&history.runs) + &tables::history(&history)))?;
        }
        if is_empty {
            let message = format!(
                "the daemon has no record of {name:?}; `mps-shim ps` and `mps-shim history` show \
                 the names that it knows"
            );
            return Err(Failure::new(Exit::NEGATIVE, message));
        }
        Ok(Exit::SUCCESS)
    })
}

/// Faults have no id, and departures only an allocation's, so they are otherwise matched by name.
fn of_tenant(History { mut faults, mut departures, mut runs }: History, typed: &str) -> History {
    keep_best_fits(&mut runs, typed, names_of);
    let name_of = |it: &Departed| qualified(&it.tenant, it.project.as_deref());
    let mut names =
        BTreeSet::from_iter(runs.iter().map(|it| qualified(&it.tenant, it.project.as_deref())));
    if names.is_empty() {
        // A tenant with no shim has no runs.
        keep_best_fits(&mut departures, typed, |it: &Departed| Names {
            name: &it.tenant,
            project: it.project.as_deref(),
            ids: [None, it.allocation.as_deref()],
        });
        names.extend(departures.iter().map(name_of).chain([typed.trim().into()]));
    } else if names_of(&runs[0]).fit(typed) == Some(Fit::Id) {
        departures.retain(|it| runs.iter().any(|run| run.allocation == it.allocation));
    }
    departures.retain(|it| names.contains(&name_of(it)));
    faults.retain(|fault| involved(fault).any(|name| names.contains(&name)));
    History { faults, departures, runs }
}

fn names_of(run: &Run) -> Names<'_> {
    Names {
        name: &run.tenant,
        project: run.project.as_deref(),
        ids: [Some(&run.id), run.allocation.as_deref()],
    }
}

/// Each name has its project.
fn involved(fault: &Fault) -> impl Iterator<Item = String> {
    let culprit = fault.culprit.as_ref().map(|name| qualified(name, fault.project.as_deref()));
    let has_projects = !fault.victims_with_projects.is_empty();
    let victims = if has_projects { &fault.victims_with_projects } else { &fault.victims };
    culprit.into_iter().chain(fault.suspects.iter().chain(victims).cloned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allocations_id_leaves_out_the_departures_of_its_namesakes() {
        let (tenant, some) = (|| "train".to_owned(), |id: &str| Some(id.to_owned()));
        let run = |id| Run { tenant: tenant(), allocation: some(id), ..Run::default() };
        let left = |id| Departed { tenant: tenant(), allocation: some(id), ..Departed::default() };
        let history = History {
            faults: Vec::new(),
            departures: ["aaaaaaaa-1", "bbbbbbbb-2", "cccccccc-3"].map(left).into(),
            runs: ["aaaaaaaa-1", "bbbbbbbb-2"].map(run).into(),
        };
        assert_eq!(of_tenant(history.clone(), "bbbbbbbb").departures, [left("bbbbbbbb-2")]);
        // The journal has forgotten this one's run.
        assert_eq!(of_tenant(history.clone(), "cccccccc").departures, [left("cccccccc-3")]);
        assert_eq!(of_tenant(history.clone(), "train").departures, history.departures);
    }
}
