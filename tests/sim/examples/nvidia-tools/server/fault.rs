//! Faults, which reach every context on a GPU.

use std::io;

use mps_shim_sim::machine::{self, Gpu};
use mps_shim_sim::{clock, code};

use super::{Server, lines};

impl Server {
    pub(super) fn is_faulted(&self) -> bool {
        self.clients.iter().flat_map(|client| &client.contexts).any(|context| context.poisoned)
    }

    pub(super) fn raise_due_faults(&mut self) -> io::Result<()> {
        let now = clock::now();
        while let Some(&(_, gpu, pid)) = self.coming_faults.iter().find(|fault| fault.0 <= now) {
            self.fault(gpu, |candidate| candidate == pid)?;
        }
        Ok(())
    }

    pub(super) fn notice_closes(&mut self) -> io::Result<()> {
        for event in self.closes.read_events().unwrap_or_default() {
            for index in 0..self.clients.len() {
                let dead = self.clients[index].pid;
                let harmed = self.clients[index].file_closed(event.wd, &self.gpus);
                for gpu in harmed.into_iter().filter(|_| !machine::is_on("MPS_SIM_HARMLESS")) {
                    // Like the real server, it blames a neighbour for a bad death.
                    self.fault(gpu, |candidate| candidate != dead)?;
                }
            }
        }
        Ok(())
    }

    fn fault(&mut self, gpu: Gpu, is_blamed: impl Fn(i32) -> bool) -> io::Result<()> {
        self.coming_faults.retain(|fault| fault.1 != gpu);
        let mut victims = Vec::new();
        for client in &mut self.clients {
            for context in client.contexts.iter_mut().filter(|context| context.gpu == gpu) {
                context.poisoned = true;
                victims.push((client.pid, context.id));
            }
        }
        if let Some(&blamed) = victims.iter().find(|(pid, _)| is_blamed(*pid)).or(victims.first()) {
            let device = self.gpus.iter().position(|&own| own == gpu).unwrap_or_default();
            lines::fault(device, blamed, &victims);
        }
        self.publish()?;
        for client in &self.clients {
            client.page.work(gpu).poison(code::ILLEGAL_ADDRESS);
            client.page.wake();
        }
        Ok(())
    }
}
