//! The MPS server's loop.

mod client;
mod fault;
mod lines;
mod requests;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{process, thread};

use mps_shim_sim::channel::{Channel, retry};
use mps_shim_sim::clock::{self, Nanos};
use mps_shim_sim::machine::{self, GPU_NAME, Gpu};
use mps_shim_sim::protocol::Order;
use mps_shim_sim::registry::{self, Entry, Record, User};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::inotify::{InitFlags, Inotify};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use self::client::Client;
use crate::log::server_log;

pub const PROGRAM: &str = registry::SERVER;

struct Server {
    gpus: Vec<Gpu>,
    context_limit: usize,
    clients: Vec<Client>,
    /// Illegal accesses that queued kernels will make: when, where and whose.
    coming_faults: Vec<(Nanos, Gpu, i32)>,
    /// One instance for all device files, since only then do closes keep their order.
    closes: Inotify,
    entry: Entry,
    /// A caller died before the handshake. Clients are served on, and the daemon never again.
    is_stuck: bool,
}

pub fn main() -> io::Result<()> {
    // The end of the link would not reach a stopped server.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_name(c"nvidia-cuda-mps")?;
    let daemon = Channel(io::stdin().as_fd().try_clone_to_owned()?);
    let gpus = machine::visible(&machine::gpus());
    if let Some(code) = gpus.iter().find_map(|&gpu| refusal(gpu)) {
        server_log!("Failed to start : {code}");
        return Ok(());
    }
    let mut server = Server {
        gpus,
        context_limit: machine::setting("MPS_SIM_CLIENT_LIMIT").unwrap_or(48),
        clients: Vec::new(),
        coming_faults: Vec::new(),
        closes: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
        entry: Entry::claim()?,
        is_stuck: false,
    };
    thread::sleep(Duration::from_millis(machine::setting("MPS_SIM_SERVER_START_MS").unwrap_or(0)));
    for device in 0..server.gpus.len() {
        server_log!("Creating server context on device {device} ({GPU_NAME})");
    }
    server_log!("Server has started");
    server.publish()?;
    daemon.send(&server.entry.path(), &[])?;
    server.serve(&daemon)
}

/// Why the GPU takes no further server. The words are a guess.
fn refusal(gpu: Gpu) -> Option<&'static str> {
    if registry::is_lost(gpu) {
        return Some("unknown error");
    }
    let is_taken = || registry::living().any(|record| record.owner.gpus.contains(&gpu));
    if registry::compute_mode(gpu).starts_with("Exclusive") && is_taken() {
        return Some("CUDA-capable device(s) is/are busy or unavailable");
    }
    (registry::used_mib(gpu) + registry::SERVER_MIB > machine::MEMORY_MIB)
        .then_some("out of memory")
}

impl Server {
    fn serve(&mut self, daemon: &Channel) -> io::Result<()> {
        loop {
            let (ordered, callers) = self.wait(daemon)?;
            self.raise_due_faults()?;
            self.notice_closes()?;
            for index in callers {
                self.answer(index)?;
            }
            self.clients.retain(|client| !client.is_forgotten());
            if ordered {
                match daemon.receive() {
                    Ok((Order::Meet(pid, caller, limits), mut files)) => {
                        self.meet(pid, caller, *limits, Channel(files.remove(0)))
                    }
                    Ok((Order::Ping, _)) => self.publish().and_then(|()| daemon.send(&(), &[]))?,
                    Ok((Order::Retire, _)) if self.connected().next().is_some() => {}
                    Ok((Order::Retire, _)) | Err(_) => return Ok(()),
                }
            }
            self.publish()?;
        }
    }

    /// Gives whether the daemon has something to say, and which clients have.
    fn wait(&self, daemon: &Channel) -> io::Result<(bool, Vec<usize>)> {
        let (indices, connections): (Vec<_>, Vec<_>) = (self.clients.iter().enumerate())
            .filter_map(|(index, client)| Some((index, client.connection.as_ref()?.as_fd())))
            .unzip();
        let sources = [daemon.as_fd(), self.closes.as_fd()].into_iter().chain(connections);
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        if self.is_stuck {
            sources[0].set_events(PollFlags::empty());
        }
        let timeout = self.coming_faults.iter().map(|&(time, ..)| clock::until(time)).min();
        retry(|| ppoll(&mut sources, timeout.map(Into::into), None))?;
        let is_ready = |position: usize| sources[position].any() == Some(true);
        let callers = (2..).zip(indices).filter(|&(position, _)| is_ready(position));
        Ok((is_ready(0), callers.map(|(_, index)| index).collect()))
    }

    fn connected(&self) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(|client| client.connection.is_some())
    }

    /// Comes before each answer, so that the control tool never lags behind what a client knows.
    fn publish(&self) -> io::Result<()> {
        self.entry.publish(&Record {
            owner: User {
                pid: process::id() as i32,
                program: PROGRAM.into(),
                gpus: self.gpus.clone(),
                ..User::default()
            },
            clients: self.connected().map(Client::as_user).collect(),
            lingering: self.clients.iter().filter_map(Client::as_lingering).collect(),
            faulted: self.is_faulted(),
        })
    }
}
