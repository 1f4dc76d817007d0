//! The package's script, with a real daemon and a stand-in for systemd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use mps_shim_tests::{Daemon, Gpu, Spawn, needs_simulator};

use crate::engine::{repository, succeed};

#[test]
fn an_upgrade_restarts_only_a_daemon_that_keeps_its_servers_and_reloads_nothing() {
    needs_simulator!();
    for (option, restarts) in [("--keep-servers", true), ("", false)] {
        let gpu = Gpu::setup().daemon(Daemon::NotStarted).start();
        let here = gpu.directory().display();
        let daemon = gpu.shim(&format!("daemon {option} --directory {here}/run")).start();
        daemon.expect("is ready");
        let (systemctl, pid) = (format!("{here}/systemctl"), daemon.pid());
        let stand_in =
            format!("#!/bin/sh\nif [ $1 = show ]; then echo {pid}; else echo ran $1; fi");
        fs::write(&systemctl, stand_in).unwrap();
        fs::set_permissions(&systemctl, Permissions::from_mode(0o755)).unwrap();

        let mut upgrade = gpu.command("sh");
        upgrade.args(["-c", &format!("PATH={here}:$PATH exec $0 configure 0.1.0")]);
        let said = succeed(upgrade.arg(repository("packaging/debian/postinst")));
        if restarts {
            assert_eq!(said, "ran try-restart");
        } else {
            assert!(said.contains("old daemon runs on") && !said.contains("ran "), "{said}");
        }
    }
}
