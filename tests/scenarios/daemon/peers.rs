//! Peers on the tenants' socket that are no shim, or a shim of another release.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use mps_shim_tests::{Footprint, Gpu, deadline, eventually};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
use nix::sys::time::TimeVal;

use super::{Host, root};

struct Peer(OwnedFd);

impl Peer {
    fn of(host: &Host) -> Self {
        let link =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
                .unwrap();
        socket::connect(
            link.as_raw_fd(),
            &UnixAddr::new(&root(&host.gpu).join("0/mps-shim")).unwrap(),
        )
        .unwrap();
        socket::setsockopt(
            &link,
            sockopt::ReceiveTimeout,
            &TimeVal::new(deadline().as_secs() as i64, 0),
        )
        .unwrap();
        Self(link)
    }

    fn send(&self, text: &str, descriptors: &[RawFd]) {
        let (text, rights) =
            ([IoSlice::new(text.as_bytes())], [ControlMessage::ScmRights(descriptors)]);
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        let _ = socket::sendmsg::<()>(self.0.as_raw_fd(), &text, &rights, flags, None);
    }

    /// Empty once the daemon has hung up.
    fn receive(&self) -> String {
        let mut packet = [0; 4096];
        let length = socket::recv(self.0.as_raw_fd(), &mut packet, MsgFlags::empty()).unwrap();
        String::from_utf8_lossy(&packet[..length]).into()
    }
}

#[test]
fn what_is_unknown_or_garbled_is_skipped() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let peer = Peer::of(&host);
    let hello = format!(r#"{{"hello":{{"version":9,"name":" {}","mood":3}}}}"#, "é".repeat(500));
    let order = r#"{"order":{"cordon":"0"}}"#;
    for text in
        ["\"starting\"", "{", &hello, &"x".repeat(5000), r#"{"dozing":1}"#, order, "\"starting\""]
    {
        peer.send(text, &[]);
    }
    assert!(peer.receive().contains("granted"));
    host.tenant_once(&"é".repeat(100), |it| it["shim"] == true);
}

#[test]
fn silent_and_flooding_peers_cost_a_tenant_nothing() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let descriptors = || Footprint::of(host.daemon.pid()).descriptors;
    let (before, flooder, is_over) = (descriptors(), Peer::of(&host), AtomicBool::new(false));
    flooder.send(r#"{"hello":{"name":"flooder"}}"#, &[]);
    let silent: Vec<_> = (0..100).map(|_| Peer::of(&host)).collect();
    assert_eq!(silent[99].receive(), "");
    let junk = std::fs::File::open("/dev/null").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let began = std::time::Instant::now();
            while !is_over.load(SeqCst) && began.elapsed() < deadline() {
                flooder.send("\"starting\"", &[]);
                flooder.send(r#"{"attached":{"client":1}}"#, &[junk.as_raw_fd(); 3]);
                thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let _tenant = host.computing("--name web --cell own");
        host.tenant_once("web", |it| it["clients"][0]["covered"] == true);
        eventually("nothing piles up", || descriptors() < before + 30);
        is_over.store(true, SeqCst);
    });
}
