//! Clients and their contexts, coming and going.

use std::io;
use std::os::fd::AsFd;

use mps_shim_sim::channel::Channel;
use mps_shim_sim::code;
use mps_shim_sim::device_files::{AT_INIT, Node};
use mps_shim_sim::limits::Limits;
use mps_shim_sim::machine::{self, Gpu};
use mps_shim_sim::page::SharedPage;
use mps_shim_sim::protocol::{Admission, Caller, Newcomer, Request, Welcome};
use mps_shim_sim::registry;

use super::Server;
use super::client::{Client, Context};
use super::lines;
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
            lines::refused_in_fault(pid, 0);
            return connection.send(&Admission::Err(code::SERVER_NOT_READY), &[]);
        }
        let (page, page_file) = SharedPage::create()?;
        let mut client = Client::new(pid, newcomer, page, self.entry.path())?;
        let mut files = vec![page_file];
        for node in AT_INIT {
            files.push(client.open_file(node, &self.closes)?.into());
        }
        client.connection = Some(Channel(connection.0.try_clone()?));
        self.clients.push(client);
        lines::arrived(pid, 0);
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
        match connection.receive() {
            Ok((Request::OpenContext { id, gpu }, _)) => self.open_context(index, id, gpu)?,
            Ok((Request::CloseContext { id }, _)) => self.close_context(index, id),
            Ok((Request::Allocated { gpu, mib }, _)) => {
                self.clients[index].allocated_mib[gpu.0] = mib
            }
            Ok((Request::Meets, mut files)) => {
                self.clients[index].meeting_memory = files.pop().map(Into::into)
            }
            Ok((Request::IllegalAccess { gpu, at }, _)) => {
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
            lines::refused_in_fault(pid, id);
            Err(code::SERVER_NOT_READY)
        } else if registry::is_lost(gpu) {
            Err(code::UNKNOWN)
        } else if is_full {
            let limit = self.context_limit;
            server_log!(
                "Failed to accept new client. Maximum number of clients ({limit}) reached."
            );
            // It is still attached, and this line comes again when it leaves.
            lines::disconnected(pid);
            Err(code::CLIENT_LIMIT)
        } else {
            file = Some(client.open_file(Node::Context, &self.closes)?);
            client.page.work(gpu).recover();
            client.contexts.push(Context { id, gpu, poisoned: false });
            lines::context_opened(pid, id, gpu);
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
        lines::context_closed(pid, id, left);
    }

    fn disconnect(&mut self, index: usize) {
        self.clients[index].last_gpus = self.clients[index].as_user().gpus;
        while let Some(context) = self.clients[index].contexts.last() {
            self.close_context(index, context.id);
        }
        let client = &mut self.clients[index];
        client.connection = None;
        lines::fell_silent(client.pid, 0);
        lines::disconnected(client.pid);
    }
}
