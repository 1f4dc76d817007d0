//! The drill's counts, its verdict, and the table that shows them.

use std::fmt;
use std::time::Duration;

use mps_shim_console::values::Brief;
use mps_shim_mps::gpus::Card;
use serde::Serialize;

use super::Way;
use super::stage::{Departure, NEIGHBOURS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The control hurt neighbours, and no departure under the shim did.
    Protected,
    Unprotected,
    /// The control hurt nobody, so there was nothing to protect from.
    Inconclusive,
    /// The drill failed or was interrupted before its end.
    Incomplete,
    Skipped,
}

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    gpu: Card,
    queue_seconds: f64,
    neighbours: usize,
    ways: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    way: Way,
    verdict: Verdict,
    skipped: Option<String>,
    without_shim: Tally,
    with_shim: Tally,
    /// The shim's log from the first departure that hurt in spite of it.
    shim_log: Option<String>,
}

#[derive(Default, Serialize)]
struct Tally {
    departures: usize,
    hurt: usize,
    median_seconds: Option<f64>,
    #[serde(skip)]
    sorted_times: Vec<Duration>,
}

impl Verdict {
    fn of(hurt_without_shim: usize, hurt_with_shim: usize) -> Self {
        match (hurt_without_shim, hurt_with_shim) {
            (_, 1..) => Self::Unprotected,
            (0, 0) => Self::Inconclusive,
            (1.., 0) => Self::Protected,
        }
    }
}

impl Row {
    pub fn new(way: Way, skipped: Option<String>) -> Self {
        let (without_shim, with_shim) = Default::default();
        let verdict = if skipped.is_some() { Verdict::Skipped } else { Verdict::Incomplete };
        Self { way, verdict, skipped, without_shim, with_shim, shim_log: None }
    }

    pub fn record(&mut self, protected: bool, Departure { hurt, took, log }: Departure) {
        let tally = if protected { &mut self.with_shim } else { &mut self.without_shim };
        tally.departures += 1;
        tally.hurt += usize::from(hurt);
        let times = &mut tally.sorted_times;
        times.insert(times.partition_point(|&time| time < took), took);
        let middle = times[(times.len() - 1) / 2] + times[times.len() / 2];
        tally.median_seconds = Some(middle.as_secs_f64() / 2.0);
        if protected && hurt {
            self.shim_log.get_or_insert(log);
        }
        if protected {
            self.verdict = Verdict::of(self.without_shim.hurt, self.with_shim.hurt);
        }
    }
}

impl Report {
    pub fn new(gpu: Card, queue: Duration, ways: Vec<Row>) -> Self {
        let verdict = Verdict::of(
            ways.iter().map(|row| row.without_shim.hurt).sum(),
            ways.iter().map(|row| row.with_shim.hurt).sum(),
        );
        Self { verdict, gpu, queue_seconds: queue.as_secs_f64(), neighbours: NEIGHBOURS, ways }
    }

    /// What is left to show of a drill that was cut short, if anything.
    pub fn cut_short(mut self) -> Option<Self> {
        if self.verdict != Verdict::Unprotected {
            self.verdict = Verdict::Incomplete;
        }
        let played = |row: &Row| row.without_shim.departures + row.with_shim.departures > 0;
        self.ways.iter().any(played).then_some(self)
    }

    fn total(&self, side: fn(&Row) -> &Tally) -> String {
        let sum = |count: fn(&Tally) -> usize| self.ways.iter().map(side).map(count).sum::<usize>();
        format!("{} of {}", sum(|tally| tally.hurt), sum(|tally| tally.departures))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hurt = format!("{} of {}", self.hurt, self.departures);
        let median = self.median_seconds.map_or("-".into(), |time| format!("{:.0} ms", time * 1e3));
        write!(f, "{hurt:>10} {median:>9}")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Card { index, uuid, name, driver } = &self.gpu;
        let queue = Brief(Duration::from_secs_f64(self.queue_seconds));
        writeln!(f, "{name}, driver {driver} (GPU {index}, {uuid})")?;
        writeln!(
            f,
            "Each victim ends with {queue} of work queued, beside {NEIGHBOURS} neighbours.\n"
        )?;
        writeln!(f, "{:30} {:>20} {:>20}", "", "Without the shim", "With the shim")?;
        let columns = format!("{:>10} {:>9}", "hurt", "median");
        writeln!(f, "{:30} {columns} {columns}", "How the victim ends")?;
        for row in &self.ways {
            write!(f, "{:30} ", row.way.label())?;
            let note = match row.verdict {
                Verdict::Inconclusive => "  the control hurt nobody",
                Verdict::Unprotected => "  NOT PROTECTED",
                Verdict::Protected | Verdict::Incomplete | Verdict::Skipped => "",
            };
            match &row.skipped {
                Some(reason) => writeln!(f, "skipped: {reason}")?,
                None => writeln!(f, "{} {}{note}", row.without_shim, row.with_shim)?,
            }
        }
        for (way, log) in self.ways.iter().filter_map(|row| Some((row.way, row.shim_log.as_ref()?)))
        {
            writeln!(f, "\nThe shim's log where \"{}\" hurt neighbours:\n{log}", way.label())?;
        }

        let (without, with) =
            (self.total(|row| &row.without_shim), self.total(|row| &row.with_shim));
        writeln!(
            f,
            "\nNeighbours were hurt by {without} departures without the shim, and {with} with it."
        )?;
        f.write_str(match self.verdict {
            Verdict::Protected => "Verdict: protected",
 Verdict::Incomplete => "Verdict: incomplete. The drill was cut short.",
            Verdict::Unprotected => "Verdict: unprotected. Do not rely on the shim with this driver and queue.",
            Verdict::Inconclusive | Verdict::Skipped => {
                "Verdict: inconclusive. The control hurt nobody; try more --control-rounds or a longer --queue."
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use mps_shim_protocol::Gpu;

    use super::*;

    fn row(way: Way, departures: &[(bool, bool, u64)]) -> Row {
        let mut row = Row::new(way, None);
        for &(protected, hurt, millis) in departures {
            row.record(
                protected,
                Departure { hurt, took: Duration::from_millis(millis), log: "why".into() },
            );
        }
        row
    }

    fn report(rows: Vec<Row>) -> Report {
        let card =
            Card { index: 0, uuid: Gpu("GPU-1".into()), name: "Card".into(), driver: "1".into() };
        Report::new(card, Duration::from_millis(200), rows)
    }

    #[test]
    fn protection_is_claimed_only_beside_a_control_that_hurt() {
        let shown = || row(Way::Kill, &[(false, true, 1), (true, false, 1)]);
        let harmless = || row(Way::Exit, &[(false, false, 1), (true, false, 1)]);
        let hurt = || row(Way::Stop, &[(false, false, 1), (true, true, 1)]);
        assert_eq!(report(vec![harmless()]).verdict, Verdict::Inconclusive);
        assert_eq!(
            report(vec![Row::new(Way::Container, Some("no".into()))]).verdict,
            Verdict::Inconclusive
        );
        assert_eq!(report(vec![shown(), hurt()]).verdict, Verdict::Unprotected);

        assert_eq!(report(vec![shown()]).cut_short().unwrap().verdict, Verdict::Incomplete);

        let mixed = report(vec![shown(), harmless()]);
        assert_eq!(mixed.verdict, Verdict::Protected);
        let table = mixed.to_string();
        let marked: Vec<_> = table.lines().filter(|line| line.contains("hurt nobody")).collect();
        assert!(matches!(marked[..], [line] if line.starts_with("exit(0)")), "{table}");
    }

    #[test]
    fn the_median_is_the_middle_of_the_times() {
        let times = [900, 100, 200, 300].map(|millis| (true, false, millis));
        assert_eq!(row(Way::Kill, &times[..3]).with_shim.median_seconds, Some(0.2));
        assert_eq!(row(Way::Kill, &times).with_shim.median_seconds, Some(0.25));
    }
}
