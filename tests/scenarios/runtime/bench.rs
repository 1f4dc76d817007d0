//! What the runtime adds to a container's start. Only a release build gives fair figures.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use mps_shim_tests::{Spawn, Spread, Targets, setting, stage};
use serde_json::{Value, json};

use crate::engine::{Host, has, succeed, unique_name};

const ADDED_MILLISECONDS: f64 = 10.0;

#[test]
#[ignore = "a measurement"]
fn a_start_beside_plain_runc() {
    if !has(&["docker info", "runc --version", "test $(id -u) = 0"]) {
        return;
    }
    let mut host = Host::with_gpus(2);
    host.start_daemon();
    let (bundle, id) = (host.gpu.directory(), unique_name());
    succeed(Command::new("sh").current_dir(bundle).args(["-c", "runc spec && mkdir rootfs"]));
    let unpack =
        r#"c=$(docker create "$0" id); docker export "$c" | tar -x -C rootfs; docker rm "$c""#;
    succeed(Command::new("sh").current_dir(bundle).args(["-c", unpack, &host.image.0]));
    let mut spec: Value =
        serde_json::from_slice(&fs::read(bundle.join("config.json")).unwrap()).unwrap();
    spec["process"]["terminal"] = json!(false);

    // `create` is all that the runtime edits. It passes `start` on, as it does `state` here.
    let milliseconds = |is_ours: bool, spec: &Value| {
        fs::write(bundle.join("config.json"), spec.to_string()).unwrap();
        let start = Instant::now();
        for verb in ["create", "state"] {
            let mut command = Command::new(if is_ours { stage().shim() } else { "runc".into() });
            if is_ours {
                command.arg0("mps-shim-runtime").env("MPS_SHIM_DIRECTORY", host.directory());
            }
            command.env("MPS_SHIM_NEXT_RUNTIME", "runc").current_dir(bundle).args([verb, &id]);
            assert!(
                command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
            );
        }
        let took = start.elapsed().as_secs_f64() * 1000.0;
        Command::new("runc").args(["delete", "--force", &id]).finish();
        took
    };
    let mut targets = Targets::default();
    for gpu in ["void", "1", "auto"] {
        spec["process"]["env"] = json!(["PATH=/bin", format!("NVIDIA_VISIBLE_DEVICES={gpu}")]);
        let pairs: Vec<_> = (0..setting("ROUNDS", 100))
            .map(|_| (milliseconds(false, &spec), milliseconds(true, &spec)))
            .collect();
        let plain = Spread::of(&pairs.iter().map(|pair| pair.0).collect::<Vec<_>>());
        let added =
            Spread::of(&pairs.iter().map(|pair| pair.1 - pair.0).collect::<Vec<_>>()).median;
        let figure = format!(
            "GPU {gpu}: {added:.1} ms added, the median of {} pairs (runc: {plain})",
            pairs.len()
        );
        targets.judge(added < ADDED_MILLISECONDS, figure);
    }
    targets.assert_met();
}
