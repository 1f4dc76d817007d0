//! Processes by their pids, and commands inside other commands.

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid, getpgid};

pub fn is_root() -> bool {
    geteuid().is_root()
}

#[track_caller]
pub fn signal(pid: i32, signal: Signal) {
    assert!(pid > 0, "{pid} is no single process");
    kill(Pid::from_raw(pid), signal).unwrap_or_else(|error| panic!("{signal} to {pid}: {error}"));
}

/// A zombie is not alive.
pub fn is_alive(pid: i32) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| !matches!(state, 'Z' | 'X'))
}

pub fn is_stopped(pid: i32) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state == 'T')
}

pub fn children(parent: i32) -> Vec<i32> {
    family().into_iter().filter(|pair| pair.0 == parent).map(|(_, child)| child).collect()
}

/// Parents come before their children.
pub fn descendants(ancestor: i32) -> Vec<i32> {
    let (family, mut found, mut next) = (family(), vec![ancestor], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(family.iter().filter(|pair| pair.0 == parent).map(|&(_, child)| child));
        next += 1;
    }
    found.split_off(1)
}

pub(crate) fn all() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(crate) fn group(leader: i32) -> impl Iterator<Item = i32> {
    all().filter(move |&pid| getpgid(Some(Pid::from_raw(pid))) == Ok(Pid::from_raw(leader)))
}

/// Each process's parent, and itself.
fn family() -> Vec<(i32, i32)> {
    all().filter_map(|pid| Some((state_and_parent(pid)?.1, pid))).collect()
}

fn state_and_parent(pid: i32) -> Option<(char, i32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// `inner`, with its variables and directory, as the last arguments of `wrapper`.
pub fn wrapped(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    if let Some(directory) = inner.get_current_dir() {
        command.current_dir(directory);
    }
    command
}

/// Runs `inner` as PID 1 of a new namespace. Signal it through [`crate::Process::child`].
pub fn in_pid_namespace(inner: &Command) -> Command {
    let mut unshare = vec!["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];
    if !is_root() {
        unshare.push("--map-root-user");
    }
    wrapped(&unshare, inner)
}
