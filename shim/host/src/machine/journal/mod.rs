//! The record of each run of a workload, for `history`. It listens to what shims and the daemon say
//! to each other, and no decision depends on it.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use mps_shim_protocol::host::{Admission, Directive, Notice, shortened};
use mps_shim_protocol::status::host::Run;

use super::facts::{Applicant, ShimId, Time, seconds};
use super::stored::StoredRun;

const ENDED_RUNS_KEPT: usize = 1000;
const REASONS_KEPT: usize = 4;
const NO_WORD: &str = "its shim left without a word: it was killed, or is of an earlier release";
const NOT_BACK: &str = "unknown: its shim has not been seen since the daemon restarted";
const UNSEEN_START: &str =
    "it started while no daemon kept a record, so its start is that of its shim";

#[derive(Default)]
pub struct Journal {
    shims: BTreeMap<ShimId, Registered>,
    /// The oldest first. A run that was open when the last daemon ended is here until its shim is back.
    ended: VecDeque<StoredRun>,
}

struct Registered {
    instance: String,
    /// What all of its runs have in common.
    blank: Run,
    born: Time,
    open: Option<Run>,
}

impl Journal {
    pub fn new(stored: Vec<StoredRun>) -> Self {
        Self { shims: BTreeMap::new(), ended: stored.into() }
    }

    pub fn register(&mut self, shim: ShimId, tenant: &Applicant, gpu: &str, born: Time) {
        let blank = Run {
            tenant: tenant.name.name.clone(),
            project: tenant.name.project.clone(),
            id: tenant.id.clone(),
            allocation: tenant.allocation.clone(),
            gpu: gpu.into(),
            budget_bytes: tenant.share.budget_bytes,
            ..Run::default()
        };
        let instance = tenant.instance.clone();
        let is_its = |it: &StoredRun| it.open_for.as_ref() == Some(&instance) && it.run.gpu == gpu;
        let resumed = self.ended.iter().position(is_its).and_then(|it| self.ended.remove(it));
        self.shims
            .insert(shim, Registered { instance, blank, born, open: resumed.map(|it| it.run) });
    }

    pub fn unregister(&mut self, shim: ShimId, now: Time) {
        if let Some(run) = self.open_run(shim) {
            run.ended_by = Some(match run.ended_by.take() {
                Some(cause) => format!("{cause}; then {NO_WORD}"),
                None => NO_WORD.into(),
            });
        }
        self.close(shim, now);
        self.shims.remove(&shim);
    }

    pub fn heard(&mut self, shim: ShimId, notice: &Notice, now: Time) {
        match notice {
            Notice::Starting => {
                // A shim of an earlier release restarts its workload and tells of no end.
                if self.open_run(shim).is_some_and(|run| run.started_unix_seconds.is_some()) {
                    self.close(shim, now);
                }
                self.begin(shim, now);
            }
            Notice::Running { .. } => {
                let Some(Registered { blank, born, open, .. }) = self.shims.get_mut(&shim) else {
                    return;
                };
                let run = open.get_or_insert_with(|| Run {
                    asked_unix_seconds: unix_seconds(*born),
                    waited_for: vec![UNSEEN_START.into()],
                    started_unix_seconds: Some(unix_seconds(*born)),
                    ..blank.clone()
                });
                end_wait(run, now);
                run.started_unix_seconds.get_or_insert(unix_seconds(now));
            }
            Notice::Withdrawn => {
                let cause = || "it no longer needed this GPU".into();
                self.open_run(shim).map(|run| run.ended_by.get_or_insert_with(cause));
                self.close(shim, now);
            }
            Notice::Stopping { cause } => {
                self.open_run(shim).map(|run| run.ended_by.get_or_insert(shortened(cause)));
            }
            Notice::Ended { status, failure } => {
                let Some(run) = self.open_run(shim) else { return };
                run.exit_status = Some(*status);
                let has_started = run.started_unix_seconds.is_some();
                let usual = if has_started { "unknown" } else { "it was stopped while it waited" };
                let cause = failure.as_deref().map(shortened).or(run.ended_by.take());
                run.ended_by = Some(cause.unwrap_or_else(|| usual.into()));
                self.close(shim, now);
            }
            _ => {}
        }
    }

    pub fn said(&mut self, shim: ShimId, directive: &Directive, now: Time) {
        // A shim that pauses before a restart has not asked yet, but its stop belongs on record.
        if let Directive::Stop { .. } = directive {
            self.begin(shim, now);
        }
        let Some(run) = self.open_run(shim) else { return };
        match directive {
            Directive::Admission(Admission::Wait { reason } | Admission::Cordoned { reason })
                if !run.waited_for.contains(reason) =>
            {
                run.waited_for.truncate(REASONS_KEPT - 1);
                run.waited_for.push(reason.clone());
            }
            Directive::Admission(Admission::Granted { terms: Some(terms), .. }) => {
                run.budget_bytes = terms.budget_bytes;
            }
            Directive::Stop { reason } => _ = run.ended_by.get_or_insert(reason.clone()),
            _ => {}
        }
    }

    pub fn note_memory(&mut self, shim: ShimId, bytes: u64) {
        if let Some(run) = self.open_run(shim) {
            run.peak_memory_bytes = run.peak_memory_bytes.max(bytes);
        }
    }

    /// Opens a run, unless one is open.
    fn begin(&mut self, shim: ShimId, now: Time) {
        if let Some(Registered { blank, open: open @ None, .. }) = self.shims.get_mut(&shim) {
            *open = Some(Run { asked_unix_seconds: unix_seconds(now), ..blank.clone() });
        }
    }

    fn open_run(&mut self, shim: ShimId) -> Option<&mut Run> {
        self.shims.get_mut(&shim)?.open.as_mut()
    }

    fn close(&mut self, shim: ShimId, now: Time) {
        let Some(mut run) = self.shims.get_mut(&shim).and_then(|it| it.open.take()) else { return };
        run.ended_unix_seconds = Some(unix_seconds(now));
        end_wait(&mut run, now);
        self.ended.push_back(StoredRun { run, open_for: None });
        while self.ended.len() > ENDED_RUNS_KEPT {
            self.forget_one();
        }
    }

    /// Drops the oldest run of the name that has the most, so that one tenant's crash loop does not
    /// push out everybody else's runs.
    fn forget_one(&mut self) {
        let mut by_name = BTreeMap::new();
        for (position, StoredRun { run, .. }) in self.ended.iter().enumerate() {
            by_name.entry((&run.tenant, &run.project)).or_insert((0, Reverse(position))).0 += 1;
        }
        if let Some((_, Reverse(oldest))) = by_name.into_values().max() {
            self.ended.remove(oldest);
        }
    }

    fn open_runs(&self) -> impl Iterator<Item = StoredRun> {
        self.shims.values().filter_map(|shim| {
            Some(StoredRun { run: shim.open.clone()?, open_for: Some(shim.instance.clone()) })
        })
    }

    pub fn stored(&self) -> Vec<StoredRun> {
        self.ended.iter().cloned().chain(self.open_runs()).collect()
    }

    /// In the order in which they asked to start.
    pub fn runs(&self) -> Vec<Run> {
        let ended = self.ended.iter().cloned().map(|StoredRun { run, open_for }| match open_for {
            Some(_) => Run { ended_by: run.ended_by.or(Some(NOT_BACK.into())), ..run },
            None => run,
        });
        let mut runs: Vec<_> = ended.chain(self.open_runs().map(|it| it.run)).collect();
        runs.sort_by(|one, other| one.asked_unix_seconds.total_cmp(&other.asked_unix_seconds));
        runs
    }
}

fn end_wait(run: &mut Run, now: Time) {
    if run.started_unix_seconds.is_none() {
        let millis = ((unix_seconds(now) - run.asked_unix_seconds).max(0.0) * 1e3).round();
        run.waited_seconds = Some(millis / 1e3);
    }
}

fn unix_seconds(time: Time) -> f64 {
    seconds(Time::ZERO, time)
}
