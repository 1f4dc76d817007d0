//! An open directory, whose entries are reached by one name each and never through a link.
//!
//! The daemon is root, and a tenant may have a directory mounted writable. Whatever it puts there,
//! nothing outside that directory may be read, written or removed.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, RenameFlags, renameat2};

/// The name under which a file is made before it is moved to its place.
const DRAFT: &str = "draft";

pub struct Directory(File);

/// The device and inode numbers, which identify a file.
pub fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

impl Directory {
    /// The path is the operator's, so links in it are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).custom_flags(OFlag::O_DIRECTORY.bits()).open(path).map(Self)
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    /// A path that leads to this open directory, even if it has been moved.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// Only for calls that don't follow a link in the last part of a path.
    fn entry(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    fn open_entry(&self, name: &str, flags: OFlag) -> io::Result<File> {
        // `O_NONBLOCK` keeps the open from waiting if the entry is a FIFO.
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        File::options().read(true).custom_flags(flags.bits()).open(self.entry(name))
    }

    pub fn child(&self, name: &str) -> io::Result<Self> {
        self.open_entry(name, OFlag::O_DIRECTORY).map(Self)
    }

    /// Opens a subdirectory, first creating it if needed in place of whatever else has the name.
    /// Any user can enter a new subdirectory, whatever the umask. An existing one keeps its mode.
    pub fn ensure_child(&self, name: &str) -> io::Result<Self> {
        if self.inspect(name).is_some_and(|found| found.is_dir()) {
            return self.child(name);
        }
        self.remove(name);
        fs::create_dir(self.entry(name))?;
        let child = self.child(name)?;
        child.0.set_permissions(Permissions::from_mode(0o755)).map(|()| child)
    }

    pub fn open_file(&self, name: &str) -> io::Result<File> {
        self.open_entry(name, OFlag::empty())
    }

    /// A new file for reading and appending, in place of whatever has the name.
    pub fn create_file(&self, name: &str, mode: u32) -> io::Result<File> {
        self.remove(name);
        let file = File::options()
            .read(true)
            .append(true)
            .create_new(true)
            .mode(mode)
            .open(self.entry(name))?;
        file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// The metadata of the entry itself, even if it is a link.
    pub fn inspect(&self, name: &str) -> Option<Metadata> {
        fs::symlink_metadata(self.entry(name)).ok()
    }

    pub fn link_target(&self, name: &str) -> Option<PathBuf> {
        fs::read_link(self.entry(name)).ok()
    }

    /// Removes the entry and everything below it. `remove_dir_all` follows no links either.
    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.entry(name)).or_else(|_| fs::remove_dir_all(self.entry(name)));
    }

    pub fn remove_if_empty(&self, name: &str) {
        let _ = fs::remove_dir(self.entry(name));
    }

    pub fn set_mode(&self, name: &str, mode: u32) -> io::Result<()> {
        let file = self.open_entry(name, OFlag::O_PATH)?;
        if file.metadata()?.is_symlink() {
            return Err(io::Error::other("it has been replaced by a link"));
        }
        let itself = format!("/proc/self/fd/{}", file.as_raw_fd());
        fs::set_permissions(itself, Permissions::from_mode(mode))
    }

    /// Moves the entry atomically, unless a directory has to be removed from the destination first.
    pub fn move_to(&self, name: &str, other: &Self, new_name: &str) -> io::Result<()> {
        if other.inspect(new_name).is_some_and(|found| found.is_dir()) {
            other.remove(new_name);
        }
        fs::rename(self.entry(name), other.entry(new_name))
    }

    /// Atomically swaps the entries of this name in the two directories.
    pub fn exchange(&self, name: &str, other: &Self) -> io::Result<()> {
        Ok(renameat2(&self.0, name, &other.0, name, RenameFlags::RENAME_EXCHANGE)?)
    }

    /// Has `make` create an entry in `drafts`, out of tenants' reach, and then moves it here. So
    /// nobody finds the name missing or its file half made.
    pub fn put<T>(
        &self,
        name: &str,
        drafts: &Self,
        make: impl FnOnce(&str, &Path) -> io::Result<T>,
    ) -> io::Result<T> {
        drafts.remove(DRAFT);
        let made = make(DRAFT, &drafts.entry(DRAFT));
        let made = made.and_then(|made| drafts.move_to(DRAFT, self, name).map(|()| made));
        made.inspect_err(|_| drafts.remove(DRAFT))
    }

    pub fn put_file(&self, name: &str, text: &[u8], mode: u32, drafts: &Self) -> io::Result<()> {
        self.put(name, drafts, |draft, _| drafts.create_file(draft, mode)?.write_all(text))
    }

    /// Does nothing if the link is there already.
    pub fn put_symlink(&self, name: &str, target: &str, drafts: &Self) -> io::Result<()> {
        if self.link_target(name).is_some_and(|found| found.as_os_str() == target) {
            return Ok(());
        }
        self.put(name, drafts, |_, path| symlink(target, path))
    }

    /// Hard-links an entry of another directory into this one, unless the link is there already.
    pub fn put_hard_link(&self, name: &str, from: (&Self, &str), drafts: &Self) -> io::Result<()> {
        let (directory, original) = from;
        let wanted = directory.inspect(original).ok_or(io::ErrorKind::NotFound)?;
        if self.inspect(name).is_some_and(|found| identity(&found) == identity(&wanted)) {
            return Ok(());
        }
        self.put(name, drafts, |_, path| fs::hard_link(directory.entry(original), path))
    }
}
