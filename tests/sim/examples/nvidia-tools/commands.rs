//! The control daemon's commands. `terminate_client` is absent, since mps-shim never sends it.

use mps_shim_sim::clock::{self, MILLISECOND, Nanos};
use mps_shim_sim::limits::{self, Limits};
use mps_shim_sim::machine;

use crate::daemon::Daemon;
use crate::dialect;
use crate::server_process::ServerProcess;

impl Daemon {
    pub fn execute(&mut self, command: &str) -> Vec<String> {
        let words: Vec<&str> = command.split_whitespace().collect();
        if self.is_v3 {
            return self.execute_3(&words);
        }
        self.try_execute(&words).unwrap_or_else(|complaint| vec![complaint])
    }

    fn try_execute(&mut self, words: &[&str]) -> Result<Vec<String>, String> {
        let invalid = || format!("Invalid argument to {}", words[0]);
        let mut lines = Vec::new();
        match *words {
            [] => {}
            ["get_server_list"] => lines.extend(self.server.iter().map(|s| s.pid().to_string())),
            ["get_server_status", pid] if dialect::has_server_status() => {
                let faulted = self.server_with(pid)?.ask().faulted;
                lines.push(if faulted { "FAULT" } else { "ACTIVE" }.into());
            }
            ["get_client_list", pid] => {
                let clients = self.server_with(pid)?.ask().clients;
                lines.extend(clients.iter().map(|client| client.pid.to_string()));
            }
            ["start_server", "-uid", uid] => self.start_server(uid.parse().map_err(|_| invalid())?),
            ["set_default_active_thread_percentage", share] => {
                self.defaults.thread_percentage =
                    Some(limits::percentage(share).ok_or_else(invalid)?);
                lines.push(percentage(&self.defaults));
            }
            ["get_default_active_thread_percentage"] => lines.push(percentage(&self.defaults)),
            ["get_active_thread_percentage", pid] => {
                lines.push(percentage(&self.server_with(pid)?.limits));
            }
            ["set_default_device_pinned_mem_limit", device, size] => {
                let index = self.host_index(device)?;
                self.defaults.memory_mib[index] =
                    Some(limits::mebibytes(size).ok_or_else(invalid)?);
            }
            ["get_default_device_pinned_mem_limit", device] => {
                lines.push(size(self.defaults.memory_mib[self.host_index(device)?]));
            }
            ["get_device_pinned_mem_limit", pid, device] => {
                let index = self.host_index(device)?;
                lines.push(size(self.server_with(pid)?.limits.memory_mib[index]));
            }
            ["set_active_thread_percentage", pid, share] => {
                let limits = &mut self.server_with(pid)?.limits;
                limits.thread_percentage = Some(limits::percentage(share).ok_or_else(invalid)?);
                lines.push(percentage(limits));
            }
            ["set_device_pinned_mem_limit", pid, device, size] => {
                let (index, size) =
                    (self.host_index(device)?, limits::mebibytes(size).ok_or_else(invalid)?);
                self.server_with(pid)?.limits.memory_mib[index] = Some(size);
            }
            ["quit"] => self.quit_by = Some(Nanos::MAX),
            ["quit", "-t", seconds] => {
                let seconds: u32 = seconds.parse().map_err(|_| invalid())?;
                self.quit_by = Some(clock::now() + Nanos::from(seconds) * 1000 * MILLISECOND);
            }
            [name, ..] => lines.push(format!("Unknown command \"{name}\"")),
        }
        Ok(lines)
    }

    fn server_with(&mut self, pid: &str) -> Result<&mut ServerProcess, String> {
        let server = self.server.as_mut().filter(|server| server.pid().to_string() == pid);
        server.ok_or_else(|| format!("Server {pid} not found"))
    }

    fn host_index(&self, device: &str) -> Result<usize, String> {
        let position = machine::find(&self.gpus, device);
        position
            .map(|position| self.gpus[position].0)
            .ok_or_else(|| format!("Invalid device {device}"))
    }
}

fn percentage(limits: &Limits) -> String {
    format!("{:.1}", limits.thread_percentage.unwrap_or(100.0))
}

fn size(mebibytes: Option<u64>) -> String {
    match mebibytes.unwrap_or(0) {
        size if size > 0 && size.is_multiple_of(1024) => format!("{}G", size / 1024),
        size => format!("{size}M"),
    }
}
