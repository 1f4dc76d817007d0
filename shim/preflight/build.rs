//! Builds the agent and hands its path to `include_bytes!`, since `cargo install` installs no cdylib.

use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let target = variable("TARGET");
    // A directory of its own, because the outer cargo holds the lock on the usual one.
    let directory = PathBuf::from(variable("OUT_DIR")).join("agent");

    let status = Command::new(variable("CARGO"))
        .args(["build", "--package", "mps-shim-agent", "--profile", "agent", "--target", &target])
        .arg("--target-dir")
        .arg(&directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        // Under clippy this would lint the agent a second time.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the agent did not build");

    let library = directory.join(target).join("agent/libmps_shim_agent.so");
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&library).expect("the agent was built"));
    println!("cargo::rustc-env=MPS_SHIM_AGENT_HASH={:016x}", hasher.finish());
    println!("cargo::rustc-env=MPS_SHIM_AGENT_LIBRARY={}", library.display());
    println!("cargo::rerun-if-changed=../../probe");
    println!("cargo::rerun-if-changed=../protocol");
    println!("cargo::rerun-if-changed=../../Cargo.toml");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
}
