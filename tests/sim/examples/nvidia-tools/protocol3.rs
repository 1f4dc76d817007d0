//! The commands of protocol 3, for one named server. The columns of `client list`, the word for a
//! fault and the complaints are guesses.

use std::fs;

use mps_shim_sim::{limits, machine};

use crate::daemon::Daemon;
use crate::log;
use crate::server_process::ServerProcess;

pub const COMPLAINT: &str = "Error: ";
const CSV: &str = "--format=csv,noheader";

impl Daemon {
    pub fn execute_3(&mut self, words: &[&str]) -> Vec<String> {
        self.try_execute_3(words).unwrap_or_else(|| vec![format!("{COMPLAINT}cannot {words:?}")])
    }

    fn try_execute_3(&mut self, words: &[&str]) -> Option<Vec<String>> {
        let name = self.server_name.clone().unwrap_or_else(|| "automatic".into());
        let is_ours = |option: &str| option.strip_prefix("--server=") == Some(&name);
        let mut lines = Vec::new();
        match *words {
            ["server", "list", CSV] => lines.extend(self.server.iter().map(|server| {
                format!("{name},{},{},{},all", server.uid, server.pid(), status(server))
            })),
            ["server", "create", name, uid] if self.server.is_none() => {
                self.create(name, uid.strip_prefix("--uid=")?.parse().ok()?)?
            }
            ["server", "get", which, "status"] if which == name => {
                lines.push(status(self.server.as_ref()?).into())
            }
            ["client", "list", server, CSV] if is_ours(server) => {
                let clients = self.server.as_ref()?.ask().clients;
                lines.extend(clients.iter().map(|client| format!("{},{name},default", client.pid)));
            }
            ["namespace", "set", "default", server, limit] if is_ours(server) => {
                let limits = &mut self.server.as_mut()?.limits;
                match limit.split_once('=')? {
                    ("--pinned-memory-limit", size) => {
                        limits.memory_mib.fill(Some(limits::mebibytes(size)?))
                    }
                    ("--active-thread-percentage", share) => {
                        limits.thread_percentage = Some(limits::percentage(share)?)
                    }
                    _ => return None,
                }
                // For the server that takes this one's place if it dies.
                self.defaults = limits.clone();
            }
            _ => return None,
        }
        Some(lines)
    }

    /// With one server and one namespace, every socket leads to the same place.
    fn create(&mut self, name: &str, uid: u32) -> Option<()> {
        let pipes = machine::pipe_directory().join(name);
        fs::create_dir_all(pipes.join("default")).ok()?;
        for socket in ["control", "default/control"] {
            fs::hard_link(pipes.with_file_name("control"), pipes.join(socket)).ok()?;
        }
        self.server_log = Some(log::open(&format!("{name}/server.log")).ok()?);
        self.server_name = Some(name.into());
        self.start_server(uid);
        self.server.as_ref().map(drop)
    }
}

fn status(server: &ServerProcess) -> &'static str {
    if server.ask().faulted { "Fault" } else { "Ready" }
}
