//! Reads the standing orders that the daemon leaves in a pipe directory.
//!
//! Tenants may be able to put anything in the file's place, such as a FIFO or a link.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use mps_shim_protocol::host::{STANDING_ORDERS, StandingOrders};
use nix::fcntl::OFlag;

/// Far more than a daemon writes.
const MOST_BYTES: u64 = 16 << 20;

/// `Err` says why a file that is there cannot be understood.
pub type Orders = Result<StandingOrders, String>;

pub fn read(pipe_directory: &Path) -> Orders {
    let path = pipe_directory.join(STANDING_ORDERS);
    // This test needs no descriptor, so running out of descriptors is not mistaken for unreadable
    // orders when there is no file.
    if path.symlink_metadata().is_err() {
        return Ok(StandingOrders::default());
    }
    let parse = |file: File| -> io::Result<_> {
        Ok(serde_json::from_reader(BufReader::new(file.take(MOST_BYTES)))?)
    };
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    match File::options().read(true).custom_flags(flags.bits()).open(&path).and_then(parse) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(StandingOrders::default()),
        orders => orders.map_err(|error| format!("cannot read the orders in {path:?}: {error}")),
    }
}
