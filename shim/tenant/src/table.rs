//! Reads the processes in `/proc`. It remembers the strangers, which are those outside the tenant,
//! so as not to read them again.
//!
//! A shim outside a container sees every process of the host, and so does each of its neighbours.

use std::collections::BTreeMap;
use std::os::unix::fs::DirEntryExt;
use std::{fs, io, iter};

use mps_shim_linux::procfs::{self, Stat};

use crate::entry::Entry;

/// The parent of a process that has none in the namespace of `/proc`.
const NO_PARENT: Entry = Entry(0);

/// Live processes.
pub type Table = BTreeMap<Entry, Stat>;

pub struct Scan {
    pub table: Table,
    /// Whether a shortage, as of descriptors, has kept some process out of the table.
    pub is_partial: bool,
    /// The inode of each process's directory. A process that reuses a pid gets a new one.
    inodes: BTreeMap<Entry, u64>,
}

impl Scan {
    pub fn of_all() -> Self {
        Self::without(&BTreeMap::new())
    }

    fn without(skipped: &BTreeMap<Entry, u64>) -> Self {
        let mut is_partial = false;
        // A process that `hidepid` hides does not make the scan partial, since we could not signal
        // it either.
        let mut note = |error: &io::Error| {
            is_partial |=
                !procfs::shows_absence(error) && error.kind() != io::ErrorKind::PermissionDenied
        };
        let inodes = list().inspect_err(&mut note).unwrap_or_default();
        let unknown = inodes.iter().filter(|(entry, inode)| skipped.get(entry) != Some(inode));
        let read = |(&entry, _): (&Entry, _)| {
            Some((entry, Stat::read(entry.0).inspect_err(&mut note).ok()?))
        };
        let table = unknown.filter_map(read).filter(|(_, stat)| !stat.has_ended).collect();
        Self { table, is_partial, inodes }
    }
}

fn list() -> io::Result<BTreeMap<Entry, u64>> {
    let process =
        |it: fs::DirEntry| Some((Entry(it.file_name().to_str()?.parse().ok()?), it.ino()));
    fs::read_dir("/proc")?.filter_map(|entry| entry.map(process).transpose()).collect()
}

/// The processes that descend from none of the tenant's, with their inodes. An orphan passes only to
/// one of its own ancestors, so a stranger stays one.
#[derive(Default)]
pub struct Strangers(BTreeMap<Entry, u64>);

impl Strangers {
    /// Leaves out the strangers that earlier calls have found. The tenant is the processes for which
    /// `is_root` holds, and their descendants. When it gains a root, start again with a new value.
    pub fn scan_others(&mut self, is_root: impl Fn(Entry) -> bool) -> Scan {
        let scan = Scan::without(&self.0);
        self.learn(&scan, is_root);
        scan
    }

    fn learn(&mut self, Scan { table, inodes, .. }: &Scan, is_root: impl Fn(Entry) -> bool) {
        self.0.retain(|entry, inode| inodes.get(entry) == Some(inode));
        for &entry in table.keys() {
            let parent = |entry: &Entry| Some(Entry(table.get(entry)?.parent));
            let lineage = iter::successors(Some(entry), parent).take(table.len() + 1);
            // A lineage that breaks off, because a parent has just ended, proves nothing.
            let mut below_roots = lineage.take_while(|&above| !is_root(above));
            if below_roots.any(|above| above == NO_PARENT || self.0.contains_key(&above)) {
                self.0.insert(entry, inodes[&entry]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIM: i32 = 10;

    /// Each process is its pid, its parent and its inode. Gives the strangers that are then known.
    fn learn(strangers: &mut Strangers, processes: &[(i32, i32, u64)]) -> Vec<i32> {
        let stat = |parent| {
            let line = format!("1 (sh) S {parent} 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 1234");
            Stat::parse(line.as_bytes()).unwrap()
        };
        let scan = Scan {
            table: processes.iter().map(|&(pid, parent, _)| (Entry(pid), stat(parent))).collect(),
            is_partial: false,
            inodes: processes.iter().map(|&(pid, _, inode)| (Entry(pid), inode)).collect(),
        };
        strangers.learn(&scan, |entry| entry.0 == SHIM);
        strangers.0.keys().map(|entry| entry.0).collect()
    }

    #[test]
    fn neither_a_descendant_nor_a_process_whose_parent_is_missing_is_a_stranger() {
        let all = [(1, 0, 1), (5, 11, 2), (SHIM, 1, 3), (11, SHIM, 4), (20, 1, 5), (30, 29, 6)];
        assert_eq!(learn(&mut Strangers::default(), &all), [1, 20]);
    }

    #[test]
    fn a_descendant_that_reuses_a_stranger_s_pid_is_no_stranger() {
        let mut strangers = Strangers::default();
        assert_eq!(learn(&mut strangers, &[(1, 0, 1), (SHIM, 1, 2), (20, 1, 3)]), [1, 20]);
        let later = [(1, 0, 1), (SHIM, 1, 2), (20, SHIM, 4), (21, 20, 5)];
        assert_eq!(learn(&mut strangers, &later), [1]);
    }

    #[test]
    fn a_process_is_read_again_unless_its_inode_is_the_known_one() {
        let own = Entry(std::process::id().cast_signed());
        let inode = list().unwrap()[&own];
        let is_read = |known| Scan::without(&[(own, known)].into()).table.contains_key(&own);
        assert_eq!((is_read(inode), is_read(inode + 1)), (false, true));
    }
}
