//! What an emptied cell or GPU leaves behind.

use std::fs;
use std::os::unix::fs::symlink;

use mps_shim_tests::{Gpu, Spawn, needs_simulator};

use super::{Host, assert_computes, bare, daemon};

#[test]
fn empty_cells_make_way_for_new_ones() {
    let host = Host::start(Gpu::setup(), "--gpu 0 --cell-timeout 1h");
    let resident = host.computing("--cell resident");
    for job in 0..6 {
        assert_eq!(host.run(&format!("--cell job{job}"), "open").wait(), 0);
    }
    let cells: Vec<_> = host.await_servers(6).iter().map(|it| it["cell"].clone()).collect();
    assert!(!cells.contains(&"job0".into()) && cells.contains(&"job4".into()), "{cells:?}");
    assert_computes(&resident);
}

#[test]
fn a_second_evacuation_looks_again() {
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("gpu evacuate 0");
    let outsider = host.gpu.tenant("open idle").start();
    outsider.expect("idle");
    let again = host.operate("gpu evacuate 0");
    assert!(again.status == 1 && again.stdout.contains(&outsider.pid().to_string()), "{again:?}");
}

#[test]
fn a_gpu_is_not_called_free_while_it_cannot_be_read() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let path = gpu.command("printenv").arg("PATH").finish().stdout;
    let mut command = daemon(&gpu, "");
    command.env("PATH", format!("{}:{}", gpu.directory().display(), path.trim()));
    let host = Host::once_ready(command.start(), gpu);
    let broken = host.gpu.directory().join("nvidia-smi");
    symlink("/bin/false", &broken).unwrap();
    let nvml_error = host.gpu.directory().join("sim/nvml-error");
    fs::write(&nvml_error, "18").unwrap();
    let unsure = host.operate("gpu evacuate 0");
    assert!(unsure.status == 1 && unsure.stdout.contains("cannot be read"), "{unsure:?}");
    [broken, nvml_error].iter().for_each(|file| fs::remove_file(file).unwrap());
    assert!(host.order("gpu evacuate 0").contains("is free"));
}
