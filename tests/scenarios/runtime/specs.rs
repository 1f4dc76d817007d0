//! What the runtime makes of a spec.

use std::fs;
use std::os::unix::fs::symlink;

use mps_shim_tests::{Spawn, needs_simulator};
use serde_json::{Value, json};

use super::bundle::{Bundle, source, spec, variable, with};
use crate::engine::succeed;

#[test]
fn what_is_not_known_is_kept_and_a_second_edit_changes_nothing() {
    needs_simulator!();
    let bundle = Bundle::new();
    let mut before = spec("NVIDIA_VISIBLE_DEVICES=1", "serve");
    before["future"] = json!({ "limit": u64::MAX, "swap": -1, "list": [null] });
    before["process"]["future"] = json!(true);
    before["mounts"] = json!([{ "destination": "/x", "future": 1 }]);
    let after = bundle.edited(&before);
    for place in ["/future", "/process/future", "/mounts/0"] {
        assert_eq!(after.pointer(place), before.pointer(place));
    }
    assert_eq!(after["process"]["args"], json!(["/usr/local/bin/mps-shim", "run", "--", "serve"]));
    assert_eq!(bundle.edited(&after), after);
}

#[test]
fn a_container_that_needs_no_shim_keeps_its_very_bytes() {
    needs_simulator!();
    let bundle = Bundle::new();
    let nodes = json!([{ "path": "/dev/nvidia0" }]);
    let privileged = json!({ "devices": nodes, "resources": { "devices": [{ "allow": true }] } });
    let pause = json!({ "io.kubernetes.cri-o.ContainerType": "sandbox" });
    for spec in [
        spec("A=b", "serve"),
        spec("NVIDIA_VISIBLE_DEVICES=0 NVIDIA_VISIBLE_DEVICES=void", "serve"),
        spec("NVIDIA_VISIBLE_DEVICES=0 CUDA_VISIBLE_DEVICES=-1", "serve"),
        spec("NVIDIA_VISIBLE_DEVICES=0 MPS_SHIM_RUNTIME=Off", "serve"),
        spec("NVIDIA_VISIBLE_DEVICES=all", "/sbin/docker-init -- mps-shim daemon"),
        with(spec("A=b", "proxy"), "linux", privileged),
        with(spec("NVIDIA_VISIBLE_DEVICES=0", "/pause"), "annotations", pause),
    ] {
        let text = format!("{spec:#}");
        assert_eq!(bundle.create(&text), text);
    }
}

#[test]
fn each_way_of_naming_a_gpu_leads_to_its_pipe_directory() {
    needs_simulator!();
    let bundle = Bundle::new();
    let uuid = &bundle.0.uuids()[1];
    let by_cdi = json!({ "devices": [{ "path": "/dev/nvidiactl" }, { "path": "/dev/nvidia1" }] });
    let by_plugin = json!([{ "destination": format!("/var/run/nvidia-container-devices/{uuid}") }]);
    for (spec, toolkits, cudas) in [
        (spec("NVIDIA_VISIBLE_DEVICES=all NVIDIA_VISIBLE_DEVICES=1", "x"), uuid.as_str(), None),
        (spec("NVIDIA_VISIBLE_DEVICES=all CUDA_VISIBLE_DEVICES=1", "x"), uuid, Some("0")),
        (with(spec("NVIDIA_VISIBLE_DEVICES=void", "x"), "linux", by_cdi), "void", None),
        (with(spec("A=b", "x"), "mounts", by_plugin), uuid, None),
    ] {
        let after = bundle.edited(&spec);
        assert_eq!(source(&after, "/run/mps"), bundle.file(uuid).to_str(), "{spec}");
        assert_eq!(variable(&after, "NVIDIA_VISIBLE_DEVICES"), Some(toolkits), "{spec}");
        assert_eq!(variable(&after, "CUDA_VISIBLE_DEVICES"), cudas, "{spec}");
    }

    let plugins = json!([{ "source": "/run/nvidia/mps/pipe", "destination": "/mps/pipe" }]);
    let after = bundle.edited(&with(
        spec("NVIDIA_VISIBLE_DEVICES=0 CUDA_MPS_PIPE_DIRECTORY=/mps/pipe", "x"),
        "mounts",
        plugins,
    ));
    assert_eq!((source(&after, "/run/mps"), source(&after, "/dev/shm")), (None, None));
    assert_eq!(after["process"]["args"][1], "run");
}

#[test]
fn the_shim_stops_before_the_platform_kills() {
    needs_simulator!();
    let bundle = Bundle::new();
    let (pod, podman) =
        ("io.kubernetes.pod.terminationGracePeriod", "org.systemd.property.TimeoutStopUSec");
    for (annotations, given, timeout, longest) in [
        (json!({ podman: "uint64 20000000" }), "A=b", Some("19s"), None),
        (json!({ pod: "30" }), "MPS_SHIM_STOP_TIMEOUT=5", Some("5s"), None),
        (json!({ pod: "30" }), "MPS_SHIM_STOP_TIMEOUT=1m", Some("29s"), None),
        (json!({ pod: "30" }), "MPS_SHIM_MAX_STOP_TIMEOUT=1m", Some("9s"), Some("29s")),
        (json!({ pod: "0" }), "A=b", Some("500ms"), None),
        (json!({}), "MPS_SHIM_STOP_TIMEOUT=1m", Some("1m"), None),
    ] {
        let before = spec(&format!("NVIDIA_VISIBLE_DEVICES=0 {given}"), "x");
        let after = bundle.edited(&with(before, "annotations", annotations));
        assert_eq!(variable(&after, "MPS_SHIM_STOP_TIMEOUT"), timeout, "{after}");
        assert_eq!(variable(&after, "MPS_SHIM_MAX_STOP_TIMEOUT"), longest, "{after}");
    }
}

#[test]
fn it_prefers_nvidias_runtime_even_one_that_calls_it_back() {
    needs_simulator!();
    let bundle = Bundle::new();
    symlink(mps_shim_tests::stage().shim(), bundle.file("mps-shim-runtime")).unwrap();
    bundle.program("nvidia-container-runtime", "echo nvidia; exec mps-shim-runtime \"$@\"");
    let mut call = bundle.runtime("kill id 9");
    call.env_remove("MPS_SHIM_NEXT_RUNTIME").env("PATH", bundle.0.directory());
    assert_eq!(succeed(&mut call), "nvidia\nrunc kill id 9");
}

#[test]
fn an_error_goes_to_the_engines_log_and_the_spec_stays() {
    needs_simulator!();
    let bundle = Bundle::new();
    fs::create_dir(bundle.file("lib")).unwrap();
    fs::write(bundle.file(&format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH)), "").unwrap();
    for (text, remedy) in [
        ("{".into(), "runc's arguments"),
        (spec("NVIDIA_VISIBLE_DEVICES=0,1", "x").to_string(), "group them"),
        (
            spec("NVIDIA_VISIBLE_DEVICES=0 MPS_SHIM_STOP_TIMEOUT=soon", "x").to_string(),
            "like 500ms",
        ),
        (spec("NVIDIA_VISIBLE_DEVICES=0", "x").to_string(), "has musl"),
    ] {
        fs::write(bundle.file("config.json"), &text).unwrap();
        let refused = bundle.runtime("--log log.json --log-format json create id").finish();
        assert_eq!((refused.status, refused.stdout.as_str()), (125, ""));
        let log = fs::read_to_string(bundle.file("log.json")).unwrap();
        let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
        assert!(last["msg"].as_str().unwrap().contains(remedy), "{last}");
        assert_eq!(fs::read_to_string(bundle.file("config.json")).unwrap(), text);
    }
}
