//! A container with the shim and MPS wired in: read from Docker's arguments, written for each platform.
//!
//! It never loads CUDA, and never drops a setting that it cannot translate.
#![forbid(unsafe_code)]

mod arguments;
mod container;
mod daemons;
mod dockerd;
mod environment;
mod fields;
mod first_process;
mod flags;
mod gpu;
mod host_shm;
mod image;
mod node_numbers;
mod own_pipes;
mod pick;
pub mod print;
pub mod runtime;
mod stopping;
mod tool;
mod toolkit;
mod wanted;
mod wiring;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

pub use arguments::Run;
pub use environment::Environment;
use flags::Flag;
pub use gpu::Request;
pub use image::Image;
pub use node_numbers::node_numbers;
pub use wiring::Wiring;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is no known option of `docker run`. Give the shim's settings as `-e MPS_SHIM_…`, and \
         write an option that Docker has added lately as --name=value"
    )]
    UnknownFlag(String),
    #[error("--{0} needs a value")]
    NoValue(String),
    #[error("--{} {:?} is not understood; write it like {example}", .flag.name, .flag.value)]
    BadValue { flag: Flag, example: &'static str },
    #[error("no image is named; write `mps-shim docker run [OPTIONS] IMAGE [COMMAND…]`")]
    NoImage,
    #[error("the image has no ENTRYPOINT or CMD to run; give a command after its name")]
    NoCommand,
    #[error("cannot run `docker` ({0}); install it, or add it to PATH")]
    NoDocker(io::Error),
    #[error("`docker {0}` did not finish in time; check the engine with `docker info`")]
    DockerHangs(&'static str),
    #[error("cannot read the ENTRYPOINT and CMD of the image {image:?}: {why}")]
    Inspect { image: String, why: String },
    #[error("cannot pull the image {0:?}; check its name, or build or load it first")]
    Pull(String),
    #[error("cannot read --env-file {0:?} ({1}); check its path")]
    EnvFile(String, io::Error),
    #[error("{name} is wrong: {why}")]
    Variable { name: &'static str, why: String },
    #[error("cannot find this binary to mount it ({0}); give its path with --binary")]
    Binary(io::Error),
    #[error("Docker cannot mount {0:?}; use a path in UTF-8 that has no colon")]
    Unmountable(PathBuf),
    #[error(
        "CUDA_MPS_PIPE_DIRECTORY leads to {0:?} on this host, where no control daemon is; remove it, \
         and the GPU's pipe directory is mounted for you"
    )]
    NoDaemonsPipes(PathBuf),
    #[error(
        "CUDA_MPS_PIPE_DIRECTORY is that of {0}, but another GPU is asked for; remove one of the two"
    )]
    OtherGpusPipes(String),
    #[error("NVIDIA_VISIBLE_DEVICES={0} asks for no GPU; remove it, or use plain `docker run`")]
    NoGpu(String),
    #[error("--shim-image is only for `--print kubernetes`; add that, or leave it out")]
    ShimImageUnused,
    #[error(
        "the image starts mps-shim with {0}, which would override the timeouts set here; \
         have the image set it as a variable"
    )]
    TimeoutInImage(String),
    #[error(transparent)]
    Daemons(#[from] daemons::Error),
    #[error(transparent)]
    Stopping(#[from] stopping::Error),
    #[error("--{} {:?} cannot be written for {target}; {remedy}", .flag.name, .flag.value)]
    Untranslatable { flag: Flag, target: &'static str, remedy: &'static str },
}

/// Writes to standard error, since standard output belongs to the container or to the printed file.
fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("mps-shim: {text}\n").as_bytes());
}
