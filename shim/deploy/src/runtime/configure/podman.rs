//! Podman's `containers.conf`, or a drop-in of it.

use std::path::{Path, PathBuf};

use toml_edit::Array;

use super::toml::Document;
use super::{Edit, NAME, conflicting_entry, file};

const RUNTIMES: [&str; 2] = ["engine", "runtimes"];
const ENTRY: [&str; 3] = ["engine", "runtimes", NAME];

pub fn edit(file: &Path, old: &str, link: &str) -> Result<Edit, String> {
    let mut own = Document::parse(file, old)?;
    own.set_if_missing(&RUNTIMES, NAME, Array::from_iter([link]))?;
    let later =
        read_later(file).iter().map(|it| Document::load(it)).collect::<Result<Vec<_>, _>>()?;
    for document in [&own].into_iter().chain(&later) {
        if let Some(other) =
            document.get(&ENTRY).filter(|_| document.strings(&ENTRY).first() != Some(&link))
        {
            return Err(conflicting_entry(&document.file, other.to_string().trim()));
        }
    }
    let is_ignored = file::drop_in_directory(file).is_some() && !is_read(file);
    let obstacle = "Podman reads only the drop-ins whose names end in .conf; name such a file";
    Ok(Edit { text: own.text()?, obstacle: is_ignored.then(|| obstacle.into()) })
}

/// The runtime's program in the main file and the drop-ins, of which `drop_in` is one.
pub fn program(drop_in: &Path) -> Result<Option<String>, String> {
    let main = drop_in.parent().unwrap_or(drop_in).with_extension("");
    let mut program = None;
    for file in [main.clone()].into_iter().chain(read_later(&main)) {
        program = Document::load(&file)?.strings(&ENTRY).first().map(|&it| it.into()).or(program);
    }
    Ok(program)
}

/// The drop-ins that override this file.
fn read_later(file: &Path) -> Vec<PathBuf> {
    let (directory, own) = match file::drop_in_directory(file) {
        Some(directory) => (directory, file.file_name()),
        None => (file.with_added_extension("d"), None),
    };
    file::drop_ins(&directory)
        .into_iter()
        .filter(|it| is_read(it) && it.file_name() > own)
        .collect()
}

fn is_read(drop_in: &Path) -> bool {
    drop_in.extension().is_some_and(|extension| extension == "conf")
}
