//! What a control daemon's log tells that its answers do not, or cannot once it is wedged.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::mem;

/// What the daemon's log has shown since the last check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct News {
    pub served_a_client: bool,
    pub turned_away_as_full: bool,
    pub faults: u64,
}

#[derive(Default)]
pub struct Log {
    /// For whom the latest server was started.
    pub server_uid: Option<u32>,
    news: News,
    attached: BTreeSet<i32>,
    /// Attached clients outside this pid namespace, once the log has shown that it reports clients.
    unseen: Option<usize>,
    /// Clients refused for want of a place, each of which is reported as disconnected twice.
    refused: usize,
    has_lost_a_newcomer: bool,
}

impl Log {
    /// Gives the pid that the line blames for a fault.
    pub fn read(&mut self, line: &str) -> Option<i32> {
        let (source, text) = line.split_once("] ").unwrap_or(("", line));
        let text = text.trim();
        let pid_after = |start| -> Option<i32> {
            text.strip_prefix(start)?.split([',', ' ']).next()?.parse().ok()
        };
        if text.starts_with("NEW CLIENT ") {
            self.news.served_a_client = true;
        } else if text.starts_with("Starting new server ") {
            self.server_uid = text.rsplit_once(" for user ").and_then(|(_, uid)| uid.parse().ok());
            self.has_lost_a_newcomer = false;
        } else if text == "User did not send valid credentials" {
            // The control daemon says the same of every client.
            self.has_lost_a_newcomer |= source.contains(" Server ");
        } else if text.starts_with("Server is handling a fatal GPU error") {
            self.news.faults += 1;
        } else if text.starts_with("Failed to accept new client. Maximum number") {
            self.news.turned_away_as_full = true;
            self.refused += 1;
        } else if text.ends_with("Context ID: 0} connected") {
            let unseen = self.unseen.get_or_insert(0);
            match pid_after("Client {PID: ")? {
                pid @ 1.. => drop(self.attached.insert(pid)),
                _ => *unseen += 1,
            }
        } else if text.ends_with(" disconnected") && self.refused > 0 {
            self.refused -= 1;
        } else if text.ends_with(" disconnected") {
            match pid_after("Client process ")? {
                pid @ 1.. => drop(self.attached.remove(&pid)),
                _ => self.unseen = self.unseen.map(|count| count.saturating_sub(1)),
            }
        } else if text.contains("encountered a fatal GPU error") {
            return pid_after("Client {PID: ");
        }
        None
    }

    /// A failure to answer, with its cause if the log has one.
    pub fn explain(&self, failure: &impl Display) -> String {
        match self.has_lost_a_newcomer {
            true => {
                format!("{failure}: a client died while it attached, which leaves the server stuck")
            }
            false => failure.to_string(),
        }
    }

    pub fn take_news(&mut self) -> News {
        mem::take(&mut self.news)
    }

    /// Whether any client may be running, given those that the daemon listed when it last answered.
    pub fn is_occupied(&mut self, listed: &[i32], is_running: impl Fn(i32) -> bool) -> bool {
        self.attached.retain(|&pid| is_running(pid));
        let unseen = self.unseen.map_or(listed.iter().any(|&pid| pid <= 0), |count| count > 0);
        unseen || !self.attached.is_empty() || listed.iter().any(|&pid| pid > 0 && is_running(pid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(log: &mut Log, text: &str) -> Option<i32> {
        log.read(&format!("[2026-01-01 06:12:07.056 Server   689] {text}"))
    }

    #[test]
    fn a_fault_is_counted_once_with_the_pid_that_it_blames() {
        let mut log = Log::default();
        let lines = [
            "Client {PID: 699, Context: 1} encountered a fatal GPU error.",
            "Server is handling a fatal GPU error.",
            "Client {PID: 700, Context ID: 1} on device 0 to be torn down",
            "Failed to accept client {PID: 701, Context ID: 0} with status 807",
        ];
        assert_eq!(lines.map(|line| read(&mut log, line)), [Some(699), None, None, None]);
        assert_eq!(log.take_news(), News { faults: 1, ..News::default() });
        assert_eq!(log.take_news(), News::default());
    }

    #[test]
    fn a_client_that_came_after_the_last_answer_occupies_the_daemon() {
        let mut log = Log::default();
        read(&mut log, "Client {PID: 7, Context ID: 0} connected");
        assert!(log.is_occupied(&[], |_| true));
        assert!(!log.is_occupied(&[7], |_| false));
    }

    #[test]
    fn a_client_refused_as_one_too_many_leaves_only_once() {
        let mut log = Log::default();
        for text in [
            "Client {PID: 0, Context ID: 0} connected",
            "Client {PID: 0, Context ID: 0} connected",
            "Failed to accept new client. Maximum number of clients (48) reached.",
            "Client process 0 disconnected",
            "Client process 0 disconnected",
        ] {
            read(&mut log, text);
        }
        assert!(log.take_news().turned_away_as_full);
        assert!(log.is_occupied(&[], |_| false));
    }

    #[test]
    fn only_the_server_s_complaint_of_credentials_explains_a_silence() {
        let (mut log, complaint) = (Log::default(), "User did not send valid credentials");
        log.read(&format!("[2026-01-01 06:12:07.056 Control   680] {complaint}"));
        assert_eq!(log.explain(&"silent"), "silent");
        read(&mut log, complaint);
        assert!(log.explain(&"silent").contains("died while it attached"));
    }

    #[test]
    fn clients_that_cannot_be_seen_are_there_until_the_log_says_otherwise() {
        let mut log = Log::default();
        assert!(log.is_occupied(&[0], |_| false));
        for _ in 0..2 {
            read(&mut log, "Client {PID: 0, Context ID: 0} connected");
        }
        for occupied in [true, false] {
            read(&mut log, "Client process 0 disconnected");
            assert_eq!(log.is_occupied(&[0, 0], |_| false), occupied);
        }
    }
}
