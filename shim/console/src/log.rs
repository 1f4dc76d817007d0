//! The log on standard error. From the first line that might block, a thread writes it, so that a
//! reader who stops reading stalls nothing.
//!
//! Text from a user or a workload goes in a string field, which both formats quote and escape.

use std::io::{self, IoSlice, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;
use std::{fmt, thread};

use clap::ValueEnum;
use rustix::io::{ReadWriteFlags, pwritev2};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::registry::LookupSpan;

use crate::values::choice;

const BACKLOG_LINES: usize = 512;
const LAST_FLUSH: Duration = Duration::from_millis(200);

static BACKLOG: OnceLock<SyncSender<Entry>> = OnceLock::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);

#[derive(clap::Args, Clone, Copy)]
#[group(skip)]
pub struct Options {
    /// The form of the log on standard error
    #[arg(long, env = "MPS_SHIM_LOG_FORMAT", default_value = "text", value_parser = choice::<Format>())]
    log_format: Format,
    /// The least severe lines to log
    #[arg(long, env = "MPS_SHIM_LOG_LEVEL", default_value = "info", value_parser = choice::<Level>())]
    log_level: Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

/// Flushes the log when dropped, waiting at most `LAST_FLUSH`.
pub struct Log(());

struct Stderr;

enum Entry {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

pub fn start(options: Options) -> Log {
    let level = match options.log_level {
        Level::Off => LevelFilter::OFF,
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let builder = tracing_subscriber::fmt().with_max_level(level).with_writer(|| Stderr);
    match options.log_format {
        Format::Text => builder.event_format(Text).init(),
        Format::Json => builder.json().flatten_event(true).with_target(false).init(),
    }
    Log(())
}

fn start_thread() -> SyncSender<Entry> {
    let (sender, entries) = mpsc::sync_channel(BACKLOG_LINES);
    // If the thread cannot start, the log is lost. That must not end the workload.
    let _ = thread::Builder::new().name("log".into()).spawn(move || entries.iter().for_each(write));
    sender
}

fn write(entry: Entry) {
    match entry {
        Entry::Line(line) => {
            let _ = io::stderr().write_all(&line);
            if let lines @ 1.. = DROPPED.swap(0, Relaxed) {
                tracing::warn!(lines, "log lines were dropped because standard error was blocked");
            }
        }
        Entry::Flush(done) => drop(done),
    }
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // An offset of -1 writes at the file's current position.
        if BACKLOG.get().is_none()
            && let Ok(written @ 1..) =
                pwritev2(io::stderr(), &[IoSlice::new(line)], u64::MAX, ReadWriteFlags::NOWAIT)
        {
            return Ok(written);
        }
        if BACKLOG.get_or_init(start_thread).try_send(Entry::Line(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(0);
        if BACKLOG.get().is_some_and(|backlog| backlog.try_send(Entry::Flush(done)).is_ok()) {
            let _ = flushed.recv_timeout(LAST_FLUSH);
        }
    }
}

/// Names the shim on each line, since the workload writes to the same stream.
struct Text;

impl<S, N> FormatEvent<S, N> for Text
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> fmt::Result {
        SystemTime.format_time(&mut writer)?;
        write!(writer, " mps-shim {}: ", event.metadata().level())?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
