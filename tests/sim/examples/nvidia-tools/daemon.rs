//! The control daemon: it serves one connection at a time, for as long as that one takes.

use std::fs::File;
use std::io;
use std::mem;
use std::os::fd::AsFd;

use mps_shim_sim::channel::{Channel, retry};
use mps_shim_sim::clock::{self, Nanos};
use mps_shim_sim::limits::Limits;
use mps_shim_sim::machine::{self, Gpu};
use mps_shim_sim::protocol::{Caller, GREETING};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::UnixCredentials;

use crate::log::control_log;
use crate::server_process::ServerProcess;

/// How often the daemon tries again to shut down a server that is in the way.
const RETIRE_INTERVAL_MS: u16 = 50;

pub struct Daemon {
    pub gpus: Vec<Gpu>,
    /// For servers yet to start.
    pub defaults: Limits,
    pub server: Option<ServerProcess>,
    /// Set by `quit`: when to stop waiting for clients.
    pub quit_by: Option<Nanos>,
    pub is_v3: bool,
    pub server_name: Option<String>,
    multi_user: bool,
    pub server_log: Option<File>,
    pending: Vec<(UnixCredentials, Caller, Channel)>,
}

impl Daemon {
    pub fn new(multi_user: bool, is_v3: bool, server_log: Option<File>) -> Self {
        let gpus = machine::visible(&machine::gpus());
        let defaults = Limits::default().with_environment(&gpus);
        let pending = Vec::new();
        Self {
            gpus,
            defaults,
            server: None,
            quit_by: None,
            is_v3,
            server_name: None,
            multi_user,
            server_log,
            pending,
        }
    }

    pub fn serve(mut self, listener: &Channel) -> io::Result<()> {
        while !self.quit_by.is_some_and(|time| self.server.is_none() || clock::now() > time) {
            let retiring = !self.pending.is_empty() || self.quit_by.is_some();
            if let Some(server) = self.server.as_ref().filter(|_| retiring) {
                server.retire_if_unused();
            }
            let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            let called = retry(|| poll(&mut waiting, retiring.then_some(RETIRE_INTERVAL_MS)))? > 0;
            self.server.take_if(ServerProcess::has_exited);
            if called {
                control_log!("Accepting connection...");
                if self.answer(listener.accept()?).is_err() {
                    control_log!("User did not send valid credentials");
                }
            }
            self.place_pending();
        }
        control_log!("Exit with status 0");
        Ok(())
    }

    pub fn start_server(&mut self, uid: u32) {
        if self.server.is_none() {
            self.server = ServerProcess::start(uid, &self.defaults, self.server_log.as_ref())
                .inspect_err(|error| control_log!("Failed to start a server: {error}"))
                .ok();
        }
    }

    fn answer(&mut self, connection: Channel) -> io::Result<()> {
        connection.send_packet(GREETING, &[])?;
        let peer = connection.peer()?;
        let caller = connection.receive()?.0;
        if !matches!(caller, Caller::Tool) {
            let state = match &self.server {
                Some(server) if self.serves(server, peer.uid()) => "Server already exists",
                _ => "Server is not ready, push client to pending list",
            };
            control_log!("NEW CLIENT {} from user {}: {state}", peer.pid(), peer.uid());
        }
        match caller {
            Caller::Tool => self.converse(&connection),
            Caller::Client(_) => self.pending.push((peer, caller, connection)),
            Caller::Context => self
                .server
                .iter()
                .for_each(|s| s.hand_over(peer.pid(), Caller::Context, &connection)),
        }
        Ok(())
    }

    fn converse(&mut self, tool: &Channel) {
        control_log!("NEW UI");
        while let Ok((command, _)) = tool.receive::<String>() {
            control_log!("Cmd:{command}");
            let lines = self.execute(&command);
            lines.iter().for_each(|line| control_log!("{line}"));
            let _ = tool.send(&lines, &[]);
        }
        control_log!("UI closed");
    }

    fn serves(&self, server: &ServerProcess, uid: u32) -> bool {
        self.multi_user || server.uid == uid
    }

    /// A client of another uid stays pending, and so hangs, until the server has gone.
    /// One that has died meanwhile is handed over all the same.
    fn place_pending(&mut self) {
        for (peer, caller, connection) in mem::take(&mut self.pending) {
            if self.quit_by.is_some() {
                continue;
            }
            self.start_server(peer.uid());
            match &self.server {
                Some(server) if self.serves(server, peer.uid()) => {
                    server.hand_over(peer.pid(), caller, &connection)
                }
                Some(_) => self.pending.push((peer, caller, connection)),
                None => {}
            }
        }
    }
}
