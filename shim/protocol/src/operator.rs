//! What `ps`, `history`, `gpu` and `tenant` ask of the host's daemon: a line of JSON each way.

use serde::{Deserialize, Serialize};

use crate::Gpu;
use crate::share::Share;

/// The daemon's stream socket, beside the pipe directories and so outside what a tenant mounts.
pub const SOCKET: &str = "operator";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Listing`](crate::status::host::Listing).
    List,
    /// Answered with a [`History`](crate::status::host::History).
    History,
    /// Answered with `null` once the order is stored. Its effects may take longer.
    Order(Order),
    /// Asks for a lease on one of these sets of GPUs. Answered with a [`Picked`].
    Pick(Vec<Vec<Gpu>>),
    /// Like `Pick`, for a tenant that asks for a share.
    PickFor(Vec<Vec<Gpu>>, Share),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Picked {
    /// The index of the leased set among the request's choices.
    Leased(usize),
    /// No choice is open. The text gives the state of the GPUs that are not.
    NoneOpen(String),
}

/// A GPU is given by its whole UUID, and a tenant by its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Cordon(String),
    Uncordon(String),
    Evacuate(String),
    /// A cordon or an evacuation with a reason, which a daemon of an earlier release refuses.
    Close {
        gpu: String,
        is_evacuation: bool,
        reason: String,
    },
    Replace(String),
    Isolate(String),
    Release(String),
    /// The name and the id are as in the listing, and the name includes its project.
    Stop {
        name: String,
        id: String,
    },
}

impl Order {
    pub fn gpu(&self) -> Option<&str> {
        match self {
            Self::Cordon(gpu)
            | Self::Uncordon(gpu)
            | Self::Evacuate(gpu)
            | Self::Replace(gpu)
            | Self::Close { gpu, .. } => Some(gpu),
            Self::Isolate(_) | Self::Release(_) | Self::Stop { .. } => None,
        }
    }
}

/// `Err` is a refusal, with its reason.
pub type Reply<T> = Result<T, String>;
