use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process;
use std::time::SystemTime;

use mps_shim_sim::machine;

use crate::dialect::{self, Wording};

pub fn write_for_server(text: Arguments<'_>) {
    match dialect::wording() {
        Wording::Unknown => write("Server", format_args!("Something has happened")),
        _ if dialect::has_server_status() => write("Server", text),
        _ => write("Other", text),
    }
}

pub fn write(source: &str, text: Arguments<'_>) {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let time = time.trim_end_matches('Z').replace('T', " ");
    let line = format!("[{time} {source} {:5}] {text}\n", process::id());
    // One write, since the daemon and its server can share their output.
    let _ = io::stdout().write_all(line.as_bytes());
}

pub fn open(name: &str) -> io::Result<File> {
    let directory: PathBuf =
        machine::setting("CUDA_MPS_LOG_DIRECTORY").unwrap_or_else(|| "/var/log/nvidia-mps".into());
    let log = File::options().create(true).append(true).open(directory.join(name));
    log.or_else(|_| File::create("/dev/null"))
}

macro_rules! control_log {
    ($($text:tt)*) => { $crate::log::write("Control", format_args!($($text)*)) };
}

macro_rules! server_log {
    ($($text:tt)*) => { $crate::log::write_for_server(format_args!($($text)*)) };
}

pub(crate) use {control_log, server_log};
