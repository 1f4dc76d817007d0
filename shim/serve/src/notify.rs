//! `sd_notify` upward, to whatever started this process.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{env, io};

/// Sends lines such as `READY=1` to `NOTIFY_SOCKET`, if it is set. It never blocks or fails:
/// a manager that is gone or has stopped reading loses the message.
pub fn send(message: &str) {
    let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|socket| !socket.is_empty()) else {
        return;
    };
    if let Err(error) = send_to(&socket, message) {
        tracing::debug!(?socket, %error, "a message to NOTIFY_SOCKET was dropped");
    }
}

fn send_to(socket: &OsStr, message: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_nonblocking(true)?;
    sender.send_to_addr(message.as_bytes(), &address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn received(manager: &UnixDatagram) -> String {
        let mut buffer = [0; 64];
        let length = manager.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into()
    }

    #[test]
    fn an_abstract_socket_gets_the_message() {
        let name = format!("notify-test-{}", fastrand::u64(..));
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let manager = UnixDatagram::bind_addr(&address).unwrap();
        send_to(format!("@{name}").as_ref(), "READY=1").unwrap();
        assert_eq!(received(&manager), "READY=1");
    }

    #[test]
    fn a_manager_that_stops_reading_blocks_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notify");
        let manager = UnixDatagram::bind(&path).unwrap();
        let refusal = (0..100_000).find_map(|_| send_to(path.as_ref(), "STATUS=busy").err());
        assert_eq!(refusal.map(|error| error.kind()), Some(io::ErrorKind::WouldBlock));
        assert_eq!(received(&manager), "STATUS=busy");
    }
}
