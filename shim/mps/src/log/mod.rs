//! What a control daemon's log tells that its answers do not, or cannot once it is wedged.
//!
//! | Driver | A context opens | The culprit | A fault begins |
//! |---|---|---|---|
//! | 535 to 575 | `Status of client {7, 1} is ACTIVE` | `Client process 7 …` | `Server is handling …` |
//! | 580 | `Client {PID: 7, Context ID: 1} connected` | `Client {PID: 7, …` | The same |
//! | 590, 595 | The same | The same | `Server has begun teardown …` |

use super::control::{Server, UNTOLD};

/// One is not enough, since a server may list a client just before it logs it.
const ANSWERS_OF_PATIENCE: u32 = 2;
const MOST_HOLDERS: usize = 1024;

/// A pid is 0 for a client outside the daemon's pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The control daemon has dealt with a client, so it is not stuck.
    Served,
    ServerStarted {
        uid: Option<u32>,
    },
    /// A client died in its handshake, which leaves the server stuck.
    LostNewcomer,
    Attached(i32),
    ContextOpened(i32),
    ContextClosed(i32),
    Detached(i32),
    /// A client was refused for want of a place.
    Full,
    /// The client that the server holds to have caused the fault that follows.
    Named(i32),
    Fault,
    /// Clients have come, and no line that is understood has told of any.
    Unreadable,
}

#[derive(Default)]
pub struct Log {
    /// Clients refused for want of a place, each of which is reported as disconnected twice.
    refused: usize,
    /// The clients to which the last fault gave a sticky error, until they close a context.
    holders: Vec<i32>,
    is_listing_holders: bool,
    has_told_of_a_client: bool,
    /// Those that came before we began to read.
    earlier_clients: Option<Vec<i32>>,
    /// Answers that listed a client of which the log has not told.
    unexplained: u32,
}

impl Log {
    pub fn read(&mut self, line: &str) -> Option<Entry> {
        let (source, text) = line.split_once("] ").unwrap_or(("", line));
        // A server calls itself `Other` at first, and on some drivers throughout.
        let is_server_s = source.contains(" Server ") || source.contains(" Other ");
        let text = text.trim();
        let entry = self.entry(text, is_server_s);
        if is_server_s {
            self.follow_holders(text, entry);
        }
        // Up to driver 575, that line is all that is said of a client with no context.
        self.has_told_of_a_client |= text == "Creating worker thread"
            || matches!(entry, Some(Entry::Attached(_) | Entry::ContextOpened(_)));
        if text.starts_with("Starting control daemon") {
            self.earlier_clients = Some(Vec::new());
        }
        entry
    }

    /// Fills in the states that the daemon could not tell, and finds out a log that is not understood.
    /// The log must have been read since the answer came.
    pub fn compare(&mut self, servers: &mut [Server]) -> Option<Entry> {
        let clients: Vec<_> = servers.iter().flat_map(|it| &it.clients).copied().collect();
        let earlier = self.earlier_clients.get_or_insert_with(|| clients.clone());
        let is_unexplained =
            !self.has_told_of_a_client && clients.iter().any(|pid| !earlier.contains(pid));
        self.unexplained = self.unexplained.saturating_add(is_unexplained.into());
        for server in servers.iter_mut().filter(|it| it.state == UNTOLD && !is_unexplained) {
            let is_held = server.clients.iter().any(|pid| self.holders.contains(pid));
            server.state = if is_held { "FAULT" } else { "ACTIVE" }.into();
        }
        (is_unexplained && self.unexplained >= ANSWERS_OF_PATIENCE).then_some(Entry::Unreadable)
    }

    fn entry(&mut self, text: &str, is_server_s: bool) -> Option<Entry> {
        let pid_after = |start| -> Option<i32> {
            text.strip_prefix(start)?.split([',', ' ']).next()?.parse().ok()
        };
        let client = || pid_after("Client {PID: ");
        if text.starts_with("NEW CLIENT ") {
            Some(Entry::Served)
        } else if text.starts_with("Starting new server ") {
            let uid = text.rsplit_once(" for user ").and_then(|(_, uid)| uid.parse().ok());
            Some(Entry::ServerStarted { uid })
        } else if text == "User did not send valid credentials" {
            // The control daemon says the same of every client.
            is_server_s.then_some(Entry::LostNewcomer)
        } else if text.starts_with("Server is handling a fatal GPU error")
            || text.starts_with("Server has begun teardown sequence to handle a fatal GPU error")
        {
            Some(Entry::Fault)
        } else if text.starts_with("Failed to accept new client. Maximum number") {
            self.refused = self.refused.saturating_add(1);
            Some(Entry::Full)
        } else if text.ends_with("Context ID: 0} connected") {
            client().map(Entry::Attached)
        } else if text.ends_with("} connected") {
            client().map(Entry::ContextOpened)
        } else if text.ends_with("} is ACTIVE") {
            // From 580 this line has `PID:`, and repeats the one above.
            pid_after("Status of client {").map(Entry::ContextOpened)
        } else if text.contains("} exiting.") && !text.contains("Context ID: 0}") {
            client().map(Entry::ContextClosed)
        } else if text.ends_with("} exit") {
            pid_after("Client {").map(Entry::ContextClosed)
        } else if text.ends_with(" disconnected") && self.refused > 0 {
            self.refused -= 1;
            None
        } else if text.ends_with(" disconnected") {
            // Up to 575 this has no pid, so departures are left to pidfds and checks.
            pid_after("Client process ").map(Entry::Detached)
        } else if text.contains("encountered a fatal GPU error") {
            client().or(pid_after("Client process ")).map(Entry::Named)
        } else {
            None
        }
    }

    fn follow_holders(&mut self, text: &str, entry: Option<Entry>) {
        let holder = text.parse::<i32>().ok().filter(|_| self.is_listing_holders);
        self.is_listing_holders = holder.is_some() || text.ends_with("have a sticky error set:");
        self.holders.extend(holder.filter(|_| self.holders.len() < MOST_HOLDERS));
        match entry {
            // A server in FAULT opens no context.
            Some(Entry::Fault | Entry::ContextOpened(_)) => self.holders.clear(),
            Some(Entry::ContextClosed(pid)) => {
                if let Some(place) = self.holders.iter().position(|&holder| holder == pid) {
                    self.holders.swap_remove(place);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
