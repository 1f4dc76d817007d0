//! Other programs, under a deadline.

use std::io;
use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

pub async fn output(command: &mut Command, limit: Duration) -> io::Result<Output> {
    finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()), limit).await
}

pub async fn finish(command: &mut Command, limit: Duration) -> io::Result<Output> {
    let child = command.stdin(Stdio::null()).kill_on_drop(true).spawn()?;
    timeout(limit, child.wait_with_output()).await?
}
