//! One line on a terminal. indicatif would have every shim load libm at its start.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

const WIDTH: usize = 24;

/// Erases its line when dropped.
pub struct Progress {
    began: Instant,
    total: usize,
}

impl Progress {
    pub fn start(total: usize) -> Self {
        Self { began: Instant::now(), total }
    }

    pub fn show(&self, done: usize, label: &str) {
        let (total, bar) = (self.total, "█".repeat(WIDTH * done / self.total));
        let left = (self.began.elapsed() * (total - done) as u32).checked_div(done as u32);
        let left = left.map(|left| format!(", {}s left", left.as_secs())).unwrap_or_default();
        redraw(&format!("{bar:░<WIDTH$} {done}/{total}{left}: {label}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        redraw("");
    }
}

fn redraw(line: &str) {
    if io::stderr().is_terminal() {
        // With wrapping off, a narrow terminal cuts the line and does not scroll.
        let _ = write!(io::stderr(), "\r\x1b[K\x1b[?7l{line}\x1b[?7h");
    }
}
