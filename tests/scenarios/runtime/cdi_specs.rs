//! Specs as Docker 29 and NVIDIA's toolkit would have them. Neither can be run here, so the fixture
//! and the records are written from what is known of them.

use std::fs;
use std::os::unix::fs::symlink;

use mps_shim_tests::{Spawn, needs_simulator};
use serde_json::{Value, json};

use super::bundle::{Bundle, source, spec, variable};

const DOCKER_29: &str = include_str!("../../fixtures/docker-29-spec.json");

fn add_node(spec: &mut Value, path: &str, major: u32, minor: u32) {
    let node = json!({ "path": path, "type": "c", "major": major, "minor": minor });
    let rule =
        json!({ "allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm" });
    spec["linux"]["devices"].as_array_mut().unwrap().push(node);
    spec["linux"]["resources"]["devices"].as_array_mut().unwrap().push(rule);
}

fn add_variable(spec: &mut Value, line: &str) {
    spec["process"]["env"].as_array_mut().unwrap().push(line.into());
}

impl Bundle {
    /// A container to which Docker has given these cards, for a `--gpus` with these fields.
    fn docker_29(&self, cards: &[u32], request: Value, variables: &[&str]) -> Value {
        let record = self.file("containers/id");
        fs::create_dir_all(&record).unwrap();
        let config = json!({ "Name": "/web", "Config": { "Env": variables } });
        fs::write(record.join("config.v2.json"), config.to_string()).unwrap();
        let requests = Vec::from_iter(Some(request).filter(Value::is_object));
        fs::write(
            record.join("hostconfig.json"),
            json!({ "DeviceRequests": requests }).to_string(),
        )
        .unwrap();
        let text = DOCKER_29.replace("DATA", self.0.directory().to_str().unwrap());
        let mut spec = serde_json::from_str(&text).unwrap();
        cards
            .iter()
            .for_each(|&card| add_node(&mut spec, &format!("/dev/nvidia{card}"), 195, card));
        let not_overwritten = variables.iter().filter(|it| !it.starts_with("NVIDIA_VISIBLE"));
        not_overwritten.for_each(|line| add_variable(&mut spec, line));
        spec
    }

    fn refusal(&self, spec: &Value) -> String {
        fs::write(self.file("config.json"), spec.to_string()).unwrap();
        let refused = self.runtime("create id").finish();
        assert_eq!(refused.status, 125, "{refused:?}");
        refused.stderr
    }

    fn stop_serving(&self, index: usize) {
        fs::remove_file(self.file(&index.to_string())).unwrap();
        fs::remove_dir(self.file(&self.0.uuids()[index])).unwrap();
    }

    /// Makes a control daemon seem to listen, so that the GPU can be picked while no daemon answers.
    fn open(&self, name: &str) -> std::os::fd::OwnedFd {
        use nix::sys::socket::*;
        use std::os::fd::AsRawFd;
        let listener =
            socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
        bind(listener.as_raw_fd(), &UnixAddr::new(&self.file(name).join("control")).unwrap())
            .unwrap();
        listen(&listener, Backlog::MAXCONN).unwrap();
        listener
    }

    #[track_caller]
    fn assert_has_only_card(&self, before: &Value, card: usize) -> Value {
        let after = self.edited(before);
        assert_eq!(source(&after, "/run/mps"), self.file(&self.0.uuids()[card]).to_str());
        for list in ["/linux/devices", "/linux/resources/devices"] {
            let entries = after.pointer(list).unwrap().as_array().unwrap().iter();
            let minors: Vec<_> =
                entries.filter(|it| it["major"] == 195).map(|it| &it["minor"]).collect();
            assert_eq!(minors, [255, card], "{after}");
        }
        assert_eq!(after["linux"]["devices"][3]["path"], format!("/dev/nvidia{card}"));
        assert_eq!(variable(&after, "NVIDIA_VISIBLE_DEVICES"), Some("void"));
        after
    }
}

fn count(count: i32) -> Value {
    json!({ "Driver": "", "Count": count, "DeviceIDs": null, "Capabilities": [["gpu"]] })
}

fn named(names: &[&str]) -> Value {
    json!({ "Driver": "nvidia", "Count": 0, "DeviceIDs": names, "Capabilities": [["gpu"]] })
}

#[test]
fn all_and_a_count_give_the_open_gpu_and_a_name_gives_that_one() {
    needs_simulator!();
    let bundle = Bundle::new();
    let _server = bundle.open("1");
    bundle.assert_has_only_card(&bundle.docker_29(&[0, 1], count(-1), &[]), 1);
    bundle.assert_has_only_card(&bundle.docker_29(&[0], count(1), &[]), 1);
    bundle.assert_has_only_card(&bundle.docker_29(&[0], named(&["0"]), &[]), 0);
    bundle.assert_has_only_card(
        &bundle.docker_29(&[0, 1], count(-1), &["NVIDIA_VISIBLE_DEVICES=0"]),
        0,
    );
    let by_cuda = bundle.docker_29(&[0, 1], count(-1), &["CUDA_VISIBLE_DEVICES=1"]);
    assert_eq!(
        variable(&bundle.assert_has_only_card(&by_cuda, 1), "CUDA_VISIBLE_DEVICES"),
        Some("0")
    );
}

#[test]
fn all_is_met_where_only_one_gpu_is_served_but_a_named_one_is_not_replaced() {
    needs_simulator!();
    let bundle = Bundle::new();
    bundle.stop_serving(0);
    for request in [count(-1), Value::Null] {
        bundle.assert_has_only_card(&bundle.docker_29(&[0, 1], request, &[]), 1);
    }
    for request in [named(&["0"]), Value::Null] {
        assert!(
            bundle.refusal(&bundle.docker_29(&[0], request, &[])).contains("names no single GPU")
        );
    }
}

#[test]
fn a_container_with_a_pipe_directory_of_its_own_gets_that_gpu() {
    needs_simulator!();
    let bundle = Bundle::new();
    let mut before = bundle.docker_29(&[0], count(1), &["CUDA_MPS_PIPE_DIRECTORY=/run/mps"]);
    let pipes = json!({ "source": bundle.file(&bundle.0.uuids()[1]), "destination": "/run/mps" });
    before["mounts"].as_array_mut().unwrap().push(pipes);
    bundle.assert_has_only_card(&before, 1);
}

#[test]
fn two_gpus_come_from_a_group_or_are_refused() {
    needs_simulator!();
    let bundle = Bundle::new();
    for request in [count(2), named(&["0", "1"])] {
        assert!(bundle.refusal(&bundle.docker_29(&[0, 1], request, &[])).contains("group them"));
    }
    let uuids = bundle.0.uuids();
    fs::remove_dir(bundle.file(&uuids[1])).unwrap();
    symlink(&uuids[0], bundle.file(&uuids[1])).unwrap();
    let before = bundle.docker_29(&[0, 1], count(2), &[]);
    assert_eq!(bundle.edited(&before)["linux"], before["linux"]);
}

#[test]
fn a_privileged_container_gets_the_gpu_that_it_named() {
    needs_simulator!();
    let bundle = Bundle::new();
    let _server = bundle.open("0");
    for request in [named(&["1"]), Value::Null] {
        let mut before = bundle.docker_29(&[1], request, &[]);
        before["linux"]["resources"]["devices"][0] = json!({ "allow": true, "access": "rwm" });
        let unasked = json!({ "path": "/dev/nvidia0", "type": "c", "major": 195, "minor": 0 });
        before["linux"]["devices"].as_array_mut().unwrap().insert(0, unasked);
        assert_eq!(
            source(&bundle.edited(&before), "/run/mps"),
            bundle.file(&bundle.0.uuids()[1]).to_str()
        );
    }
}

#[test]
fn a_mig_instance_is_known_by_its_name_and_never_guessed() {
    needs_simulator!();
    let bundle = Bundle::new();
    let instances =
        bundle.0.uuids().iter().map(|uuid| uuid.replace("GPU", "MIG")).collect::<Vec<_>>();
    for (number, uuid) in instances.iter().enumerate() {
        bundle.stop_serving(number);
        fs::create_dir(bundle.file(uuid)).unwrap();
        symlink(uuid, bundle.file(&format!("0:{number}"))).unwrap();
    }
    let with_instance = |request, variables: &[&str]| {
        let mut spec = bundle.docker_29(&[0], request, variables);
        [21, 22].into_iter().for_each(|it| {
            add_node(&mut spec, &format!("/dev/nvidia-caps/nvidia-cap{it}"), 236, it)
        });
        spec
    };
    let by_cuda = format!("CUDA_VISIBLE_DEVICES={}", instances[1]);
    for (request, variables) in
        [(named(&["0:1"]), &[][..]), (named(&[&instances[1]]), &[]), (Value::Null, &[&*by_cuda])]
    {
        let after = bundle.edited(&with_instance(request, variables));
        assert_eq!(source(&after, "/run/mps"), bundle.file(&instances[1]).to_str());
        assert_eq!(after["linux"]["devices"].as_array().unwrap().len(), 6, "{after}");
    }
    assert!(bundle.refusal(&with_instance(Value::Null, &[])).contains("which MIG instance"));
    fs::remove_dir(bundle.file(&instances[0])).unwrap();
    assert!(bundle.refusal(&bundle.docker_29(&[0], count(1), &[])).contains("which MIG instance"));
}

fn set_up_toolkit(bundle: &Bundle, settings: &str) {
    let directory = bundle.file(".config/nvidia-container-runtime");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("config.toml"), format!("[nvidia-container-runtime]\n{settings}"))
        .unwrap();
}

#[test]
fn under_the_gpu_operator_s_default_kind_the_gpu_gets_a_name_that_resolves() {
    needs_simulator!();
    let bundle = Bundle::new();
    let uuid = &bundle.0.uuids()[1];
    let operators = "mode = 'cdi'\nmodes.cdi.default-kind = 'management.nvidia.com/gpu'";
    for (settings, kind) in
        [("mode = 'auto'", ""), ("mode = 'cdi'", ""), (operators, "runtime.nvidia.com/gpu=")]
    {
        set_up_toolkit(&bundle, settings);
        for asked in ["1", "runtime.nvidia.com/gpu=1"] {
            let after = bundle.edited(&spec(&format!("NVIDIA_VISIBLE_DEVICES={asked}"), "x"));
            assert_eq!(variable(&after, "NVIDIA_VISIBLE_DEVICES"), Some(&*format!("{kind}{uuid}")));
        }
    }
}

#[test]
fn a_container_without_the_compute_capability_is_put_under_mps_if_it_gets_cuda_all_the_same() {
    needs_simulator!();
    let bundle = Bundle::new();
    let _server = bundle.open("1");
    let monitor = spec("NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility", "monitor");
    let after = bundle.edited(&monitor);
    assert!(source(&after, "/run/mps").is_some() && after["process"]["args"][1] == "run");
    assert_eq!(variable(&after, "NVIDIA_VISIBLE_DEVICES"), Some("all"));
    let by_cdi = bundle.docker_29(&[0, 1], count(2), &["NVIDIA_DRIVER_CAPABILITIES=utility"]);
    assert!(bundle.refusal(&by_cdi).contains("group them"));
    set_up_toolkit(&bundle, "mode = 'legacy'");
    assert_eq!(bundle.edited(&monitor), monitor);
}

#[test]
fn docker_s_default_stop_timeout_counts_where_a_container_has_none() {
    if !crate::engine::has(&super::NEEDS) {
        return;
    }
    let (bundle, sandbox) = (Bundle::new(), super::node::Sandbox::start());
    symlink(mps_shim_tests::stage().shim(), bundle.file("mps-shim-runtime")).unwrap();
    fs::write(bundle.file("daemon.json"), "\u{feff}{\"default-stop-timeout\": 5}").unwrap();
    let in_file = format!("--config-file={}", bundle.file("daemon.json").display());
    for (options, expected) in [("--default-stop-timeout 42", "41s"), (&in_file, "4s")] {
        let stand_in = "echo $$ >/run/docker.pid; echo up; read line";
        let dockerd =
            sandbox.command("sh -c").args([stand_in, "dockerd"]).args(options.split(' ')).start();
        dockerd.expect_stdout("up");
        let before = bundle.docker_29(&[0], named(&["0"]), &[]);
        fs::write(bundle.file("config.json"), before.to_string()).unwrap();
        let mut create = bundle.0.command(bundle.file("mps-shim-runtime"));
        create
            .env("MPS_SHIM_DIRECTORY", bundle.0.directory())
            .env("MPS_SHIM_NEXT_RUNTIME", bundle.file("runc"));
        crate::engine::succeed(
            &mut sandbox.enter(create.args(["create", "-b"]).arg(bundle.0.directory()).arg("id")),
        );
        let after: Value =
            serde_json::from_slice(&fs::read(bundle.file("config.json")).unwrap()).unwrap();
        assert_eq!(variable(&after, "MPS_SHIM_STOP_TIMEOUT"), Some(expected));
    }
}
