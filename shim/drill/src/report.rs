//! The drill's counts and its verdict.

use mps_shim_mps::gpus::Card;
use serde::Serialize;

use crate::{Health, Method, NEIGHBOURS, Plan, Way};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Departures without the shim were exposed or hurt a neighbour, and none with the shim did.
    Protected,
    Unprotected,
    /// Even the departures without the shim were safe, so there was nothing to protect from.
    Inconclusive,
    /// The drill failed or was interrupted before its end.
    Incomplete,
    Skipped,
}

pub struct Departure {
    pub hurt: bool,
    /// Seconds from the signal or order that ended the victim until it and its shim had gone.
    pub took: f64,
    pub timeline: Option<Timeline>,
    /// What the victim and its shim wrote.
    pub log: String,
}

/// What the witness saw, in seconds from the signal or order that ended the victim.
#[derive(Clone, Copy)]
pub struct Timeline {
    pub work_ended: f64,
    pub released: f64,
}

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub(crate) method: Method,
    pub(crate) gpu: Card,
    pub(crate) queue_seconds: f64,
    pub(crate) kernel_seconds: f64,
    neighbours: usize,
    pub(crate) ways: Vec<Row>,
    pub(crate) health: Health,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub way: Way,
    pub verdict: Verdict,
    pub skipped: Option<String>,
    /// Why only the side without the shim was left out.
    pub control_skipped: Option<String>,
    pub without_shim: Tally,
    pub with_shim: Tally,
    /// The shim's log from the first departure that it did not protect.
    pub shim_log: Option<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Tally {
    pub departures: usize,
    pub hurt: usize,
    /// How many departures would have lost their memory while their work still ran. Only the
    /// witness can tell.
    exposed: Option<usize>,
    least_margin_seconds: Option<f64>,
    pub median_seconds: Option<f64>,
    /// The departure with the least margin.
    #[serde(skip)]
    pub closest: Option<Timeline>,
    #[serde(skip)]
    sorted_times: Vec<f64>,
}

impl Timeline {
    pub fn margin(self) -> f64 {
        self.released - self.work_ended
    }

    pub fn is_exposed(self) -> bool {
        self.margin() < 0.0
    }
}

impl Verdict {
    fn of(unsafe_without_shim: usize, unsafe_with_shim: usize) -> Self {
        match (unsafe_without_shim, unsafe_with_shim) {
            (_, 1..) => Self::Unprotected,
            (0, 0) => Self::Inconclusive,
            (1.., 0) => Self::Protected,
        }
    }
}

impl Tally {
    /// The departures that count against this side: the exposed ones, or else those that hurt.
    pub fn unsafe_departures(&self) -> usize {
        self.exposed.unwrap_or(self.hurt)
    }

    fn record(&mut self, departure: &Departure) {
        self.departures += 1;
        self.hurt += usize::from(departure.hurt);
        let times = &mut self.sorted_times;
        times.insert(times.partition_point(|&time| time < departure.took), departure.took);
        self.median_seconds = Some(times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]));
        if let Some(timeline) = departure.timeline {
            *self.exposed.get_or_insert(0) += usize::from(timeline.is_exposed());
            if self.closest.is_none_or(|closest| timeline.margin() < closest.margin()) {
                (self.closest, self.least_margin_seconds) =
                    (Some(timeline), Some(timeline.margin()));
            }
        }
    }
}

impl Row {
    pub fn new(way: Way, skipped: Option<String>, control_skipped: Option<String>) -> Self {
        let (without_shim, with_shim) = Default::default();
        let verdict = if skipped.is_some() { Verdict::Skipped } else { Verdict::Incomplete };
        Self { way, verdict, skipped, control_skipped, without_shim, with_shim, shim_log: None }
    }
}

impl Report {
    pub fn new(gpu: Card, plan: &Plan, health: Health) -> Self {
        Self {
            verdict: Verdict::Inconclusive,
            method: plan.method,
            gpu,
            queue_seconds: plan.load.queue.as_secs_f64(),
            kernel_seconds: plan.load.kernel.as_secs_f64(),
            neighbours: NEIGHBOURS,
            ways: Vec::new(),
            health,
        }
    }

    pub(crate) fn ways_to_try(&self) -> Vec<Way> {
        self.ways.iter().filter(|row| row.skipped.is_none()).map(|row| row.way).collect()
    }

    pub(crate) fn record(&mut self, way: Way, protected: bool, departure: Departure) {
        let Some(row) = self.ways.iter_mut().find(|row| row.way == way) else { return };
        if self.method == Method::Witness {
            row.without_shim.exposed.get_or_insert(0);
            row.with_shim.exposed.get_or_insert(0);
        }
        if protected {
            row.with_shim.record(&departure);
            row.verdict = Verdict::of(
                row.without_shim.unsafe_departures(),
                row.with_shim.unsafe_departures(),
            );
        } else {
            row.without_shim.record(&departure);
        }
        if row.verdict == Verdict::Unprotected {
            row.shim_log.get_or_insert(departure.log);
        }
        let [without, with] = self.totals(Tally::unsafe_departures);
        self.verdict = Verdict::of(without, with);
    }

    /// The sums over all ways: first without the shim, then with it.
    pub(crate) fn totals(&self, count: fn(&Tally) -> usize) -> [usize; 2] {
        let add = |[without, with]: [usize; 2], row: &Row| {
            [without + count(&row.without_shim), with + count(&row.with_shim)]
        };
        self.ways.iter().fold([0, 0], add)
    }

    /// What is left to show of a drill that was cut short, if anything.
    pub fn cut_short(mut self) -> Option<Self> {
        if self.verdict != Verdict::Unprotected {
            self.verdict = Verdict::Incomplete;
        }
        (self.totals(|tally| tally.departures) != [0, 0]).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use mps_shim_protocol::Gpu;

    use super::*;
    use crate::Load;

    /// Each departure is a way, whether it had the shim, and its margin. A negative one hurts, in
    /// a drill that faults.
    fn report(method: Method, departures: &[(Way, bool, f64)]) -> Report {
        let card = Card {
            mig: None,
            index: 0,
            uuid: Gpu("GPU-51a00000-0000-4000-8000-000000000000".into()),
            name: "NVIDIA RTX PRO 6000 Blackwell Server Edition".into(),
            driver: "580.178.04".into(),
        };
        let load = Load::new(None, None).unwrap();
        let plan = Plan { method, ways: Vec::new(), rounds: 1, control_rounds: 1, load };
        let mut report = Report::new(card, &plan, Health::default());
        report.ways.extend([Way::ContainerFork, Way::Exit].map(|way| Row::new(way, None, None)));
        for &(way, protected, margin) in departures {
            let timeline = Timeline { work_ended: 0.2, released: 0.2 + margin };
            let timeline = (method == Method::Witness).then_some(timeline);
            let hurt = method == Method::Fault && margin < 0.0;
            report.record(
                way,
                protected,
                Departure { hurt, took: margin, timeline, log: "why".into() },
            );
        }
        report
    }

    #[test]
    fn protection_is_claimed_only_beside_a_control_that_was_unsafe() {
        let shown = [(Way::ContainerFork, false, -0.2), (Way::ContainerFork, true, 0.02)];
        let harmless = [(Way::Exit, false, 0.1), (Way::Exit, true, 0.1)];
        for method in [Method::Witness, Method::Fault] {
            let verdict = |parts: &[&[_]]| report(method, &parts.concat()).verdict;
            assert_eq!(verdict(&[]), Verdict::Inconclusive);
            assert_eq!(verdict(&[&harmless]), Verdict::Inconclusive);
            assert_eq!(verdict(&[&shown, &[(Way::Exit, true, -0.001)]]), Verdict::Unprotected);
            assert_eq!(report(method, &shown).cut_short().unwrap().verdict, Verdict::Incomplete);

            let mixed = report(method, &[shown, harmless].concat());
            assert_eq!(
                (mixed.verdict, mixed.ways[1].verdict),
                (Verdict::Protected, Verdict::Inconclusive)
            );
            let table = mixed.to_text(false);
            assert_eq!(table.matches("the control").count(), 1, "{table}");
        }
    }

    #[test]
    fn the_median_is_the_middle_of_the_times_and_the_margin_their_least() {
        let times = [4.0, 0.5, 1.0, 2.0].map(|time| (Way::Exit, true, time));
        let tally = |times| report(Method::Witness, times).ways.remove(1).with_shim;
        assert_eq!(tally(&times[..3]).median_seconds, Some(1.0));
        assert_eq!(tally(&times).median_seconds, Some(1.5));
        assert!((tally(&times).least_margin_seconds.unwrap() - 0.5).abs() < 1e-9);
    }

    #[test]
    fn the_largest_drill_fits_in_a_hundred_columns() {
        let departures = [(Way::ContainerFork, false, -0.2), (Way::ContainerFork, true, 10.0)];
        let text = report(Method::Witness, &departures.repeat(10_000)).to_text(false);
        assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    }
}
