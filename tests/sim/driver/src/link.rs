//! A client's connection to the MPS server.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use mps_shim_sim::channel::{Channel, retry};
use mps_shim_sim::code::{self, Result};
use mps_shim_sim::machine::{self, Gpu};
use mps_shim_sim::protocol::{Admission, Caller, Newcomer, Request, Welcome};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct Link {
    channel: Channel,
    pipe_directory: PathBuf,
    /// Held from a request until its answer.
    asking: Mutex<()>,
    lost: AtomicBool,
}

impl Link {
    /// Gives nothing where no daemon lives: the process then runs outside MPS, and is not told.
    pub fn connect(newcomer: Newcomer) -> Option<Result<Self>> {
        let pipe_directory = machine::pipe_directory();
        let daemon = Channel::call_daemon(&pipe_directory, &Caller::Client(newcomer)).ok()?;
        let (asking, lost) = Default::default();
        let channel = daemon.meet_server().map_err(|_| code::CONNECTION_FAILED);
        Some(channel.map(|channel| Self { channel, pipe_directory, asking, lost }))
    }

    pub fn await_admission(&self) -> Result<(Welcome, Vec<OwnedFd>)> {
        let (admission, files): (Admission, _) =
            self.channel.receive().map_err(|_| code::CONNECTION_FAILED)?;
        Ok((admission?, files))
    }

    pub fn open_context(&self, id: usize, gpu: Gpu) -> Result<Vec<OwnedFd>> {
        Channel::call_daemon(&self.pipe_directory, &Caller::Context)
            .and_then(|daemon| daemon.meet_server())
            .map_err(|_| code::CONNECTION_FAILED)?;
        let _turn = self.asking.lock().unwrap();
        self.tell(&Request::OpenContext { id, gpu });
        let (verdict, files): (Result, _) =
            self.channel.receive().map_err(|_| code::SERVER_LOST)?;
        verdict.map(|()| files)
    }

    pub fn tell(&self, request: &Request) {
        // `await_loss` notices a server that has gone.
        let _ = self.channel.send(request, &[]);
    }

    pub fn show_meeting_memory(&self, memory: &File) {
        let _ = self.channel.send(&Request::Meets, &[memory.as_fd()]);
    }

    pub fn await_loss(&self) {
        let mut hangup = [PollFd::new(self.channel.as_fd(), PollFlags::empty())];
        let _ = retry(|| poll(&mut hangup, PollTimeout::NONE));
        self.lost.store(true, SeqCst);
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }
}
