//! The report, for people to read.

use std::time::Duration;

use clap::builder::styling::{AnsiColor, Style};
use mps_shim_console::values::Brief;
use mps_shim_mps::gpus::Card;

use crate::report::{Row, Tally};
use crate::timeline::{self, BAD, BOLD, DIM, GOOD, Painter};
use crate::{Method, NEIGHBOURS, Report, Verdict};

impl Report {
    pub fn to_text(&self, in_colour: bool) -> String {
        let painter = Painter { in_colour };
        let body = match self.method {
            Method::Witness => timeline::draw(&self.ways, painter),
            Method::Fault => harm_table(&self.ways),
        };
        let logs = self.ways.iter().filter_map(|row| {
            let (way, log) = (row.way.label(), row.shim_log.as_ref()?);
            Some(vec![format!("The shim's log where \"{way}\" was not protected:"), log.clone()])
        });
        let parts =
            [self.heading(painter), body].into_iter().chain(logs).chain([self.ending(painter)]);
        parts.map(|lines| lines.join("\n")).collect::<Vec<_>>().join("\n\n")
    }

    fn heading(&self, painter: Painter) -> Vec<String> {
        let Card { index, uuid, name, driver, .. } = &self.gpu;
        let queue = Brief(Duration::from_secs_f64(self.queue_seconds));
        let kernel = Duration::from_secs_f64(self.kernel_seconds);
        // As much of the UUID as tells one card from another.
        let uuid: String = uuid.0.chars().take("GPU-12345678".len()).collect();
        vec![
            painter.paint(BOLD, format!("{name}, driver {driver}"))
                + &painter.paint(DIM, format!(" (GPU {index}, {uuid})")),
            format!(
                "Each victim ends with {queue} of work queued, in kernels of {kernel:?}, beside \
                 {NEIGHBOURS} neighbours."
            ),
        ]
    }

    fn ending(&self, painter: Painter) -> Vec<String> {
        let [bare, shim] = self.totals(Tally::unsafe_departures);
        let [all_bare, all_shim] = self.totals(|tally| tally.departures);
        let counts = format!(
            "{bare} of {all_bare} departures without the shim, and {shim} of {all_shim} with it."
        );
        let mut lines = vec![match (self.method, self.totals(|tally| tally.hurt)) {
            (Method::Fault, _) => format!("Neighbours were hurt by {counts}"),
            (Method::Witness, [0, 0]) => format!("Exposed: {counts} No neighbour was hurt."),
            (Method::Witness, _) => format!("Exposed: {counts} A NEIGHBOUR WAS HURT."),
        }];
        let action = self.health.recovery_action.as_deref().unwrap_or("could not be read");
        match (&self.health.kernel_log_unread, self.health.new_xids.len()) {
            (None, 0) => lines.push(format!("Kernel log: no new Xid. Recovery action: {action}.")),
            (None, new) => lines.push(format!("Kernel log: {new} new Xid. Recovery action: {action}.")),
            (Some(reason), _) => lines.extend([
                format!("Kernel log: could not be read, so look for Xids yourself. Recovery action: {action}."),
                painter.paint(DIM, format!("  ({reason})")),
            ]),
        }
        let warning = Style::new().fg_color(Some(AnsiColor::Yellow.into()));
        let (style, verdict, advice) = match self.verdict {
            Verdict::Protected => (GOOD, "protected", ""),
            Verdict::Incomplete => (warning, "incomplete", ". The drill was cut short."),
            Verdict::Unprotected => {
                (BAD, "unprotected", ". Do not rely on the shim with this driver and this load.")
            }
            Verdict::Inconclusive | Verdict::Skipped => (
                warning,
                "inconclusive",
                match self.method {
                    _ if all_bare == 0 => ". No departure without the shim was tried.",
                    Method::Witness => ". No control was exposed; try a longer --queue.",
                    Method::Fault => {
                        ". The control hurt nobody; try more --control-rounds or a longer --queue."
                    }
                },
            ),
        };
        lines.push(painter.paint(style.bold(), format!("Verdict: {verdict}")) + advice);
        lines
    }
}

fn harm_table(rows: &[Row]) -> Vec<String> {
    let cells = |tally: &Tally| {
        let hurt = format!("{} of {}", tally.hurt, tally.departures);
        let median =
            tally.median_seconds.map_or("-".into(), |time| format!("{:.0} ms", time * 1e3));
        format!("{hurt:>10} {median:>9}")
    };
    let line = |row: &Row| {
        let note = match row.verdict {
            Verdict::Inconclusive => "  the control hurt nobody",
            Verdict::Unprotected => "  NOT PROTECTED",
            Verdict::Protected | Verdict::Incomplete | Verdict::Skipped => "",
        };
        let found = match &row.skipped {
            Some(reason) => format!("skipped: {reason}"),
            None => format!("{} {}{note}", cells(&row.without_shim), cells(&row.with_shim)),
        };
        format!("{:30} {found}", row.way.label())
    };
    let columns = format!("{:>10} {:>9}", "hurt", "median");
    let heading = [
        format!("{:30} {:>20} {:>20}", "", "Without the shim", "With the shim"),
        format!("{:30} {columns} {columns}", "How the victim ends"),
    ];
    heading.into_iter().chain(rows.iter().map(line)).collect()
}
