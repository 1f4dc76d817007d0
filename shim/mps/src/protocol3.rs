//! The files and tables of control protocol 3, in which servers have names.
//!
//! ```text
//! control              routes each client by its uid, perhaps to a server with no limits
//! mps/control          our server's default namespace
//! logs/mps/server.log  another name for the control daemon's output
//! ```

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// The name of our one server, and of the directory with its clients' socket.
pub const SERVER: &str = "mps";
pub(crate) const CSV: &str = "--format=csv,noheader";
const LOGS: &str = "logs";

/// A row of `server list`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    pub name: String,
    /// `None` while the server has no process.
    pub pid: Option<i32>,
    pub status: String,
}

/// Whether the control daemon that mps-shim started in this directory uses protocol 3.
pub(crate) fn is_used_in(directory: &Path) -> bool {
    directory.join(LOGS).is_dir()
}

/// The pipe directory for the clients of the control daemon that we started in `directory`.
pub fn client_pipes(directory: &Path) -> PathBuf {
    if is_used_in(directory) { directory.join(SERVER) } else { directory.into() }
}

/// Gives a log directory whose files are all `output`, so that their lines keep their order.
pub(crate) fn gather_logs(directory: &Path, output: &File) -> io::Result<PathBuf> {
    let (logs, output) = (directory.join(LOGS), format!("/proc/self/fd/{}", output.as_raw_fd()));
    let output = fs::read_link(output)?;
    fs::create_dir_all(logs.join(SERVER))?;
    fs::hard_link(&output, logs.join("control.log"))?;
    fs::hard_link(&output, logs.join(SERVER).join("server.log"))?;
    Ok(logs)
}

/// None for a table that is not as the manual has it.
pub(crate) fn servers(table: &str) -> Option<Vec<Listed>> {
    let server = |row: Vec<&str>| {
        let [name, _uid, pid, status, ..] = row[..] else { return None };
        let pid = pid.parse().ok().filter(|&pid| pid > 0);
        Some(Listed { name: name.into(), pid, status: status.into() })
    };
    rows(table).map(server).collect()
}

/// The first column of `client list`.
pub(crate) fn client_column(table: &str) -> String {
    rows(table).map(|row| row[0]).collect::<Vec<_>>().join(" ")
}

/// A line with no comma is a remark, such as that there is nothing to list.
fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = table.lines().filter(|line| line.contains(','));
    rows.map(|row| row.split(',').map(str::trim).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_read_past_remarks_and_further_columns() {
        let listed = servers("mps,0,41,Ready,GPU-a\nidle, 5, -, Stopped\nNo more").unwrap();
        assert_eq!(listed[0], Listed { name: "mps".into(), pid: Some(41), status: "Ready".into() });
        assert_eq!((listed[1].pid, listed.len()), (None, 2));
        assert_eq!(servers("mps,0"), None);
        assert_eq!(client_column("7,mps,default\n8, mps\nNo more"), "7 8");
    }
}
