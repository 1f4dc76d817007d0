//! Steps that meddle with the process's descriptors.
#![allow(unsafe_code)]

use std::io::{IoSlice, Read};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::{fs, mem, process};

use mps_shim_protocol::DeviceNode;
use nix::sys::socket::{self, ControlMessage, MsgFlags, UnixAddr, sockopt};

use crate::{Outcome, say};

fn beyond_stdio() -> Outcome<Vec<RawFd>> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&number| number > 2).collect())
}

/// The driver's pipes and event descriptors look like anyone's, so only sockets are closed: pairs
/// that this process made, and connections to abstract names.
pub fn close_foreign() -> Outcome {
    let mut closed = 0;
    for number in beyond_stdio()? {
        let Ok(peer) = socket::getpeername::<UnixAddr>(number) else { continue };
        // SAFETY: it was open a moment ago, and is only asked for its peer.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let maker = socket::getsockopt(&descriptor, sockopt::PeerCredentials)?;
        if peer.as_abstract().is_some() || maker.pid() as u32 == process::id() {
            // SAFETY: none; closing what another library owns is the point.
            unsafe { libc::close(number) };
            closed += 1;
        }
    }
    say!("closed {closed}");
    Ok(())
}

fn uvm_descriptors() -> Outcome<Vec<RawFd>> {
    let mut files = beyond_stdio()?;
    files.retain(|number| {
        let target = fs::read_link(format!("/proc/self/fd/{number}")).unwrap_or_default();
        DeviceNode::of(target.as_os_str().as_bytes()) == Some(DeviceNode::Uvm)
    });
    Ok(files)
}

/// Has the witness at `path` keep this process's memory mapped for over a second past its death.
pub fn ask_to_be_held(path: &str) -> Outcome {
    let (mut link, files) = (UnixStream::connect(path)?, uvm_descriptors()?);
    let request = [IoSlice::new(br#"{"request":"hold","name":"tenant","queue":0.3}"#)];
    let rights = [ControlMessage::ScmRights(&files)];
    socket::sendmsg::<()>(link.as_raw_fd(), &request, &rights, MsgFlags::empty(), None)?;
    let mut answer = [0; 256];
    let length = link.read(&mut answer)?;
    if !answer.starts_with(br#"{"Ok""#) {
        return Err(format!("not held: {}", String::from_utf8_lossy(&answer[..length])).into());
    }
    // Its end tells the witness of this process's death.
    mem::forget(link);
    say!("held");
    Ok(())
}

/// Sends the UVM descriptors to the datagram socket at `path`, or with no path to one of our own.
pub fn escrow(path: &str) -> Outcome {
    let files = uvm_descriptors()?;
    let (sender, receiver) = UnixDatagram::pair()?;
    mem::forget(receiver);
    let address = (!path.is_empty()).then(|| UnixAddr::new(path)).transpose()?;
    let (data, rights) = ([IoSlice::new(b"uvm")], [ControlMessage::ScmRights(&files)]);
    socket::sendmsg(sender.as_raw_fd(), &data, &rights, MsgFlags::empty(), address.as_ref())?;
    say!("in escrow: {}", files.len());
    Ok(())
}

/// Connects to the supervisor as an agent does, and sends `packet` if it is welcomed.
pub fn pose_as_agent(packet: &str) -> Outcome {
    use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};
    let link = std::env::var(mps_shim_protocol::LINK_VARIABLE)?;
    let name = link.split(':').next().unwrap_or_default();
    let link =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    socket::connect(link.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    if nix::unistd::read(&link, &mut [0; 512])? == 0 {
        say!("refused");
        return Ok(());
    }
    socket::send(link.as_raw_fd(), packet.as_bytes(), MsgFlags::empty())?;
    say!("sent");
    Ok(())
}
