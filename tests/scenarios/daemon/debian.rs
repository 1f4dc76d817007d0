//! NVIDIA's real control programs, as Debian packages them. They answer with no GPU.

use std::fs;
use std::path::Path;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, is_alive, needs_root, signal, stage};

use super::{Host, OFTEN, bare, daemon, root};
use crate::engine::has;

/// Where `.ci/install` unpacks each release's package.
const PACKAGES: &str = "/opt/mps-shim-ci/mps-";

fn is_served(release: &str, driver: &str, state_of_a_new_server: &str) {
    let control = format!("{PACKAGES}{release}/usr/bin/nvidia-cuda-mps-control");
    if !has(&[&format!("test -x {control}")]) {
        return;
    }
    let gpu = bare(Gpu::setup().env("MPS_SIM_DRIVER_VERSION", driver));
    // The real server leaves at once without a GPU, so one that only waits takes its place in `sbin`.
    let script = r#"mkdir bin sbin && ln -s "$0" bin && cd sbin &&
        printf '#!/bin/sh\nexec sleep 600' >nvidia-cuda-mps-server && chmod +x *"#;
    let mut lay_out = gpu.command("sh");
    assert_eq!(
        lay_out.args(["-c", script, &control]).current_dir(gpu.directory()).finish().status,
        0
    );
    let path = format!("{}/bin:{}:/bin", gpu.directory().display(), stage().bin().display());
    let mut command = daemon(&gpu, &format!("{OFTEN} --memory-limit 2G --thread-percentage 50"));
    // The simulated driver cannot speak to them, so no trial client must find it.
    command.env("PATH", path).env("CUDA_MPS_PROTOCOL_VERSION", "3").env_remove("LD_LIBRARY_PATH");
    let host = Host::once_ready(command.start(), gpu);
    host.daemon.expect("lacks protocol 3");
    host.daemon.expect("one uid only");
    let first = host.control_pid();
    assert_eq!(fs::read_link(format!("/proc/{first}/exe")).unwrap(), Path::new(&control));
    let send = |line: &str| {
        let mut tool = host.gpu.command("sh");
        tool.args(["-c", r#"echo "$1" | "$0""#, &control, line]);
        tool.env("CUDA_MPS_PIPE_DIRECTORY", root(&host.gpu).join("0"));
        // It refuses a caller while a check has its one connection.
        let mut answer = String::new();
        eventually("the control daemon answers", || {
            let done = tool.finish();
            answer = done.stdout.trim().into();
            done.status == 0
        });
        answer
    };
    assert_eq!(send("get_default_device_pinned_mem_limit 0"), "2G");
    assert_eq!(send("get_default_active_thread_percentage"), "50.0");

    signal(first, Signal::SIGKILL);
    host.replaces(first);
    assert_eq!(send("get_default_device_pinned_mem_limit 0"), "2G");
    send("start_server -uid 0");
    let server = host.server_pid();
    eventually("the server was found in sbin", || {
        fs::read_to_string(format!("/proc/{server}/comm")).unwrap() == "sleep\n"
    });
    assert_eq!(host.reaches("ready")["servers"][0]["state"], state_of_a_new_server);
    host.daemon.signal(Signal::SIGTERM);
    assert_eq!(host.daemon.wait(), 0);
    assert!(!is_alive(server));
}

#[test]
fn the_programs_of_driver_535() {
    needs_root!();
    is_served("bookworm", "535.261.03", "ACTIVE");
}

#[test]
fn the_programs_of_driver_550() {
    needs_root!();
    is_served("trixie", "550.163.01", "INITIALIZING");
}
