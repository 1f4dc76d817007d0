//! Other processes, as `/proc` shows them.

use std::str::FromStr;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

pub fn all() -> impl Iterator<Item = i32> {
    numbered("/proc").into_iter().flatten()
}

/// The processes, threads or descriptors that a directory lists.
pub fn numbered(directory: &str) -> io::Result<Vec<i32>> {
    let names = fs::read_dir(directory)?.map(|entry| entry.map(|entry| entry.file_name()));
    names.filter_map(|name| name.map(|name| name.to_str()?.parse().ok()).transpose()).collect()
}

/// Whether a failed read shows that the process has gone, rather than that we could not look.
pub fn shows_absence(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let is_child =
        |pid: &i32| numbers(&format!("/proc/{pid}/status"), "PPid:") == Some(vec![parent.as_raw()]);
    all().filter(is_child).map(Pid::from_raw).collect()
}

/// The values on the line that begins with `key`, in a file such as `status` or `fdinfo`.
pub fn numbers<T: FromStr>(path: &str, key: &str) -> Option<Vec<T>> {
    let text = read(path)?;
    let values = text.lines().find_map(|line| line.strip_prefix(key))?;
    values.split_whitespace().map(|number| number.parse().ok()).collect()
}

/// The short name alone: arguments can hold a tenant's secrets, and reading them can block.
pub fn name(pid: i32) -> Option<String> {
    read(&format!("/proc/{pid}/comm")).map(|name| name.trim_end().into())
}

/// False for a pid that names no single process, as that of a client in another namespace.
pub fn is_running(pid: i32) -> bool {
    pid > 0 && !has_ended(Pid::from_raw(pid))
}

/// A process's name need not be UTF-8.
fn read(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// Whether the process has gone, or is only waiting to be reaped.
pub fn has_ended(pid: Pid) -> bool {
    kill(pid, None) == Err(Errno::ESRCH)
        || Stat::of(pid.as_raw()).is_some_and(|stat| stat.has_ended)
}

pub struct Stat {
    pub name: String,
    pub parent: i32,
    pub group: i32,
    pub started: u64,
    /// A thread-group leader is a zombie while its last thread is still closing descriptors.
    pub has_ended: bool,
    pub is_stopped: bool,
    /// Forked, and has neither run another program nor started a thread since.
    pub is_bare_fork: bool,
    /// Dead or dying of a signal. Hidden from those who may not trace it.
    pub was_killed: bool,
}

impl Stat {
    pub fn of(pid: i32) -> Option<Self> {
        Self::read(pid).ok()
    }

    pub fn read(pid: i32) -> io::Result<Self> {
        Self::parse(&fs::read(format!("/proc/{pid}/stat"))?)
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        // The name, in parentheses, may hold anything.
        let (head, after_name) = line.split_at(line.iter().rposition(|&byte| byte == b')')? + 1);
        let name = head[..head.len() - 1].splitn(2, |&byte| byte == b'(').nth(1)?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
        let (started, flags): (u64, i64) = (fields.get(19)?.parse().ok()?, fields[6].parse().ok()?);
        let has = |flag: i32| flags & i64::from(flag) != 0;
        let status = fields.get(49).and_then(|status| status.parse().ok());
        Some(Self {
            name: String::from_utf8_lossy(name).into_owned(),
            parent: fields[1].parse().ok()?,
            group: fields[2].parse().ok()?,
            started,
            is_stopped: fields[0] == "T",
            is_bare_fork: has(libc::PF_FORKNOEXEC) && fields[17] == "1",
            was_killed: has(libc::PF_EXITING) && status.is_some_and(|it| libc::WIFSIGNALED(it)),
            has_ended: matches!(fields[0], "Z" | "X") && matches!(fields[17], "0" | "1"),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Stat;

    proptest! {
        #[test]
        fn no_name_misleads_the_parser(name in prop::collection::vec(any::<u8>(), 0..16), threads in 1..3) {
            let rest = format!(") Z 41 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 1234 0\n");
            let stat = Stat::parse(&[b"7 (", &name[..], rest.as_bytes()].concat()).unwrap();
            prop_assert_eq!((stat.parent, stat.started, stat.has_ended), (41, 1234, threads == 1));
        }
    }
}
