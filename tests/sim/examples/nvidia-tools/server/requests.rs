//! Clients and their contexts, coming and going. The log's spelling is the real server's.

use std::io;
use std::os::fd::AsFd;

use mps_shim_sim::channel::Channel;
use mps_shim_sim::code::{self, Code};
use mps_shim_sim::device_files::{AT_INIT, Node};
use mps_shim_sim::limits::Limits;
use mps_shim_sim::machine::{self, GPU_NAME, Gpu};
use mps_shim_sim::page::SharedPage;
use mps_shim_sim::protocol::{Admission, Caller, Newcomer, Request, Welcome};

use super::Server;
use super::client::{Client, Context};
use crate::log::server_log;

impl Server {
    pub(super) fn meet(&mut self, pid: i32, caller: Caller, limits: Limits, connection: Channel) {
        server_log!("Received new client request");
        if connection.shake_hands().is_err() {
            server_log!("User did not send valid credentials");
            self.is_stuck = true;
        } else if let Caller::Client(newcomer) = caller
            && let Err(error) = self.admit(pid, newcomer, limits, connection)
        {
            server_log!("Failed to accept client: {error}");
        }
    }

    fn admit(
        &mut self,
        pid: i32,
        newcomer: Newcomer,
        limits: Limits,
        connection: Channel,
    ) -> io::Result<()> {
        if self.is_faulted() {
            return connection.send(&Admission::Err(refuse_in_fault(pid, 0)), &[]);
        }
        let (page, page_file) = SharedPage::create()?;
        let mut client = Client::new(pid, newcomer, page, self.entry.path())?;
        let mut files = vec![page_file];
        for node in AT_INIT {
            files.push(client.open_file(node, &self.closes)?.into());
        }
        client.connection = Some(Channel(connection.0.try_clone()?));
        self.clients.push(client);
        log_arrival(pid, 0);
        self.publish()?;
        let welcome = Welcome {
            gpus: self.gpus.clone(),
            limits,
            shared_memory: machine::shared_memory_identity(),
        };
        connection.send(&Admission::Ok(welcome), &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    pub(super) fn answer(&mut self, index: usize) -> io::Result<()> {
        let client = &self.clients[index];
        let Some(connection) = &client.connection else { return Ok(()) };
        match connection.receive().map(|(request, _)| request) {
            Ok(Request::OpenContext { id, gpu }) => self.open_context(index, id, gpu)?,
            Ok(Request::CloseContext { id }) => self.close_context(index, id),
            Ok(Request::IllegalAccess { gpu, at }) => {
                self.coming_faults.push((at, gpu, client.pid))
            }
            Err(_) => self.disconnect(index),
        }
        Ok(())
    }

    fn open_context(&mut self, index: usize, id: usize, gpu: Gpu) -> io::Result<()> {
        let contexts = self.clients.iter().flat_map(|client| &client.contexts);
        let is_full = contexts.filter(|context| context.gpu == gpu).count() >= self.context_limit;
        let is_faulted = self.is_faulted();
        let client = &mut self.clients[index];
        let (pid, mut file) = (client.pid, None);
        let verdict = if is_faulted {
            Err(refuse_in_fault(pid, id))
        } else if is_full {
            let limit = self.context_limit;
            server_log!(
                "Failed to accept new client. Maximum number of clients ({limit}) reached."
            );
            // It is still attached, and this line comes again when it leaves.
            server_log!("Client process {pid} disconnected");
            Err(code::CLIENT_LIMIT)
        } else {
            file = Some(client.open_file(Node::Context, &self.closes)?);
            client.page.work(gpu).recover();
            client.contexts.push(Context { id, gpu, poisoned: false });
            log_arrival(pid, id);
            server_log!("Device {GPU_NAME} (uuid {}) is associated", gpu.uuid());
            server_log!("Status of client {{PID: {pid}, Context ID: {id}}} is ACTIVE");
            Ok(())
        };
        self.publish()?;
        if let Some(connection) = &self.clients[index].connection {
            // A client that has died meanwhile is noticed in the next round.
            let _ = connection.send(&verdict, file.as_ref().map(AsFd::as_fd).as_slice());
        }
        Ok(())
    }

    fn close_context(&mut self, index: usize, id: usize) {
        self.clients[index].contexts.retain(|context| context.id != id);
        let pid = self.clients[index].pid;
        let left: usize = self.clients.iter().map(|client| client.contexts.len()).sum();
        log_silence(pid, id);
        server_log!(
            "Client {{PID: {pid}, Context ID: {id}}} exiting. Number of active client contexts is {left}."
        );
    }

    fn disconnect(&mut self, index: usize) {
        self.clients[index].last_gpus = self.clients[index].as_user().gpus;
        while let Some(context) = self.clients[index].contexts.last() {
            self.close_context(index, context.id);
        }
        let client = &mut self.clients[index];
        client.connection = None;
        log_silence(client.pid, 0);
        server_log!("Client process {} disconnected", client.pid);
    }
}

fn refuse_in_fault(pid: i32, id: usize) -> Code {
    let (client, code) =
        (format!("client {{PID: {pid}, Context ID: {id}}}"), code::SERVER_NOT_READY);
    server_log!("Server teardown in progress. Refusing to accept new {client}");
    server_log!("Failed to accept {client} with status {code}");
    code
}

fn log_arrival(pid: i32, id: usize) {
    server_log!("Client {{PID: {pid}, Context ID: {id}}} connected");
    server_log!("Creating worker thread for client {{PID: {pid}, Context ID: {id}}}");
}

fn log_silence(pid: i32, id: usize) {
    server_log!(
        "Server failed to recevie command with status 806, assuming client {{PID: {pid}, Context ID: {id}}} exit"
    );
}
