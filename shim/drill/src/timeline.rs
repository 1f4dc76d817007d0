//! Draws, for each way and side, the departure that came closest to harm.

use std::fmt::Display;

use clap::builder::styling::{AnsiColor, Color, Style};

use crate::Verdict;
use crate::report::{Row, Tally, Timeline};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = Style::new().fg_color(Some(Color::Ansi(AnsiColor::Green)));
pub const BAD: Style = Style::new().fg_color(Some(Color::Ansi(AnsiColor::Red)));

const LABEL: usize = 20;
const SIDE: usize = 9;
/// The width of a timeline, after the column that marks the signal or order that ended the victim.
const CELLS: usize = 40;

#[derive(Clone, Copy)]
pub struct Painter {
    pub in_colour: bool,
}

impl Painter {
    pub fn paint(self, style: Style, text: impl Display) -> String {
        if self.in_colour { format!("{style}{text}{style:#}") } else { text.to_string() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Blow,
    Work,
    ExposedWork,
    Idle,
    Release,
    Blank,
}

impl Mark {
    fn draw(self, count: usize, painter: Painter) -> String {
        let (style, sign) = match self {
            Self::Blow => (DIM, "│"),
            Self::Work => (GOOD, "━"),
            Self::ExposedWork => (BAD, "x"),
            Self::Idle => (DIM, "·"),
            Self::Release => (BOLD, "●"),
            Self::Blank => return " ".repeat(count),
        };
        painter.paint(style, sign.repeat(count))
    }
}

pub fn draw(rows: &[Row], painter: Painter) -> Vec<String> {
    let tallies = rows.iter().flat_map(|row| [&row.without_shim, &row.with_shim]);
    let ends =
        tallies.filter_map(|tally| tally.closest).map(|one| one.released.max(one.work_ended));
    let span = round_up(ends.fold(0.0, f64::max));
    let axis = format!(
        "0{:>half$}{:>half$}",
        milliseconds(span / 2.0),
        milliseconds(span),
        half = CELLS / 2
    );
    let heading = format!(
        "{:1$}{axis}{2:>15}{3:>14}",
        "How the victim ends",
        LABEL + SIDE,
        "exposed",
        "least margin"
    );
    let mut lines = vec![painter.paint(BOLD, heading)];
    for row in rows {
        let (first, second) = row.way.label().split_once(", ").unwrap_or((row.way.label(), ""));
        let second = if second.is_empty() { String::new() } else { format!("+ {second}") };
        if let Some(reason) = &row.skipped {
            let note = painter.paint(DIM, format!("skipped: {reason}"));
            lines.push(format!("{first:LABEL$}{note}"));
            lines.extend(Some(second).filter(|second| !second.is_empty()));
            continue;
        }
        let control = match &row.control_skipped {
            Some(reason) => painter.paint(DIM, format!("skipped: {reason}")),
            None => side(&row.without_shim, span, painter),
        };
        lines.push(format!(
            "{first:LABEL$}{}{control}",
            painter.paint(DIM, format!("{:SIDE$}", "no shim"))
        ));
        lines.push(format!(
            "{second:LABEL$}{:SIDE$}{}",
            "shim",
            side(&row.with_shim, span, painter)
        ));
        if row.verdict == Verdict::Inconclusive && row.without_shim.departures > 0 {
            lines.push(format!(
                "{:LABEL$}the control was not exposed, so this way proves nothing",
                ""
            ));
        }
    }
    let key = [
        (Mark::Blow, 1, "the blow"),
        (Mark::Work, 3, "GPU work"),
        (Mark::Release, 1, "its memory is released"),
        (Mark::ExposedWork, 3, "exposed: work that would fault the GPU"),
    ];
    let key = key.map(|(mark, count, meaning)| format!("{} {meaning}", mark.draw(count, painter)));
    lines.extend([String::new(), key.join("   ")]);
    lines
}

fn side(tally: &Tally, span: f64, painter: Painter) -> String {
    let Some(closest) = tally.closest else { return painter.paint(DIM, "not tried") };
    let marks = marks(closest, span);
    let bar: String = marks.chunk_by(Mark::eq).map(|run| run[0].draw(run.len(), painter)).collect();
    let count = format!("{} of {}", tally.unsafe_departures(), tally.departures);
    let margin = format!("{:+.0} ms", closest.margin() * 1e3);
    let style = if closest.is_exposed() { BAD } else { GOOD };
    bar + &painter.paint(style, format!("{count:>15}{margin:>14}"))
}

/// Lays out one timeline. The end of the work and the release keep their order, however close they
/// are.
fn marks(timeline: Timeline, span: f64) -> Vec<Mark> {
    let cell = |time: f64| ((time / span * CELLS as f64) as usize + 1).min(CELLS);
    let (mut work_end, mut release) = (cell(timeline.work_ended), cell(timeline.released));
    if timeline.is_exposed() {
        release = release.min(CELLS - 1);
        work_end = work_end.max(release + 1);
    }
    let mark = |index| match index {
        0 => Mark::Blow,
        _ if index == release => Mark::Release,
        _ if index < release && index <= work_end => Mark::Work,
        _ if index < release => Mark::Idle,
        _ if index <= work_end => Mark::ExposedWork,
        _ => Mark::Blank,
    };
    (0..=CELLS).map(mark).collect()
}

/// Rounds the axis up to a length whose half is a round number too.
fn round_up(seconds: f64) -> f64 {
    let milliseconds = ((seconds * 1e3) as u64 + 1).max(20);
    milliseconds.next_multiple_of(10_u64.pow(milliseconds.ilog10())) as f64 / 1e3
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.0} ms", seconds * 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_picture_agrees_with_the_margin() {
        let picture = |work_ended, released| -> String {
            let marks = marks(Timeline { work_ended, released }, 4.0).into_iter();
            marks.map(|mark| mark.draw(1, Painter { in_colour: false })).collect()
        };
        assert_eq!(picture(0.45, 0.001).trim_end(), "│●xxxx");
        assert_eq!(picture(0.25, 0.55).trim_end(), "│━━━··●");
        assert_eq!(picture(0.251, 0.252).trim_end(), "│━━●");
        assert_eq!(picture(0.252, 0.251).trim_end(), "│━━●x");
        assert!(picture(4.0, 3.999).ends_with("━●x"));
    }
}
