//! When the daemon loses sight of a server's log, it says so and still holds dead clients' memory.

use std::fs;
use std::io::Write;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, needs_root, needs_simulator, wrapped};
use serde_json::json;

use super::{Host, assert_computes, bare, daemon};

/// So that nothing but the log, or its fallback, can tell of a client in time.
const RARE_CHECKS: &str = "--gpu 0 --check-interval 1h";

fn assert_a_kill_hurts_nobody(host: &Host) {
    let neighbour = host.worker("0");
    let doomed = host.attach("0", host.gpu.tenant("stand=2x1000"));
    doomed.expect("standing");
    host.await_cover(doomed.pid());
    doomed.signal(Signal::SIGKILL);
    host.card_once("it is held", |card| card["holds"] != 0);
    host.card_once("it has been let go", |card| card["holds"] == 0);
    assert_computes(&neighbour);
}

#[test]
fn a_truncated_log_is_reported_and_followed_on() {
    let host = Host::start(Gpu::setup(), RARE_CHECKS);
    fs::write(host.server_log(), "").unwrap();
    host.daemon.expect("the server's log was truncated");
    assert_a_kill_hurts_nobody(&host);
}

#[test]
fn a_client_whose_lines_were_lost_is_found() {
    let host = Host::start(Gpu::setup(), RARE_CHECKS);
    let log = host.server_log();
    host.daemon.signal(Signal::SIGSTOP);
    let unseen = host.worker("0");
    fs::write(log, "").unwrap();
    host.daemon.signal(Signal::SIGCONT);
    host.await_cover(unseen.pid());
}

#[test]
fn a_log_that_is_moved_away_is_followed_by_the_next_daemon_too() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), RARE_CHECKS);
    fs::remove_file(host.server_log()).unwrap();
    fs::write(host.server_log(), "").unwrap();
    host.restart(Signal::SIGKILL, RARE_CHECKS);
    assert_a_kill_hurts_nobody(&host);
}

#[test]
fn a_log_that_takes_no_more_is_shown_for_its_gpu_alone_and_checks_stand_in() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(2));
    // A write past the limit then fails, as on a full file system.
    let lenient = ["sh", "-c", "trap '' XFSZ; exec \"$@\"", "sh"];
    let started = wrapped(&lenient, &daemon(&gpu, "--listen 127.0.0.1:0")).start();
    let host = Host::once_ready(started, gpu);
    let writers = [host.server_pid(), host.control_pid()];
    let limit_files = |size: &str| {
        for pid in writers {
            let words = [format!("--pid={pid}"), format!("--fsize={size}:")];
            assert_eq!(host.gpu.command("prlimit").args(words).finish().status, 0);
        }
    };
    // The simulated server needs small files for its clients, so the log is made the longest.
    let mut log = fs::File::options().append(true).open(host.server_log()).unwrap();
    log.write_all("padding\n".repeat(1 << 17).as_bytes()).unwrap();
    limit_files("1048576");

    host.daemon.expect("the server's log has stopped");
    let gpus = host.json("ps")["gpus"].clone();
    assert_eq!([&gpus[0]["blind"][0]["to"], &gpus[1]["blind"]], [&json!("log"), &json!([])]);
    assert!(host.order("ps").contains("log has stopped"));
    let sample = format!("mps_shim_daemon_blind{{gpu={},to=\"log\"}} 1\n", gpus[0]["uuid"]);
    assert!(host.get("/metrics").contains(&sample));
    assert_a_kill_hurts_nobody(&host);

    limit_files("unlimited");
    host.card_once("it sees again", |card| card["blind"] == json!([]));
}

#[test]
fn a_log_that_cannot_be_watched_is_shown_and_polled() {
    needs_simulator!();
    needs_root!();
    let gpu = bare(Gpu::setup());
    // In a user namespace the limit is its own. The simulated server needs watches too, so the
    // limit is lifted once the daemon has met it.
    let limit = "/proc/sys/user/max_inotify_watches";
    let lifter = format!("(read -r _ <&3; echo 9999 >{limit}; echo lifted)");
    let script = format!("echo 0 >{limit}; exec 3<&0; {lifter} & exec \"$@\"");
    let confined = ["unshare", "--user", "--map-root-user", "sh", "-c", &script, "sh"];
    let host = Host::once_ready(wrapped(&confined, &daemon(&gpu, RARE_CHECKS)).start(), gpu);
    host.daemon.send("");
    eventually("the limit is lifted", || host.daemon.stdout().contains("lifted"));
    assert!(host.daemon.stderr().contains("the server's log cannot be watched"));
    assert_eq!(host.card()["blind"][0]["to"], "log_writes");
    let client = host.worker("0");
    host.tenant_once("tenant", |it| it["clients"][0]["pid"] == client.pid());
}
