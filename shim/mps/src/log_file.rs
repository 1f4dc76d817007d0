//! A control daemon's output as a file, which never makes it wait and needs no reader.
//!
//! What has been read is punched out. So the file takes little room however long it gets, and a
//! later reader finds its place by skipping the zeroes.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

const CHUNK: usize = 16 << 10;

pub struct LogFile {
    file: File,
    read: u64,
    discarded: u64,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        let end = file.metadata()?.len();
        let read = lseek(&file, 0, Whence::SeekData).map_or(end, |start| start as u64);
        Ok(Self { file, read, discarded: 0 })
    }

    /// For the control daemon's output.
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Gives each whole line that has come since the last call.
    pub fn read(&mut self, mut on_line: impl FnMut(&str)) {
        let mut chunk = [0; CHUNK];
        while let Ok(length @ 1..) = self.file.read_at(&mut chunk, self.read) {
            let whole = chunk[..length].iter().rposition(|&byte| byte == b'\n');
            let Some(end) = whole.or((length == CHUNK).then_some(CHUNK - 1)) else { return };
            let text = String::from_utf8_lossy(&chunk[..=end]);
            text.lines().map(|line| line.trim_start_matches('\0')).for_each(&mut on_line);
            self.read += end as u64 + 1;
        }
    }

    /// Call it once the lines that were read can no longer be needed after a crash.
    pub fn discard(&mut self) {
        if self.discarded < self.read {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(&self.file, hole, 0, self.read as i64);
            self.discarded = self.read;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn lines(log: &mut LogFile) -> Vec<String> {
        let mut lines = Vec::new();
        log.read(|line| lines.push(line.into()));
        lines
    }

    #[test]
    fn a_later_reader_gets_what_was_not_discarded_and_the_rest_takes_no_room() {
        let place = tempfile::NamedTempFile::new().unwrap();
        let mut log = LogFile::open(place.path()).unwrap();
        let mut writer = log.writer().unwrap();
        write!(writer, "{}hal", "an old line\n".repeat(100_000)).unwrap();
        assert_eq!(lines(&mut log).len(), 100_000);
        log.discard();
        assert!(writer.metadata().unwrap().blocks() * 512 < 100_000);
        write!(writer, "f\nnew\n").unwrap();
        assert_eq!(lines(&mut LogFile::open(place.path()).unwrap()), ["half", "new"]);
    }
}
