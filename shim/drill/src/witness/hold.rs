//! One thread for each victim, from its first request until its descriptors may go.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use tempfile::TempDir;

use super::announce;
use super::observer::{Observer, Stamp, VICTIMS_WORDS};
use super::protocol::{self, Answer, Event, Place, Request, now};
use crate::{LONGEST_QUEUE, PATIENCE};

/// Work has ended once it has written nothing for this long.
const QUIET: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(10);
/// Where the end of the work cannot be seen, the hold lasts for twice the queue and this much more.
const BLIND_ALLOWANCE: Duration = Duration::from_secs(1);

pub struct Holds {
    directory: PathBuf,
    /// Whether the directory is the pipe directory too.
    has_own_daemon: bool,
    /// Started for the first victim, so that a drill that faults the GPU has none to poison.
    observer: Mutex<Option<Answer<Observer>>>,
    free_words: Mutex<Vec<usize>>,
    /// Each victim's thread has a read lock, so closing waits for them all.
    is_open: RwLock<bool>,
}

#[derive(Default)]
struct Victim {
    place: Option<Watched>,
    hold: Option<Hold>,
    /// Whether the observer has seen one of its kernels, so that silence means something.
    is_seen: bool,
}

struct Watched {
    word: usize,
    decoy: Decoy,
}

struct Decoy {
    path: PathBuf,
    /// Receives the time at which the decoy's last writer closed it.
    released: Receiver<f64>,
    /// The witness's own write end, kept open until the victim has one. Linux can report a hang-up
    /// to a poll that coincides with the first writer's open.
    first_writer: Option<File>,
    _directory: TempDir,
}

struct Hold {
    name: String,
    queue: Duration,
    began: f64,
    descriptors: Vec<OwnedFd>,
}

impl Holds {
    pub fn new(directory: &Path, has_own_daemon: bool) -> Self {
        Self {
            directory: directory.into(),
            has_own_daemon,
            observer: Mutex::default(),
            free_words: Mutex::new(VICTIMS_WORDS.collect()),
            is_open: RwLock::new(true),
        }
    }

    /// Returns when the last hold has ended. That has no deadline while a held client lives.
    pub fn close(&self) {
        *self.is_open.write().unwrap_or_else(PoisonError::into_inner) = false;
        if let Some(Ok(observer)) = lock(&self.observer).take() {
            observer.dismiss();
        }
    }

    pub fn serve(&self, connection: UnixStream) {
        let is_open = self.is_open.read().unwrap_or_else(PoisonError::into_inner);
        if !*is_open {
            return;
        }
        let (socket, mut victim) = (OwnedFd::from(connection), Victim::default());
        while let Ok((request, files)) = protocol::receive(&socket) {
            let _ = match request {
                Request::Place => protocol::send(&socket, &self.place(&mut victim), &[]),
                Request::Check => protocol::send(&socket, &self.check(&mut victim), &[]),
                Request::Hold { name, queue } => {
                    protocol::send(&socket, &victim.hold(&socket, name, queue, files), &[])
                }
            };
        }
        // Only the victim's death may start the end of its hold, even if the requests ended for
        // another reason.
        await_hangup(&socket);
        let event = victim.hold.take().map(|hold| self.end_hold(&victim, hold));
        lock(&self.free_words).extend(victim.place.take().map(|place| place.word));
        event.iter().for_each(announce);
    }

    fn place(&self, victim: &mut Victim) -> Answer<Place> {
        let memory = self.observe(|observer| Ok(observer.memory.clone()))?;
        let decoy =
            make_decoy(&self.directory).map_err(|error| format!("cannot make a decoy: {error}"))?;
        let word = lock(&self.free_words).pop().ok_or("the witness has too many victims")?;
        let place = Place { decoy: decoy.path.clone(), memory, word };
        victim.place = Some(Watched { word, decoy });
        Ok(place)
    }

    fn check(&self, victim: &mut Victim) -> Answer<()> {
        let (place, hold) = victim.place.as_mut().zip(victim.hold.as_ref()).ok_or("not held")?;
        place.decoy.first_writer = None;
        let stamp = self.read_stamp(place.word)?;
        victim.is_seen = (hold.began..now()).contains(&stamp.time);
        victim.is_seen.then_some(()).ok_or("the observer does not see the victim's kernels".into())
    }

    fn end_hold(&self, victim: &Victim, Hold { name, queue, descriptors, .. }: Hold) -> Event {
        let died = Instant::now();
        let place =
            victim.place.as_ref().filter(|_| victim.is_seen).ok_or("its work is not watched");
        let work_ended = place.map_err(Into::into).and_then(|place| self.await_quiet(place.word));
        if work_ended.is_err() {
            sleep((2 * queue + BLIND_ALLOWANCE).saturating_sub(died.elapsed()));
        }
        drop(descriptors);
        let judged = work_ended.and_then(|work_ended| {
            let released = place?.decoy.released.recv_timeout(queue + PATIENCE);
            Ok((work_ended, released.map_err(|_| "something still holds its decoy")?))
        });
        match judged {
            Ok((work_ended, released)) => Event::Departed { name, work_ended, released },
            Err(reason) => Event::Unjudged { name, reason },
        }
    }

    fn await_quiet(&self, word: usize) -> Answer<f64> {
        // A kernel that was launched just before the death may not have begun.
        sleep(QUIET);
        loop {
            let Stamp { time, age } = self.read_stamp(word)?;
            if age >= QUIET.as_secs_f64() {
                return Ok(time);
            }
            // Each kernel ends by itself, and a dead victim launches none.
            sleep(POLL);
        }
    }

    fn read_stamp(&self, word: usize) -> Answer<Stamp> {
        self.observe(|observer| observer.read_stamp(word))
    }

    fn observe<T>(&self, ask: impl FnOnce(&mut Observer) -> Answer<T>) -> Answer<T> {
        let mut slot = lock(&self.observer);
        let pipes = self.has_own_daemon.then_some(self.directory.as_path());
        let observer = slot.get_or_insert_with(|| Observer::start(pipes));
        let answer = observer.as_mut().map_err(|reason| reason.clone()).and_then(ask);
        answer.inspect_err(|reason| *observer = Err(reason.clone()))
    }
}

impl Victim {
    fn hold(
        &mut self,
        socket: &OwnedFd,
        name: String,
        queue: f64,
        descriptors: Vec<OwnedFd>,
    ) -> Answer<()> {
        if descriptors.is_empty() {
            return Err("the victim has no /dev/nvidia-uvm descriptor, so it cannot be held".into());
        }
        let pid = getsockopt(socket, sockopt::PeerCredentials).map_err(|e| e.to_string())?.pid();
        let queue = Duration::try_from_secs_f64(queue).unwrap_or(LONGEST_QUEUE).min(LONGEST_QUEUE);
        self.hold = Some(Hold { name: name.clone(), queue, began: now(), descriptors });
        announce(&Event::Held { name, pid });
        Ok(())
    }
}

fn make_decoy(parent: &Path) -> io::Result<Decoy> {
    let directory = TempDir::new_in(parent)?;
    fs::create_dir(directory.path().join("dev"))?;
    let path = directory.path().join("dev/nvidia-uvm");
    mkfifo(&path, Mode::from_bits_truncate(0o666))?;
    let reader = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(&path)?;
    let first_writer = Some(File::options().write(true).open(&path)?);
    let (sender, released) = mpsc::channel();
    // A thread that does nothing else, since any delay would flatter the margin.
    thread::Builder::new().spawn(move || {
        await_hangup(&reader);
        sender.send(now())
    })?;
    Ok(Decoy { path, released, first_writer, _directory: directory })
}

fn await_hangup(file: &impl AsFd) {
    let mut watched = [PollFd::new(file.as_fd(), PollFlags::empty())];
    while poll(&mut watched, PollTimeout::NONE) == Err(Errno::EINTR) {}
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
