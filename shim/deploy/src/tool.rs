//! Finds other programs, and runs them under a deadline.

use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{env, io};

use mps_shim_linux::child::Child;
use tokio::process::Command;
use tokio::time::timeout;

/// Podman leaves PATH out of some calls. The last two are the GPU Operator's and CRI-O's.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/nvidia/toolkit:/usr/libexec/crio";

pub fn find(name: &str) -> Option<PathBuf> {
    let path = format!("{}:{USUAL_PATH}", env::var("PATH").unwrap_or_default());
    let directories = env::split_paths(&path).filter(|directory| directory.is_absolute());
    directories.map(|directory| directory.join(name)).find(|file| file.is_file())
}

pub async fn output(command: &mut Command, limit: Duration) -> io::Result<Output> {
    finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()), limit).await
}

pub async fn finish(command: &mut Command, limit: Duration) -> io::Result<Output> {
    let child = Child::spawn(command.stdin(Stdio::null()))?;
    timeout(limit, child.output()).await?
}
