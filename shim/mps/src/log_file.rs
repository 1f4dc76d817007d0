//! A control daemon's output, kept in a file so that the control daemon never blocks on it, even
//! while nothing reads it.
//!
//! The part that has been read is replaced by a hole. So the file takes little disk space however
//! long it gets, and a later reader finds its place by skipping the zeroes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

const CHUNK: usize = 16 << 10;

pub struct LogFile {
    file: File,
    read: u64,
    /// The byte before `read`. If the file has another there, or none, it has been truncated.
    last_byte: u8,
}

impl LogFile {
    /// The file must be open for reading and appending.
    pub fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        if !found.is_file() {
            return Err(io::Error::other("it is no regular file"));
        }
        let read = lseek(&file, 0, Whence::SeekData).map_or(found.len(), |start| start as u64);
        Ok(Self { file, read, last_byte: 0 })
    }

    /// The file that a running control daemon writes to, even if it has been renamed or deleted.
    pub fn of_process(pid: i32) -> io::Result<Self> {
        Self::new(File::options().read(true).append(true).open(format!("/proc/{pid}/fd/1"))?)
    }

    /// A path that leads to this open file, for inotify to watch.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// A handle to give the control daemon as its output.
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Goes back to the start if somebody has emptied the file, as logrotate does, and says so.
    pub fn rewind_if_truncated(&mut self) -> bool {
        let is_truncated = self.is_truncated();
        if is_truncated {
            (self.read, self.last_byte) = (0, 0);
        }
        is_truncated
    }

    fn is_truncated(&self) -> bool {
        let mut byte = [0];
        let Some(offset) = self.read.checked_sub(1) else { return false };
        let length = self.file.read_at(&mut byte, offset);
        length.is_ok_and(|length| length == 0 || byte != [self.last_byte])
    }

    /// Gives each whole line that has come since the last call.
    pub fn read(&mut self, mut on_line: impl FnMut(&str)) {
        let mut chunk = [0; CHUNK];
        while let Ok(length @ 1..) = self.file.read_at(&mut chunk, self.read) {
            let whole = chunk[..length].iter().rposition(|&byte| byte == b'\n');
            let Some(end) = whole.or((length == CHUNK).then_some(CHUNK - 1)) else { return };
            let text = String::from_utf8_lossy(&chunk[..=end]);
            text.lines().map(|line| line.trim_start_matches('\0')).for_each(&mut on_line);
            (self.read, self.last_byte) = (self.read + end as u64 + 1, chunk[end]);
        }
    }

    /// Frees the disk space of the lines that have been read. Call this only once a restart after a
    /// crash would no longer need them.
    pub fn discard(&mut self) {
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if self.last_byte != 0
            && !self.is_truncated()
            && fallocate(&self.file, hole, 0, self.read as i64).is_ok()
        {
            self.last_byte = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn open(place: &tempfile::NamedTempFile) -> LogFile {
        LogFile::new(File::options().read(true).append(true).open(place).unwrap()).unwrap()
    }

    #[test]
    fn a_truncation_is_noticed_even_if_the_file_has_grown_again() {
        for new in ["", "a line that is longer than the old one\n"] {
            let place = tempfile::NamedTempFile::new().unwrap();
            let mut log = open(&place);
            writeln!(log.writer().unwrap(), "old").unwrap();
            lines(&mut log);
            log.discard();
            assert!(!log.rewind_if_truncated());
            std::fs::write(&place, new).unwrap();
            assert!(log.rewind_if_truncated());
            assert_eq!(lines(&mut log), Vec::from_iter(new.lines()));
        }
    }

    fn lines(log: &mut LogFile) -> Vec<String> {
        let mut lines = Vec::new();
        log.read(|line| lines.push(line.into()));
        lines
    }

    #[test]
    fn a_later_reader_gets_what_was_not_discarded_and_the_rest_takes_no_room() {
        let place = tempfile::NamedTempFile::new().unwrap();
        let mut log = open(&place);
        let mut writer = log.writer().unwrap();
        write!(writer, "{}hal", "an old line\n".repeat(100_000)).unwrap();
        assert_eq!(lines(&mut log).len(), 100_000);
        log.discard();
        assert!(writer.metadata().unwrap().blocks() * 512 < 100_000);
        write!(writer, "f\nnew\n").unwrap();
        assert_eq!(lines(&mut open(&place)), ["half", "new"]);
    }
}
