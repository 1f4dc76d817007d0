//! Other programs, under a deadline.

use std::io;
use std::process::{Output, Stdio};
use std::time::Duration;

use mps_shim_linux::child::Child;
use tokio::process::Command;
use tokio::time::timeout;

pub async fn output(command: &mut Command, limit: Duration) -> io::Result<Output> {
    finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()), limit).await
}

pub async fn finish(command: &mut Command, limit: Duration) -> io::Result<Output> {
    let child = Child::spawn(command.stdin(Stdio::null()))?;
    timeout(limit, child.output()).await?
}
