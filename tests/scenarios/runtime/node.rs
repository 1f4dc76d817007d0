//! Engines of the scenario's own, in namespaces where they cannot touch the machine's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use mps_shim_tests::{Process, Spawn, eventually, stage, wrapped};
use serde_json::json;

use crate::engine::{Host, docker, has, succeed};

pub const NEEDS: [&str; 4] =
    ["docker info", "test $(id -u) = 0", "unshare --net --pid --fork true", "tini --version"];

const DOCKER_SETTINGS: &str = r#""storage-driver": "vfs", "bridge": "none", "iptables": false,
    "ip-forward": false, "ip-masq": false, "cgroup-parent": "/mps-shim-test""#;

/// Which Docker and containerd a node has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engines {
    /// The machine's own.
    Installed,
    /// containerd 1.7, from Debian 13.
    Trixie,
    /// Docker 28 and containerd 2, from Debian's unstable.
    Current,
}

impl Engines {
    /// A value for PATH.
    pub fn path(self) -> String {
        let own = std::env::var("PATH").unwrap();
        let root = match self {
            Self::Installed => return own,
            Self::Trixie => "/opt/mps-shim-ci/engines-trixie/usr",
            Self::Current => "/opt/mps-shim-ci/engines-sid/usr",
        };
        format!("{root}/bin:{root}/sbin:{own}")
    }

    /// Whether a scenario can run them. If not, it is skipped, or fails in CI.
    pub fn are_here(self) -> bool {
        let program = match self {
            Self::Installed => "dockerd",
            Self::Trixie => "/opt/mps-shim-ci/engines-trixie/usr/bin/containerd",
            Self::Current => "/opt/mps-shim-ci/engines-sid/usr/sbin/dockerd",
        };
        has(&[&NEEDS[..], &[&format!("{program} --version")]].concat())
    }
}

/// A network with only loopback, and nothing in the places where engines keep their state. All that
/// runs in it ends when it is dropped.
pub struct Sandbox(Process);

impl Sandbox {
    pub fn start() -> Self {
        let script = "for place in /run /var/lib /etc/default; do mount -t tmpfs none $place; done
            ip link set lo up; echo apart; exec sleep infinity";
        let mut unshare = Command::new("unshare");
        unshare.args("--net --pid --fork --kill-child --mount-proc tini -- sh -ec".split(' '));
        let holder = unshare.arg(script).start();
        holder.expect("apart");
        Self(holder)
    }

    pub fn enter(&self, command: &Command) -> Command {
        let init = self.0.child().to_string();
        wrapped(&["nsenter", "--net", "--mount", "--pid", "--target", &init], command)
    }

    pub fn command(&self, words: &str) -> Command {
        let mut words = words.split_whitespace();
        self.enter(Command::new(words.next().unwrap()).args(words))
    }
}

/// A host on which the package is installed, and no engine knows of it yet.
pub struct Node {
    services: Vec<Process>,
    engines: Engines,
    pub sandbox: Sandbox,
    pub host: Host,
}

impl Node {
    pub fn on(host: Host) -> Self {
        Self::with(Engines::Installed, host)
    }

    pub fn with(engines: Engines, host: Host) -> Self {
        let node = Self { services: Vec::new(), engines, sandbox: Sandbox::start(), host };
        let binary = node.file("mps-shim");
        fs::hard_link(stage().shim(), &binary)
            .or_else(|_| fs::copy(stage().shim(), &binary).map(drop))
            .unwrap();
        symlink(&binary, node.file("mps-shim-runtime")).unwrap();
        succeed(docker("save --output").arg(node.file("image.tar")).arg(&node.host.image.0));
        let directory = node.host.directory();
        let settings = format!("MPS_SHIM_DIRECTORY={directory:?}\nMPS_SHIM_NEXT_RUNTIME=runc");
        succeed(
            node.sandbox.command("sh -c").args([r#"echo "$0" >/etc/default/mps-shim"#, &settings]),
        );
        node
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.host.gpu.directory().join(name)
    }

    /// `HERE` among the words stands for the scenario's directory, and `IMAGE` for the simulator's.
    pub fn command(&self, words: &str) -> Command {
        let here = self.host.gpu.directory().to_str().unwrap();
        let mut command =
            self.sandbox.command(&self.host.words(&words.replace("HERE", here)).join(" "));
        command
            .env("HOME", here)
            .env("PATH", format!("{here}/programs:{}", self.engines.path()))
            .env("CONTAINERS_CONF", self.file("podman"))
            .env("STORAGE_DRIVER", "vfs");
        command
            .env_remove("DOCKER_CONTEXT")
            .env("DOCKER_HOST", format!("unix://{here}/docker.sock"));
        command
    }

    #[track_caller]
    pub fn succeed(&self, words: &str) -> String {
        succeed(&mut self.command(words))
    }

    /// Adds the runtime to a file that has these settings.
    fn configure(&self, engine: &str, settings: &str) {
        fs::write(self.file(engine), settings).unwrap();
        self.succeed(&format!(
            "HERE/mps-shim runtime configure {engine} --file HERE/{engine} --write"
        ));
    }

    fn serve(&mut self, service: &str, question: &str) {
        self.services.push(self.command(service).start());
        eventually("the engine answers", || self.command(question).finish().status == 0);
    }

    pub fn with_containerd(mut self) -> Self {
        let unwanted = r#"["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]"#;
        let settings = format!("version = 2\ndisabled_plugins = {unwanted}\n");
        fs::write(self.file("containerd"), settings).unwrap();
        self.serve("containerd --config HERE/containerd", "ctr --connect-timeout 1s version");
        self
    }

    /// With the runtime as its default.
    pub fn with_docker(self) -> Self {
        self.configure(
            "docker",
            &format!(r#"{{"default-runtime": "mps-shim", {DOCKER_SETTINGS}}}"#),
        );
        self.with_dockerd()
    }

    pub fn with_docker_that_lacks_the_runtime(self) -> Self {
        fs::write(self.file("docker"), format!("{{{DOCKER_SETTINGS}}}")).unwrap();
        self.with_dockerd()
    }

    fn with_dockerd(self) -> Self {
        let mut node = self.with_containerd();
        node.add_toolkit();
        let dockerd = "dockerd --config-file HERE/docker --host unix://HERE/docker.sock \
            --containerd /run/containerd/containerd.sock";
        node.serve(dockerd, "docker version");
        node.succeed("docker load --input HERE/image.tar");
        node
    }

    /// What engines see of NVIDIA's toolkit: the hook behind `--gpus`, which here has nothing to do,
    /// and a CDI file. No process opens its nodes.
    fn add_toolkit(&self) {
        fs::create_dir_all(self.file("programs")).unwrap();
        symlink("/bin/true", self.file("programs/nvidia-container-runtime-hook")).unwrap();
        let node = |name: &str, major, minor| json!({ "path": format!("/dev/{name}"), "type": "c", "major": major, "minor": minor });
        let device = |name: &str, cards: &[usize]| {
            let nodes: Vec<_> =
                cards.iter().map(|&it| node(&format!("nvidia{it}"), 195, it)).collect();
            json!({ "name": name, "containerEdits": { "deviceNodes": nodes } })
        };
        let uuids = self.host.gpu.uuids();
        let mut devices = vec![device("all", &Vec::from_iter(0..uuids.len()))];
        for (index, uuid) in uuids.iter().enumerate() {
            devices.extend([device(&index.to_string(), &[index]), device(uuid, &[index])]);
        }
        let library = json!({ "hostPath": stage().lib().join("libcuda.so.1"), "containerPath": "/driver/libcuda.so.1", "options": ["ro", "bind"] });
        let common = json!({ "env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": [node("nvidiactl", 195, 255)], "mounts": [library] });
        let file = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common });
        let script = r#"mkdir /run/cdi; echo "$0" >/run/cdi/nvidia.json"#;
        succeed(self.sandbox.command("sh -ec").args([script, &file.to_string()]));
    }

    pub fn with_podman(self) -> Self {
        self.add_toolkit();
        let init = self.sandbox.command("sh -c").arg("command -v catatonit").finish().stdout;
        let init = PathBuf::from(init.trim());
        let helpers = init.parent().unwrap();
        let settings = format!(
            "[containers]\ninit_path = {init:?}\nnetns = \"none\"\nlog_driver = \"k8s-file\"\n\
             default_ulimits = [\"nofile=4096:4096\", \"nproc=4096:4096\"]\n\
             [network]\nnetwork_config_dir = \"/run/networks\"\n\
             [engine]\ncgroup_manager = \"cgroupfs\"\nevents_logger = \"file\"\nlock_type = \"file\"\n\
             runtime = \"runc\"\nhelper_binaries_dir = [{helpers:?}]\n"
        );
        self.configure("podman", &settings);
        let own = self.file(".config/containers");
        fs::create_dir_all(&own).unwrap();
        fs::write(own.join("policy.json"), r#"{"default": [{"type": "insecureAcceptAnything"}]}"#)
            .unwrap();
        self.succeed("podman load --input HERE/image.tar");
        self
    }
}
