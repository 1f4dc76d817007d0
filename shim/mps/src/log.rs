//! What a control daemon's log tells that its answers do not, or cannot once it is wedged.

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
}

#[derive(Default)]
pub struct Log {
    /// Clients refused for want of a place, each of which is reported as disconnected twice.
    refused: usize,
}

impl Log {
    pub fn read(&mut self, line: &str) -> Option<Entry> {
        let (source, text) = line.split_once("] ").unwrap_or(("", line));
        let text = text.trim();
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
            source.contains(" Server ").then_some(Entry::LostNewcomer)
        } else if text.starts_with("Server is handling a fatal GPU error") {
            Some(Entry::Fault)
        } else if text.starts_with("Failed to accept new client. Maximum number") {
            self.refused += 1;
            Some(Entry::Full)
        } else if text.ends_with("Context ID: 0} connected") {
            client().map(Entry::Attached)
        } else if text.ends_with("} connected") {
            client().map(Entry::ContextOpened)
        } else if text.contains("} exiting.") && !text.contains("Context ID: 0}") {
            client().map(Entry::ContextClosed)
        } else if text.ends_with(" disconnected") && self.refused > 0 {
            self.refused -= 1;
            None
        } else if text.ends_with(" disconnected") {
            pid_after("Client process ").map(Entry::Detached)
        } else if text.contains("encountered a fatal GPU error") {
            client().map(Entry::Named)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Entry::*;
    use super::*;

    fn read(source: &str, texts: &[&str]) -> Vec<Entry> {
        let mut log = Log::default();
        let read = |text| log.read(&format!("[2026-01-01 06:12:07.056 {source}   689] {text}"));
        texts.iter().filter_map(read).collect()
    }

    #[test]
    fn a_fault_is_told_once_with_the_pid_that_it_names() {
        let lines = [
            "Client {PID: 699, Context: 1} encountered a fatal GPU error.",
            "Server is handling a fatal GPU error.",
            "Client {PID: 700, Context ID: 1} on device 0 to be torn down",
            "Failed to accept client {PID: 701, Context ID: 0} with status 807",
        ];
        assert_eq!(read("Server", &lines), [Named(699), Fault]);
    }

    #[test]
    fn a_client_is_followed_from_its_arrival_to_its_departure() {
        let lines = [
            "Client {PID: 7, Context ID: 0} connected",
            "Client {PID: 7, Context ID: 10} connected",
            "Client {PID: 7, Context ID: 10} exiting. Number of active client contexts is 0.",
            "Client process 7 disconnected",
        ];
        let life = [Attached(7), ContextOpened(7), ContextClosed(7), Detached(7)];
        assert_eq!(read("Server", &lines), life);
    }

    #[test]
    fn a_client_refused_as_one_too_many_leaves_only_once() {
        let lines = [
            "Failed to accept new client. Maximum number of clients (48) reached.",
            "Client process 0 disconnected",
            "Client process 0 disconnected",
        ];
        assert_eq!(read("Server", &lines), [Full, Detached(0)]);
    }

    #[test]
    fn only_the_server_s_complaint_of_credentials_tells_of_a_death() {
        let complaint = ["User did not send valid credentials"];
        assert_eq!(read("Control", &complaint), []);
        assert_eq!(read("Server", &complaint), [LostNewcomer]);
    }
}
