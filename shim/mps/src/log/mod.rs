//! What a control daemon's log tells that its answers do not, or cannot once it is wedged.
//!
//! | Driver | A context opens | The culprit | A fault begins |
//! |---|---|---|---|
//! | 535 to 575 | `Status of client {7, 1} is ACTIVE` | `Client process 7 …` | `Server is handling …` |
//! | 580 | `Client {PID: 7, Context ID: 1} connected` | `Client {PID: 7, …` | The same |
//! | 590, 595 | The same | The same | `Server has begun teardown …` |

use std::mem;

use mps_shim_protocol::Gpu;

use super::control::{Server, UNTOLD};

/// How many answers must list an unlogged client before the log counts as not understood. One is
/// not enough, since a server may list a client just before it logs it.
const UNEXPLAINED_ANSWERS_LIMIT: u32 = 2;
const MOST_POISONED: usize = 1024;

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
    /// The context that the client has just opened is on this GPU.
    ContextLocated {
        pid: i32,
        device: DeviceUuid,
    },
    ContextClosed(i32),
    Detached(i32),
    /// A client was refused because the server has no free slot.
    Full,
    /// The client that the server blames for the fault that follows.
    Named(i32),
    Fault,
    /// The fault is on the server's GPU with this number.
    DeviceReset(usize),
    /// Somebody has told the control daemon or its server to quit, and was not refused.
    Quitting,
}

/// Why a log can't be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogTrouble {
    /// Clients have come, and no line that is understood has told of any.
    NotUnderstood,
    /// The control daemon used to log each question, and has answered one without a line.
    Silent,
}

/// A GPU's UUID, however it is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceUuid(u128);

impl DeviceUuid {
    /// Reads `GPU-8f447d8a-e03f-…`, and also four words as in `0x8f447d8a-0xe03f6ad2-…`.
    pub fn parse(text: &str) -> Option<Self> {
        let parts = text.split('-').filter(|part| !["GPU", "MIG"].contains(part));
        let pad =
            |part: &str| part.strip_prefix("0x").map_or(part.into(), |it| format!("{it:0>8}"));
        u128::from_str_radix(&parts.map(pad).collect::<String>(), 16).ok().map(Self)
    }

    pub fn is(self, gpu: &Gpu) -> bool {
        Self::parse(&gpu.0) == Some(self)
    }
}

/// A line that is a bare number belongs to the list that an earlier line began.
#[derive(Clone, Copy, PartialEq)]
enum List {
    DevicesToReset,
    PoisonedClients,
}

#[derive(Default)]
pub struct Log {
    /// Clients that were refused for lack of a slot. The log reports each of them as disconnected
    /// twice.
    refused: usize,
    /// The clients to which the last fault gave a sticky error, until they close a context.
    poisoned: Vec<i32>,
    list: Option<List>,
    /// The GPU of the context that the server is making.
    associated: Option<DeviceUuid>,
    /// The control daemon's last line was a command to quit.
    is_quit_asked: bool,
    has_told_of_a_client: bool,
    /// The clients that attached before we began to read the log.
    earlier_clients: Option<Vec<i32>>,
    /// Answers that listed a client of which the log has not told.
    unexplained: u32,
    has_logged_a_command: bool,
    has_grown_since_answer: bool,
}

/// The command that the control daemon echoes in this line, whoever sent it.
pub fn command_in(line: &str) -> Option<&str> {
    Some(line.split_once("] ")?.1.strip_prefix("Cmd:")?.trim())
}

impl Log {
    pub fn read(&mut self, line: &str) -> Option<Entry> {
        let (source, text) = line.split_once("] ").unwrap_or(("", line));
        // A server calls itself `Other` at first, and on some drivers throughout.
        let is_from_server = source.contains(" Server ") || source.contains(" Other ");
        let text = text.trim();
        self.has_grown_since_answer = true;
        let entry = self.entry(text, is_from_server);
        let further = match is_from_server {
            true => self.follow_fault(text, entry),
            false => self.follow_commands(text, command_in(line)),
        };
        // Up to driver 575, that line is all that is said of a client with no context.
        self.has_told_of_a_client |= text == "Creating worker thread"
            || matches!(entry, Some(Entry::Attached(_) | Entry::ContextOpened(_)));
        if text.starts_with("Starting control daemon") {
            self.earlier_clients = Some(Vec::new());
        }
        further.or(entry)
    }

    /// Fills in the states that the daemon could not tell, and says if the log can't be relied on.
    /// The log must have been read since the answer came.
    pub fn compare(&mut self, servers: &mut [Server]) -> Option<LogTrouble> {
        let clients: Vec<_> = servers.iter().flat_map(|it| &it.clients).copied().collect();
        let earlier = self.earlier_clients.get_or_insert_with(|| clients.clone());
        let is_unexplained =
            !self.has_told_of_a_client && clients.iter().any(|pid| !earlier.contains(pid));
        self.unexplained = self.unexplained.saturating_add(is_unexplained.into());
        for server in servers.iter_mut().filter(|it| it.state == UNTOLD && !is_unexplained) {
            let is_faulted = server.clients.iter().any(|pid| self.poisoned.contains(pid));
            server.state = if is_faulted { "FAULT" } else { "ACTIVE" }.into();
        }
        if !mem::take(&mut self.has_grown_since_answer) && self.has_logged_a_command {
            return Some(LogTrouble::Silent);
        }
        let is_lost = !self.has_told_of_a_client && self.unexplained >= UNEXPLAINED_ANSWERS_LIMIT;
        is_lost.then_some(LogTrouble::NotUnderstood)
    }

    fn entry(&mut self, text: &str, is_from_server: bool) -> Option<Entry> {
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
            is_from_server.then_some(Entry::LostNewcomer)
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
            // From driver 580 this line has `PID:`, and an earlier line has reported the context
            // already.
            let located = pid_after("Status of client {PID: ").zip(self.associated.take());
            let located = located.map(|(pid, device)| Entry::ContextLocated { pid, device });
            located.or(pid_after("Status of client {").map(Entry::ContextOpened))
        } else if let Some(device) = text.strip_suffix(") is associated") {
            self.associated = device.rsplit_once("(uuid ").and_then(|it| DeviceUuid::parse(it.1));
            None
        } else if text.contains("} exiting.") && !text.contains("Context ID: 0}") {
            client().map(Entry::ContextClosed)
        } else if text.ends_with("} exit") {
            pid_after("Client {").map(Entry::ContextClosed)
        } else if text.ends_with(" disconnected") && self.refused > 0 {
            self.refused -= 1;
            None
        } else if text.ends_with(" disconnected") {
            // Up to driver 575 this line has no pid, so departures are found by pidfds and checks.
            pid_after("Client process ").map(Entry::Detached)
        } else if text.contains("encountered a fatal GPU error") {
            client().or(pid_after("Client process ")).map(Entry::Named)
        } else {
            None
        }
    }

    /// Reads the two lists that follow a fault.
    fn follow_fault(&mut self, text: &str, entry: Option<Entry>) -> Option<Entry> {
        match (self.list, text.parse::<i32>()) {
            (Some(List::DevicesToReset), Ok(number)) => {
                return number.try_into().ok().map(Entry::DeviceReset);
            }
            (Some(List::PoisonedClients), Ok(pid)) => {
                self.poisoned.extend((self.poisoned.len() < MOST_POISONED).then_some(pid))
            }
            _ if text.ends_with("devices will be reset:") => self.list = Some(List::DevicesToReset),
            _ if text.ends_with("have a sticky error set:") => {
                self.list = Some(List::PoisonedClients)
            }
            _ => self.list = None,
        }
        match entry {
            // A server in FAULT opens no context.
            Some(Entry::Fault | Entry::ContextOpened(_)) => self.poisoned.clear(),
            Some(Entry::ContextClosed(pid)) => {
                if let Some(place) = self.poisoned.iter().position(|&other| other == pid) {
                    self.poisoned.swap_remove(place);
                }
            }
            _ => {}
        }
        None
    }

    /// The control daemon logs a command before it decides on it, and a refusal on the next line.
    fn follow_commands(&mut self, text: &str, command: Option<&str>) -> Option<Entry> {
        self.has_logged_a_command |= command.is_some();
        let verb = command.and_then(|command| command.split_whitespace().next());
        let asks_to_quit = matches!(verb, Some("quit" | "shutdown_server"));
        let is_refusal = ["privilege", "not found", "Unknown command", "Invalid"]
            .iter()
            .any(|words| text.contains(words));
        let was_asked = mem::replace(&mut self.is_quit_asked, asks_to_quit);
        (was_asked && !is_refusal).then_some(Entry::Quitting)
    }
}

#[cfg(test)]
mod tests;
