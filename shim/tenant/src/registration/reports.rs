//! What a registered tenant tells the daemon of its clients and its workload.

use std::time::Duration;

use mps_shim_console::exit::Exit;
use mps_shim_policy::Note;
use mps_shim_protocol::host::{ClientLimit, Notice, shortened};
use nix::unistd::Pid;

use super::{Registration, client_id};

impl Registration {
    pub fn pass_on(&self, note: &Note) {
        match *note {
            Note::Fault { pid, code } if self.0.clients.borrow().contains_key(&pid) => {
                self.send(&Notice::Faulted { client: client_id(pid), code });
            }
            Note::LongWait { pid, is_waiting } => self.tell_if_stuck(pid, is_waiting),
            Note::Stuck(pid) => self.tell_if_stuck(pid, true),
            Note::Departed { pid, kind, .. } => {
                let client = self.0.clients.borrow_mut().remove(&pid);
                if client.is_some_and(|client| client.is_introduced) {
                    self.send(&Notice::Departed { client: client_id(pid), how: kind });
                }
            }
            Note::Released(pid) => _ = self.send(&Notice::Released { client: client_id(pid) }),
            Note::Stopping { ref cause, .. } => {
                let cause = shortened(&cause.to_string());
                self.0.stop_cause.replace(Some(cause.clone()));
                self.send(&Notice::Stopping { cause });
            }
            _ => {}
        }
    }

    fn tell_if_stuck(&self, pid: Pid, is_stuck: bool) {
        if let Some(client) = self.0.clients.borrow_mut().get_mut(&pid) {
            client.is_stuck = is_stuck;
            client.is_covered &= self.send(&Notice::Stuck { client: client_id(pid), is_stuck });
        }
    }

    pub fn report_wait(&self, median: Duration) {
        // These reports would fill the queue of a stopped daemon, and leave no room for more
        // important ones.
        if self.connection().is_some_and(|it| !it.has_unread()) {
            self.send(&Notice::Waited { micros: median.as_micros() as u64 });
        }
    }

    /// If the client has not been introduced to the daemon yet, its limit is sent with the
    /// introduction.
    pub fn report_limit(&self, pid: Pid, limit: ClientLimit) {
        if let Some(client) = self.0.clients.borrow_mut().get_mut(&pid) {
            client.limit = Some(limit.clone());
            if client.is_introduced {
                self.send(&Notice::Limited { client: client_id(pid), limit });
            }
        }
    }

    pub fn report_end(&self, exit: Exit, failure: Option<&str>) {
        self.0.stop_cause.take();
        self.send(&Notice::Ended { status: exit.code(), failure: failure.map(shortened) });
    }
}
