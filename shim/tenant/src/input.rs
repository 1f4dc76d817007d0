use std::os::fd::OwnedFd;

use mps_shim_console::exit::Failure;
use mps_shim_linux::packet::Packet;
use mps_shim_policy::{ClientId, Event};
use mps_shim_preflight::gate::Passed;
use tokio::sync::mpsc::UnboundedSender;

/// What the tasks around the loop hand to it.
pub enum Input {
    Event(Event),
    Signal(i32),
    GateDone(Result<Passed, Failure>),
    AgentConnected(OwnedFd),
    /// The client's link has something to read, or its process has ended.
    FromClient(ClientId),
    FromWorkload(Packet),
}

pub type Inputs = UnboundedSender<Input>;
