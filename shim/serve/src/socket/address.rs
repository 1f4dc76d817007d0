//! The names of control sockets: `mps-shim/PID-NAMESPACE/PID/RANDOM`.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io, process};

/// The flags of a listening socket in `/proc/net/unix`.
const LISTENING: &str = "00010000";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// The pid in the socket's name. It is unverified until the peer's credentials confirm it.
    pub pid: i32,
    name: String,
}

impl Address {
    /// The kernel's randomness seeds the last part, so nobody can take the name first.
    pub fn fresh() -> io::Result<Self> {
        let (pid, random) = (process::id() as i32, RandomState::new().hash_one(()));
        Ok(Self { pid, name: format!("{}{pid}/{random:016x}", prefix()?) })
    }

    /// The listening sockets whose names claim this pid namespace.
    pub fn listed() -> io::Result<BTreeSet<Self>> {
        Ok(parse(&String::from_utf8_lossy(&fs::read("/proc/net/unix")?), &prefix()?))
    }

    /// The abstract name with a leading NUL, which is the form that tokio takes.
    pub fn path(&self) -> PathBuf {
        format!("\0{}", self.name).into()
    }
}

fn prefix() -> io::Result<String> {
    Ok(format!("mps-shim/{}/", fs::metadata("/proc/self/ns/pid")?.ino()))
}

pub fn parse(sockets: &str, prefix: &str) -> BTreeSet<Address> {
    let address = |line: &str| {
        let columns: Vec<_> = line.split_ascii_whitespace().collect();
        let [_, _, _, LISTENING, _, _, _, path] = columns[..] else { return None };
        let name = path.strip_prefix('@')?;
        let (pid, _) = name.strip_prefix(prefix)?.split_once('/')?;
        Some(Address { pid: pid.parse().ok()?, name: name.into() })
    };
    sockets.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listeners_of_this_namespace_are_listed() {
        let sockets = "Num RefCount Protocol Flags Type St Inode Path
            0: 00000002 00000000 00010000 0001 01  31 @mps-shim/77/5/ab
            0: 00000003 00000000 00000000 0001 03  32 @mps-shim/77/6/ab
            0: 00000002 00000000 00010000 0001 01  33 @mps-shim/778/7/ab
            0: 00000002 00000000 00010000 0001 01  34 @mps-shim/77/x/ab
            0: 00000002 00000000 00010000 0001 01  35 mps-shim/77/8/ab
            0: 00000002 00000000 00010000 0001 01  36";
        let expected = Address { pid: 5, name: "mps-shim/77/5/ab".into() };
        assert_eq!(parse(sockets, "mps-shim/77/"), [expected].into());
    }
}
