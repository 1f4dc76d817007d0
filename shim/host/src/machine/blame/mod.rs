//! Past faults, whom they were blamed on, and the tenants that are isolated or refused.

mod records;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::{self, Directive};
use mps_shim_protocol::status::host::Fault;
use tracing::warn;

use self::verdict::{Inquiry, Verdict};
use super::event::Action;
use super::facts::{Involved, Place, ServerFault, ServerId, TenantName, Time};
use super::stored::Record;
use super::turn::Turn;

/// How long a verdict waits, so that clients that appear in the same log lines as the fault can be
/// identified.
const LATE_IDENTITIES: Duration = Duration::from_millis(5);
/// How long a verdict waits if we lack a client's descriptors. The fault that its death causes can
/// then be logged before we see the death.
const LATE_DEATHS: Duration = Duration::from_millis(250);
const FAULTS_KEPT: usize = 100;

pub struct Blame {
    /// The tenants' records, keyed by `name` or `project/name`.
    records: BTreeMap<String, Record>,
    faults: VecDeque<Fault>,
    inquiries: Vec<Inquiry>,
    /// For each group: its faults since our start, and the last pid that a server's log named.
    tallies: BTreeMap<usize, (u64, Option<i32>)>,
}

impl Blame {
    pub fn new(records: BTreeMap<String, Record>, faults: VecDeque<Fault>) -> Self {
        Self { records, faults, inquiries: Vec::new(), tallies: BTreeMap::new() }
    }

    pub fn stored(&self) -> (BTreeMap<String, Record>, VecDeque<Fault>) {
        (self.records.clone(), self.faults.clone())
    }

    pub fn open_inquiry(&mut self, clients: &[Involved], fault: ServerFault, turn: &Turn) {
        self.count(fault.place.group, fault.named_pid);
        let attached = clients.iter().filter(|client| client.is_attached);
        self.inquiries.push(Inquiry {
            fault,
            not_before: turn.previous,
            seen: turn.now,
            gpus: None,
            attached: attached.map(|client| client.client).collect(),
        });
    }

    /// Records which GPUs the server's latest fault is on. `None` means all of the server's GPUs.
    pub fn locate_fault(&mut self, server: ServerId, gpus: Option<&BTreeSet<Gpu>>) {
        let latest = self.inquiries.iter_mut().rfind(|inquiry| inquiry.fault.server == server);
        latest.into_iter().for_each(|inquiry| inquiry.gpus = gpus.cloned());
    }

    pub fn record_server_death(&mut self, place: &Place, clients: &[Involved], turn: &Turn) {
        self.count(place.group, None);
        let attached = clients.iter().filter(|client| client.is_attached);
        let verdict = Verdict {
            culprit: None,
            cause: "the MPS server died",
            suspects: BTreeSet::new(),
            victims: verdict::names(attached),
        };
        let gpu = turn.gpu(place.group).into();
        self.record(gpu, place, turn.now, None, verdict, turn);
    }

    fn count(&mut self, group: usize, named_pid: Option<i32>) {
        let (faults, last_named) = self.tallies.entry(group).or_default();
        (*faults, *last_named) = (*faults + 1, named_pid.or(*last_named));
    }

    /// Judges each fault whose evidence has had time to come in. Gives whether it judged any.
    pub fn settle(
        &mut self,
        involved: impl Fn(ServerId) -> Vec<Involved>,
        turn: &mut Turn,
    ) -> bool {
        let open = self.inquiries.len();
        for inquiry in mem::take(&mut self.inquiries) {
            let clients = involved(inquiry.fault.server);
            let are_all_held = inquiry.present(&clients).all(|client| client.has_descriptors);
            let due = inquiry.seen + if are_all_held { LATE_IDENTITIES } else { LATE_DEATHS };
            if turn.now >= due {
                self.judge(&inquiry, &clients, turn);
            } else {
                turn.wake_at(due);
                self.inquiries.push(inquiry);
            }
        }
        self.inquiries.len() < open
    }

    fn judge(&mut self, inquiry: &Inquiry, clients: &[Involved], turn: &mut Turn) {
        let verdict = inquiry.verdict(clients);
        let present = inquiry.present(clients).filter_map(|client| client.tenant.as_ref());
        let told: BTreeSet<_> = present.chain(&verdict.culprit).map(|(id, _)| *id).collect();
        for (id, shim) in told.into_iter().filter_map(|id| Some((id, id.shim()?))) {
            let blame = match &verdict.culprit {
                Some((culprit, _)) if *culprit == id => host::Blame::You,
                Some((_, name)) => host::Blame::Tenant(name.to_string()),
                None => host::Blame::Unknown,
            };
            turn.act(Action::Tell(shim, Directive::Blame(blame)));
        }
        let ServerFault { place, named_pid, .. } = &inquiry.fault;
        let gpu = inquiry.gpus.iter().flatten().next().map_or(turn.gpu(place.group), |it| &it.0);
        self.record(gpu.into(), place, inquiry.seen, *named_pid, verdict, turn);
    }

    fn record(
        &mut self,
        gpu: String,
        place: &Place,
        time: Time,
        blamed_pid: Option<i32>,
        verdict: Verdict,
        turn: &Turn,
    ) {
        let shown =
            |names: &BTreeSet<TenantName>| Vec::from_iter(names.iter().map(|it| it.to_string()));
        let (name, cause, cell) = (verdict.culprit.map(|it| it.1), verdict.cause, &place.cell);
        let (victims, suspects) = (shown(&verdict.victims), shown(&verdict.suspects));
        let culprit = name.as_ref().map_or("unknown".into(), TenantName::to_string);
        warn!(gpu, cell, culprit, cause, blamed_pid, ?suspects, ?victims, "a server has faulted");
        name.iter().for_each(|name| self.strike(name, time, &gpu, turn.rules.on_culprit));

        let has_projects = verdict.victims.iter().any(|victim| victim.project.is_some());
        let bare_victims: BTreeSet<_> = verdict.victims.into_iter().map(|it| it.name).collect();
        self.faults.drain(..self.faults.len().saturating_sub(FAULTS_KEPT - 1));
        self.faults.push_back(Fault {
            unix_seconds: time.as_secs_f64(),
            gpu,
            cell: cell.clone(),
            project: name.as_ref().and_then(|name| name.project.clone()),
            culprit: name.map(|name| name.name),
            cause: cause.into(),
            suspects,
            victims: bare_victims.into_iter().collect(),
            victims_with_projects: if has_projects { victims } else { Vec::new() },
        });
    }

    pub fn has_inquiries(&self) -> bool {
        !self.inquiries.is_empty()
    }

    pub fn is_inquiring(&self, group: usize) -> bool {
        self.inquiries.iter().any(|inquiry| inquiry.fault.place.group == group)
    }

    /// The group's faults since our start, and the last pid that a server's log named.
    pub fn tally(&self, group: usize) -> (u64, Option<i32>) {
        self.tallies.get(&group).copied().unwrap_or_default()
    }

    pub fn faults(&self) -> Vec<Fault> {
        self.faults.iter().cloned().collect()
    }
}
