//! CRI-O's `crio.conf`, or a drop-in of it.

use std::path::{Path, PathBuf};

use super::toml::Document;
use super::{Edit, NAME, conflicting_entry, file};
use crate::tool;

const HANDLERS: [&str; 3] = ["crio", "runtime", "runtimes"];
const HANDLER: [&str; 4] = ["crio", "runtime", "runtimes", NAME];
const PACKAGED_MONITOR: &str = "/usr/libexec/crio/conmon";

pub fn edit(file: &Path, old: &str, link: &str) -> Result<Edit, String> {
    let mut own = Document::parse(file, old)?;
    let (earlier, later) = other_files(file);
    let load = |files: &[PathBuf]| {
        files.iter().map(|it| Document::load(it)).collect::<Result<Vec<_>, _>>()
    };
    let (earlier, later) = (load(&earlier)?, load(&later)?);

    let all: Vec<_> = earlier.iter().chain([&own]).chain(&later).collect();
    let monitor = monitor_in_use(&all).or_else(installed_monitor);
    own.set_if_missing(&HANDLER, "runtime_path", link)?;
    own.set_if_missing(&HANDLER, "runtime_type", "oci")?;
    // Without a `monitor_path`, CRI-O looks on PATH, and does not start if conmon is not there.
    if setting(&own, NAME, "monitor_path").is_none() {
        own.set(&HANDLER, "monitor_path", monitor.as_deref().unwrap_or(PACKAGED_MONITOR))?;
    }
    // A later file's handler replaces an earlier one's whole.
    for document in [&own].into_iter().chain(&later).filter(|it| it.get(&HANDLER).is_some()) {
        let program = setting(document, NAME, "runtime_path");
        if program != Some(link) {
            return Err(conflicting_entry(&document.file, program.unwrap_or("or none")));
        }
    }
    let obstacle =
        "conmon cannot be found, and CRI-O would not start without it; install CRI-O first";
    Ok(Edit { text: own.text()?, obstacle: monitor.is_none().then(|| obstacle.into()) })
}

/// The runtime's program in this file and the others that CRI-O reads.
pub fn program(file: &Path) -> Result<Option<String>, String> {
    let ((earlier, later), mut program) = (other_files(file), None);
    for file in [earlier, vec![file.into()], later].concat() {
        program =
            setting(&Document::load(&file)?, NAME, "runtime_path").map(Into::into).or(program);
    }
    Ok(program)
}

/// The files that CRI-O reads before this one, and those that it reads after.
fn other_files(file: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let Some(directory) = file::drop_in_directory(file) else {
        return (Vec::new(), file::drop_ins(&file.with_added_extension("d")));
    };
    let others =
        file::drop_ins(&directory).into_iter().filter(|it| it.file_name() != file.file_name());
    let (earlier, later): (Vec<_>, _) = others.partition(|it| it.file_name() < file.file_name());
    ([directory.with_extension("")].into_iter().chain(earlier).collect(), later)
}

fn setting<'a>(document: &'a Document, handler: &str, key: &str) -> Option<&'a str> {
    document.get(&[&HANDLERS[..], &[handler, key]].concat())?.as_str().filter(|it| !it.is_empty())
}

/// The path of conmon that the default handler uses, or else that any handler uses.
fn monitor_in_use(documents: &[&Document]) -> Option<String> {
    let newest_first = || documents.iter().rev();
    let general = |key| newest_first().find_map(|it| it.get(&["crio", "runtime", key])?.as_str());
    let tables = newest_first().filter_map(|it| it.get(&HANDLERS)?.as_table_like());
    let mut handlers = general("default_runtime")
        .into_iter()
        .chain(tables.flat_map(|it| it.iter().map(|it| it.0)));
    let of_a_handler =
        handlers.find_map(|name| newest_first().find_map(|it| setting(it, name, "monitor_path")));
    of_a_handler.or(general("conmon").filter(|it| !it.is_empty())).map(Into::into)
}

fn installed_monitor() -> Option<String> {
    Some(tool::find(PACKAGED_MONITOR).or_else(|| tool::find("conmon"))?.to_str()?.into())
}
