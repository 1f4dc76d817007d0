//! Reads a file of settings, and replaces it so that the engine never finds half of one.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

use super::Error;

/// Empty if there is no such file.
pub fn read(file: &Path) -> Result<String, Error> {
    let refuse = |why: &str| Err(Error::Content(file.into(), why.into()));
    match fs::metadata(file) {
        Ok(found) if !found.is_file() => refuse("it is no ordinary file; name one with --file"),
        Err(_) if file.is_symlink() => refuse("it is a link to nothing; mend or remove the link"),
        Err(why) if why.kind() == ErrorKind::NotFound => Ok(String::new()),
        _ => match fs::read_to_string(file) {
            Err(why) if why.kind() == ErrorKind::InvalidData => {
                refuse("it is not in UTF-8; save it in that encoding")
            }
            read => read.map_err(|why| Error::File(file.into(), why)),
        },
    }
}

/// Whether two paths lead to the same file, which need not exist yet.
pub fn is_same(one: &Path, other: &Path) -> bool {
    real(one).ok() == real(other).ok()
}

fn real(file: &Path) -> io::Result<PathBuf> {
    file.canonicalize().or_else(|_| path::absolute(file))
}

/// The files of a directory of drop-ins, in the order in which an engine reads them.
pub fn drop_ins(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|it| it.path()).filter(|it| it.is_file()).collect();
    files.sort();
    files
}

/// The directory of drop-ins that this file is in, if it is in one.
pub fn drop_in_directory(file: &Path) -> Option<PathBuf> {
    let directory = path::absolute(file).ok()?.parent()?.to_owned();
    (directory.extension()? == "d").then_some(directory)
}

/// A file's next text, on disk beside it. It is removed unless it is put in place.
pub struct Draft {
    draft: NamedTempFile,
    file: PathBuf,
}

impl Draft {
    /// The draft gets the file's owner and mode, since it may hold passwords.
    pub fn of(file: &Path, text: &str) -> io::Result<Self> {
        let file = real(file)?;
        let directory = file.parent().unwrap_or(&file);
        fs::create_dir_all(directory)?;
        let mut draft = NamedTempFile::new_in(directory)?;
        let old = fs::metadata(&file).ok();
        old.iter().try_for_each(|old| fchown(&draft, Some(old.uid()), Some(old.gid())))?;
        let mode = old.map_or(Permissions::from_mode(0o644), |old| old.permissions());
        draft.as_file().set_permissions(mode)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(Self { draft, file })
    }

    pub fn put_in_place(self) -> io::Result<()> {
        Ok(self.draft.persist(self.file).map(drop)?)
    }
}
