//! `--gpus device=auto`, and what the wrapper tells the daemon of a tenant.

use std::{fs, thread};

use mps_shim_tests::{Spawn, eventually};
use serde_json::Value;

use super::NEEDS;
use super::ordinary::{gpu_of, printed, two_gpus};
use crate::engine::{Host, has, unique_name};

const AUTO: &str = "--gpus device=auto";

#[test]
fn it_picks_the_open_gpu_with_the_most_free_memory() {
    if !has(NEEDS) {
        return;
    }
    let host = two_gpus();
    fs::write(host.gpu.directory().join("sim/taken-mib-0"), "71680").unwrap();
    eventually("the daemon has seen the memory go", || {
        let listing: Value = serde_json::from_str(&host.order("ps --json")).unwrap();
        listing["gpus"][0]["memory_used_bytes"].as_u64() >= Some(71680 << 20)
    });
    for _ in 0..2 {
        assert_eq!(gpu_of(&host, &printed(&host, AUTO)), 1);
    }
    host.order("gpu cordon 1");
    assert_eq!(gpu_of(&host, &printed(&host, AUTO)), 0);
    host.order("gpu cordon 0");
    let refused = printed(&host, AUTO);
    assert!(refused.status == 125 && refused.stderr.contains("is cordoned"), "{refused:?}");
}

#[test]
fn tenants_that_start_together_are_spread() {
    if !has(NEEDS) {
        return;
    }
    let host = two_gpus();
    let on_the_second: usize = thread::scope(|scope| {
        let starts = [(); 6].map(|()| scope.spawn(|| printed(&host, AUTO)));
        starts.map(|start| gpu_of(&host, &start.join().unwrap())).iter().sum()
    });
    assert_eq!(on_the_second, 3);
}

#[test]
fn the_daemon_knows_a_container_by_its_name_and_cell() {
    if !has(NEEDS) {
        return;
    }
    let (host, name) = (Host::start(), unique_name());
    let words = host.words(&format!("--name {name} IMAGE tenant open idle"));
    let _container = host.shim_docker("--cell Lab").args(words).start();
    assert_eq!(host.tenant(&name)["cell"], "lab");
}
