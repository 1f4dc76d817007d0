//! One connection to the host's daemon. Nothing here blocks.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use mps_shim_linux::packet;
use mps_shim_linux::unread::has_unread;
use mps_shim_protocol::host::{Admission, Directive, Notice, SOCKET};
use mps_shim_protocol::{MAX_FRAME, decode, encode};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr,
};
use nix::sys::stat::Mode;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::sockets;

pub enum DialError {
    NoDaemon,
    /// A daemon is there, but has no room for a connection now.
    Busy,
    /// The daemon's socket exists, but this process cannot use it.
    Unreachable(Errno),
}

/// An answer does not say which request it is for, so a connection has only one request for
/// admission open at a time.
pub struct Connection {
    socket: AsyncFd<OwnedFd>,
    has_asked: Cell<bool>,
    answer: RefCell<Option<Admission>>,
    is_closed: Cell<bool>,
    news: Notify,
}

impl Connection {
    pub fn dial(directory: &Path) -> Result<Self, DialError> {
        let socket = connect(directory).map_err(|errno| match errno {
            Errno::ENOENT | Errno::ECONNREFUSED => DialError::NoDaemon,
            Errno::EAGAIN => DialError::Busy,
            _ if directory.join(SOCKET).symlink_metadata().is_err() => DialError::NoDaemon,
            errno => DialError::Unreachable(errno),
        })?;
        Ok(Self::over(socket))
    }

    fn over(socket: AsyncFd<OwnedFd>) -> Self {
        let (has_asked, answer, is_closed, news) = Default::default();
        Self { socket, has_asked, answer, is_closed, news }
    }

    /// False if the daemon has hung up, or has too much left to read.
    pub fn send(&self, notice: &Notice, descriptors: &[RawFd]) -> bool {
        encode(notice, &mut [0; MAX_FRAME]).is_ok_and(|frame| {
            let (frame, rights) = ([IoSlice::new(frame)], [ControlMessage::ScmRights(descriptors)]);
            let flags = MsgFlags::MSG_NOSIGNAL;
            socket::sendmsg::<()>(self.socket.as_raw_fd(), &frame, &rights, flags, None).is_ok()
        })
    }

    /// Requests admission by sending `Starting`, unless that has been sent already, and returns the
    /// latest answer.
    pub fn ask(&self) -> Option<Admission> {
        self.has_asked.set(self.has_asked.get() || self.send(&Notice::Starting, &[]));
        self.answer.borrow().clone()
    }

    /// Lets the next `ask` send a new request. A request that is still open stays, since its answer
    /// is yet to come.
    pub fn forget_final_answer(&self) {
        if !self.is_question_open() {
            self.has_asked.set(false);
            self.answer.take();
        }
    }

    fn is_question_open(&self) -> bool {
        let answer = self.answer.borrow();
        self.has_asked.get()
            && !matches!(*answer, Some(Admission::Granted { .. } | Admission::Refused { .. }))
    }

    /// Ends when an answer has come, or the connection has closed.
    pub async fn changed(&self) {
        self.news.notified().await;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    pub fn has_unread(&self) -> bool {
        has_unread(self.socket.as_fd())
    }

    pub fn hang_up(&self) {
        let _ = socket::shutdown(self.socket.as_raw_fd(), Shutdown::Both);
    }

    /// Keeps the answers and hands on every other directive, until the connection closes.
    pub async fn listen(&self, obey: impl Fn(Directive)) {
        while let Ok(packet) = sockets::receive(&self.socket, MAX_FRAME).await
            && !packet.bytes.is_empty()
        {
            match decode(&packet.bytes) {
                Ok(Directive::Admission(answer)) if self.is_question_open() => {
                    self.answer.replace(Some(answer));
                    self.news.notify_one();
                }
                Ok(Directive::Admission(_)) | Err(_) => {}
                Ok(directive) => obey(directive),
            }
        }
        self.is_closed.set(true);
        self.news.notify_one();
    }
}

fn connect(directory: &Path) -> nix::Result<AsyncFd<OwnedFd>> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let link = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    match UnixAddr::new(&directory.join(SOCKET)) {
        Ok(address) => socket::connect(link.as_raw_fd(), &address)?,
        // An address holds only 107 bytes, but a descriptor gives the directory a short name.
        Err(too_long) => {
            let opened = open(directory, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
            let short = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
            short.metadata().map_err(|_| too_long)?;
            socket::connect(link.as_raw_fd(), &UnixAddr::new(&short.join(SOCKET))?)?;
        }
    }
    packet::watched(link).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_question_that_found_no_room_is_sent_later_and_only_once() {
        let (family, kind) = (AddressFamily::Unix, SockType::SeqPacket);
        let (ours, daemon) =
            socket::socketpair(family, kind, None, SockFlag::SOCK_NONBLOCK).unwrap();
        let connection = Connection::over(packet::watched(ours).unwrap());
        let questions_read = || {
            let unread = std::iter::from_fn(|| packet::receive(&daemon, MAX_FRAME).ok());
            unread.filter(|it| matches!(decode(&it.bytes), Ok(Notice::Starting))).count()
        };
        while connection.send(&Notice::Running { directory: None }, &[]) {}
        connection.ask();
        assert_eq!(questions_read(), 0);
        connection.ask();
        connection.forget_final_answer();
        connection.ask();
        assert_eq!(questions_read(), 1);
    }
}
