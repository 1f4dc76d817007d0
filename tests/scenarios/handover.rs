//! The agent stays within the driver's reach, whatever the workload tidies away.

use std::fs;
use std::process::Command;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, needs_root, signal, wrapped};

use crate::departures::beside_neighbours;
use crate::init::{no_gpu, script};

/// Gives the command an empty directory of its own for each of these.
fn with_private(directories: &str, command: &Command) -> Command {
    let mounts = format!(r#"for d in {directories}; do mount -t tmpfs none $d; done; exec "$@""#);
    wrapped(&["unshare", "--mount", "sh", "-ec", &mounts, "sh"], command)
}

#[test]
fn emptying_the_temporary_directory_costs_no_protection() {
    needs_root!();
    for user in ["0", "1000"] {
        let gpu = Gpu::start();
        let scratch = gpu.directory().join("log/scratch");
        let entrypoint = r#"find "$TMPDIR" -mindepth 1 -delete; exec tenant pid stand=40x10"#;
        let mut shim = script(&gpu, "--crash-hold 0", entrypoint);
        shim.env("TMPDIR", &scratch);
        fs::create_dir(&scratch).unwrap();
        std::os::unix::fs::chown(&scratch, user.parse().ok(), None).unwrap();
        beside_neighbours(&gpu, wrapped(&["setpriv", "--reuid", user], &shim), |shim| {
            let client = shim.expect_number("pid ");
            shim.expect_stdout("standing");
            let status = gpu.shim(&format!("status --json --shim {}", shim.pid()));
            eventually("the client is in escrow", || {
                let status = wrapped(&["setpriv", "--reuid", user], &status).finish().stdout;
                status.replace(' ', "").contains(r#""in_escrow":true"#)
            });
            signal(client, Signal::SIGKILL);
        });
    }
}

#[test]
fn root_s_shims_share_one_copy_and_remove_those_that_are_stale_or_broken() {
    needs_root!();
    let mut runs = no_gpu().command("sh");
    runs.arg("-ec").arg(
        r#"echo old >/dev/mps-shim-agent-0.so
        look() { mps-shim -- sh -c 'stat -c "%n %i %s" "$CUDA_INJECTION64_PATH"'; }
        look; look; echo broken >"$(echo /dev/mps-shim-agent-*)"; look; echo /dev/mps-shim-*"#,
    );
    let run = with_private("/dev", &runs).finish();
    let lines: Vec<Vec<_>> = run.stdout.lines().map(|line| line.split(' ').collect()).collect();
    let [first, second, mended, left] = &lines[..] else { panic!("{run:?}") };
    assert_eq!(first, second);
    assert_eq!((mended[0], mended[2]), (first[0], first[2]));
    assert_eq!(left, &[first[0]]);
}
