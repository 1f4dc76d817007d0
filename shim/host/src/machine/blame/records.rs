//! Each tenant's record of blame, and its isolation or refusal.
//!
//! A record's key is `project/name` for a service of a Compose project, and otherwise the name. An
//! operator's order for a bare name covers that name in every project.

use std::time::{Duration, UNIX_EPOCH};

use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::RestrictedTenant;
use mps_shim_protocol::status::host::{Culprit, Restriction};
use tracing::warn;

use super::Blame;
use crate::machine::facts::{
    Restricted, TenantName, Time, cell_directory, isolation_cell, tenant_name,
};
use crate::machine::stored::Record;
use crate::options::OnCulprit;

const MOST_RECORDS: usize = 256;
const CONTAINERS_KEPT: usize = 32;
/// A tenant that is blamed twice within this time is restricted.
const SECOND_STRIKE: Duration = Duration::from_secs(600);
const EMPTY_NAME: &str = "the name is empty; `mps-shim ps` has the tenants' names";

impl Blame {
    /// The keys of the records that cover a tenant, its own first.
    fn keys_of(&self, name: &TenantName) -> impl Iterator<Item = String> + use<> {
        let own = Some(name.to_string()).filter(|key| self.records.contains_key(key));
        let covers_projects = self.records.get(&name.name).is_some_and(|it| !it.spares_projects);
        own.into_iter()
            .chain((name.project.is_some() && covers_projects).then(|| name.name.clone()))
    }

    /// A refusal counts for more than an isolation.
    pub fn restriction(&self, name: &TenantName) -> Option<Restricted> {
        let all = self.keys_of(name).filter_map(|key| restricted(&key, &self.records[&key]));
        all.min_by_key(|it| it.how != Restriction::Refused)
    }

    pub fn faults_of(&self, name: &TenantName) -> u64 {
        self.keys_of(name).map(|key| self.records[&key].faults).sum()
    }

    /// Finds or creates a record. At the limit, a new record replaces the unrestricted one that was
    /// blamed longest ago.
    fn record_for(&mut self, key: &str, new: Record) -> Option<&mut Record> {
        if self.records.len() >= MOST_RECORDS && !self.records.contains_key(key) {
            self.records.remove(&self.oldest_unrestricted()?);
        }
        Some(self.records.entry(key.into()).or_insert(new))
    }

    fn oldest_unrestricted(&self) -> Option<String> {
        let unrestricted = self.records.iter().filter(|(_, record)| record.restriction.is_none());
        unrestricted.min_by_key(|(_, record)| record.latest.last()).map(|(key, _)| key.clone())
    }

    pub(super) fn strike(&mut self, name: &TenantName, time: Time, gpu: &str, rule: OnCulprit) {
        let (tenant, project) = (name.to_string(), name.project.clone());
        let new = Record { spares_projects: project.is_none(), project, ..Record::default() };
        let Some(record) = self.record_for(&tenant, new) else { return };
        let earlier = record.latest.pop();
        let is_second = (earlier.as_ref()).is_some_and(|&(then, _)| {
            time.as_secs() <= then.saturating_add(SECOND_STRIKE.as_secs())
        });
        record.faults += 1;
        record.latest = earlier.into_iter().chain([(time.as_secs(), gpu.into())]).collect();
        if is_second && record.restriction.is_none() {
            let consequence;
            (record.restriction, consequence) = match rule {
                OnCulprit::Report => (None, "`mps-shim tenant isolate` would spare its neighbours"),
                OnCulprit::Isolate => {
                    (Some(Restriction::Isolated), "it is isolated from its next start")
                }
                OnCulprit::Refuse => {
                    (Some(Restriction::Refused), "it is refused from its next start")
                }
            };
            warn!(tenant, "a tenant has been blamed twice in ten minutes; {consequence}");
        }
    }

    pub fn objection_to_isolating(&self, text: &str) -> Option<String> {
        let Some(key) = tenant_name(text) else { return Some(EMPTY_NAME.into()) };
        let has_room = self.records.len() < MOST_RECORDS
            || self.records.contains_key(&key)
            || self.oldest_unrestricted().is_some();
        (!has_room)
            .then(|| format!("{MOST_RECORDS} tenants are isolated or refused; release one first"))
    }

    pub fn isolate(&mut self, text: &str) {
        let Some(key) = tenant_name(text) else { return };
        if let Some(record) = self.record_for(&key, Record::default()) {
            (record.restriction, record.spares_projects) = (Some(Restriction::Isolated), false);
        }
    }

    pub fn objection_to_releasing(&self, text: &str) -> Option<String> {
        let Some(text) = tenant_name(text) else { return Some(EMPTY_NAME.into()) };
        let bare = text.split_once('/').map(|(_, name)| name);
        let covers_projects =
            |record: &Record| record.restriction.is_some() && !record.spares_projects;
        let is_known = self.records.iter().any(|(key, record)| is_named(key, record, &text));
        // Releasing the one project would leave it restricted all the same.
        let has_project = self.records.get(&text).is_none_or(|record| record.project.is_some());
        match bare
            .filter(|&bare| has_project && self.records.get(bare).is_some_and(covers_projects))
        {
            Some(bare) => {
                Some(format!("{bare:?} is restricted in every project; {}", remedy(bare)))
            }
            None if is_known => None,
            None => Some(format!(
                "no tenant {text:?} is blamed, isolated or refused; see `mps-shim ps`"
            )),
        }
    }

    pub fn release(&mut self, text: &str) {
        let Some(text) = tenant_name(text) else { return };
        self.records.retain(|key, record| !is_named(key, record, &text));
    }

    /// Notes the containers of tenants that have a record, for [`Self::restricted_tenants`].
    pub fn remember_containers<'a>(
        &mut self,
        all: impl Iterator<Item = (&'a TenantName, &'a str)>,
    ) {
        for (name, id) in all {
            for key in self.keys_of(name) {
                let Some(Record { containers, project, .. }) = self.records.get_mut(&key) else {
                    continue;
                };
                // A key from an operator's order may contain a slash. Only a matching tenant shows
                // that the slash separates a project from a name.
                if key != name.name {
                    project.clone_from(&name.project);
                }
                if !containers.iter().any(|known| known == id) {
                    containers.drain(..containers.len().saturating_sub(CONTAINERS_KEPT - 1));
                    containers.push(id.into());
                }
            }
        }
    }

    pub fn restricted_tenants(&self) -> Vec<RestrictedTenant> {
        let describe = |(key, record): (&String, &Record)| {
            let Restricted { how, cell, reason, .. } = restricted(key, record)?;
            Some(RestrictedTenant {
                name: bare_name(key, record).into(),
                project: record.project.clone(),
                containers: record.containers.clone(),
                cell_directory: (how == Restriction::Isolated).then(|| cell_directory(&cell)),
                reason,
            })
        };
        self.records.iter().filter_map(describe).collect()
    }

    pub fn culprits(&self) -> Vec<Culprit> {
        let describe = |(key, record): (&String, &Record)| Culprit {
            name: bare_name(key, record).into(),
            project: record.project.clone(),
            faults_blamed: record.faults,
            last_fault_unix_seconds: record.latest.last().map(|(seconds, _)| *seconds as f64),
            last_fault_gpu: record.latest.last().map(|(_, gpu)| Gpu(gpu.clone())),
            restriction: record.restriction,
        };
        self.records.iter().map(describe).collect()
    }
}

fn bare_name<'a>(key: &'a str, record: &Record) -> &'a str {
    let name = record.project.as_ref().and_then(|it| key.strip_prefix(it)?.strip_prefix('/'));
    name.unwrap_or(key)
}

fn is_named(key: &str, record: &Record, text: &str) -> bool {
    key == text || bare_name(key, record) == text
}

fn restricted(key: &str, record: &Record) -> Option<Restricted> {
    let (how, remedy) = (record.restriction?, remedy(key));
    let describe = |(seconds, gpu): &(u64, String)| {
        let time = UNIX_EPOCH + Duration::from_secs(u64::from(*seconds as u32));
        format!("on {gpu} at {}", humantime::format_rfc3339_seconds(time))
    };
    let latest = record.latest.iter().map(describe).collect::<Vec<_>>().join(" and ");
    let faults = match record.faults {
        1 => format!("1 fault, {latest}"),
        count => format!("{count} faults, the latest {latest}"),
    };
    let what = match (how, record.faults) {
        (Restriction::Refused, _) => format!("has caused {faults}"),
        (Restriction::Isolated, 0) => "is isolated on a server of its own".into(),
        (Restriction::Isolated, _) => format!("is isolated on a server of its own, after {faults}"),
    };
    let reason = format!("this tenant {what}; {remedy}");
    Some(Restricted { how, cell: isolation_cell(key), reason, remedy })
}

pub(super) fn remedy(key: &str) -> String {
    let quoted = shlex::try_quote(key).unwrap_or_default();
    let dashes = if key.starts_with('-') { "-- " } else { "" };
    format!("`mps-shim tenant release {dashes}{quoted}` on the host lets it back")
}
