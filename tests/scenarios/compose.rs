//! The stack in compose/, and printed services, on a real engine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use mps_shim_tests::{Neighbours, Spawn, eventually, stage};
use serde_json::{Value, json};

use crate::engine::{
    Host, Image, docker, has, inspect, listed_tenant, repository, succeed, unique_name,
};

const NEEDS: &[&str] = &["docker info", "docker compose version"];
const TENANTS: [&str; 3] = ["trainer", "worker", "stock"];

/// Taken down when dropped.
struct Project {
    name: String,
    files: Vec<PathBuf>,
    images: Vec<(&'static str, Arc<Image>)>,
    /// Compose's own `--rmi` would leave their layers behind.
    built: Vec<Image>,
}

impl Project {
    fn of(file: PathBuf) -> Self {
        Self { name: unique_name(), files: vec![file], images: Vec::new(), built: Vec::new() }
    }

    fn simulated_stack(changes: &Path) -> Self {
        let mut stack = Self::of(repository("compose/compose.yaml"));
        stack.files.push(repository("compose/simulator.yaml"));
        stack.files.push(changes.into());
        stack.images =
            vec![("SHIM_IMAGE", Image::shim().into()), ("SIMULATOR_IMAGE", Image::simulator())];
        for service in ["daemon", "trainer", "worker"] {
            succeed(&mut stack.compose(&format!("build --no-cache {service}")));
            stack.built.push(Image(format!("{}-{service}", stack.name)));
        }
        succeed(&mut stack.compose("up --detach --wait"));
        stack
    }

    fn compose(&self, words: &str) -> Command {
        let mut command = docker(&format!("compose --project-name {}", self.name));
        for file in &self.files {
            command.arg("--file").arg(file);
        }
        command.envs(self.images.iter().map(|(name, image)| (name, &image.0)));
        command.env("MPS_SHIM_BINARY", stage().shim()).env("COMPOSE_BAKE", "false");
        command.args(words.split_whitespace());
        command
    }

    fn configuration(&self) -> Value {
        serde_json::from_str(&succeed(&mut self.compose("config --format json"))).unwrap()
    }

    fn container(&self, service: &str) -> String {
        format!("{}-{service}-1", self.name)
    }

    /// How often its workload has got to work.
    fn starts(&self, service: &str) -> usize {
        let log = succeed(docker("logs").arg(self.container(service)));
        log.lines().filter(|line| *line == "progress 1").count()
    }

    fn await_starts(&self, services: &[&str], count: usize) {
        for service in services {
            eventually(&format!("{service} is at work"), || self.starts(service) >= count);
        }
    }

    /// Whether these compute on, and have never had to start again.
    fn undisturbed(&self, services: &[&str]) -> bool {
        let follow =
            |service: &&str| docker("logs --follow --tail 0").arg(self.container(service)).start();
        !Neighbours(services.iter().map(follow).collect()).were_hurt()
            && services.iter().all(|service| self.starts(service) == 1)
    }
}

fn changes(services: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("services: {{{services}}}")).unwrap();
    file
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.compose("logs --tail 30").finish().stdout);
        }
        self.compose("down --timeout 1 --volumes").finish();
    }
}

#[test]
fn stopping_a_service_leaves_the_neighbours_running() {
    if !has(NEEDS) {
        return;
    }
    // The host's hold would cover the control too.
    let no_hold = changes("daemon: {environment: {MPS_SHIM_HOLD: '0'}}");
    let control = changes("stock: {entrypoint: [], stop_grace_period: 1s}");
    let mut stack = Project::simulated_stack(no_hold.path());
    stack.await_starts(&TENANTS, 1);
    for (stopped, neighbours) in [("stock", &TENANTS[..2]), ("worker", &TENANTS[..1])] {
        succeed(&mut stack.compose(&format!("stop {stopped}")));
        assert_eq!(inspect(&stack.container(stopped), ".State.ExitCode"), "143");
        assert!(stack.undisturbed(neighbours), "stopping {stopped} hurt a neighbour");
    }

    stack.files.push(control.path().into());
    let hurts = |round| {
        succeed(&mut stack.compose("up --detach --no-deps stock"));
        stack.await_starts(&["stock"], round);
        succeed(&mut stack.compose("stop stock"));
        !stack.undisturbed(&["trainer"])
    };
    assert!((1..=3).any(hurts), "the control hurt nobody");
}

#[test]
fn after_a_fault_the_stack_heals_by_itself() {
    if !has(NEEDS) {
        return;
    }
    let guest = changes(
        "guest: {image: '${SIMULATOR_IMAGE}', ipc: host, volumes: ['pipes:/p'], \
        environment: [CUDA_MPS_PIPE_DIRECTORY=/p/0], command: [tenant, open, idle], scale: 0}",
    );
    let stack = Project::simulated_stack(guest.path());
    stack.await_starts(&TENANTS, 1);
    // The container may end before this has printed anything.
    stack.compose("exec -T trainer tenant illegal").finish();

    stack.await_starts(&TENANTS, 2);
    for service in ["daemon"].iter().chain(&TENANTS) {
        let health = format!("exec -T {service} mps-shim health");
        eventually(&format!("{service} is ready"), || stack.compose(&health).finish().status == 0);
    }
    let restarts = TENANTS.map(|service| inspect(&stack.container(service), ".RestartCount"));
    assert_eq!(restarts, ["1", "0", "1"], "the worker alone restarts in place");

    let ps =
        |name: &str| listed_tenant(&mut stack.compose("exec -T daemon mps-shim ps --json"), name);
    succeed(stack.compose("up --detach --no-deps trainer").env("TRAINER_CELL", "lab"));
    eventually("the trainer has its cell", || ps("trainer")["cell"] == "lab");
    // Only with the right to take descriptors can the daemon cover a client that has no shim.
    succeed(&mut stack.compose("up --detach --no-deps --scale guest=1 guest"));
    let guest = inspect(&stack.container("guest"), ".Id");
    eventually("the guest is covered", || ps(&guest)["clients"][0]["covered"] == true);
}

#[test]
fn only_the_stack_s_daemon_can_write_the_pipe_directory() {
    if !has(NEEDS) {
        return;
    }
    let configuration = Project::of(repository("compose/compose.yaml")).configuration();
    for (name, service) in configuration["services"].as_object().unwrap() {
        let mut mounts = service["volumes"].as_array().unwrap().iter();
        let pipes = mounts.find(|mount| mount["source"] == "pipes").unwrap();
        assert_eq!(pipes["read_only"] == true, name != "daemon", "{name}");
    }
}

#[test]
fn one_value_sets_both_timeouts_of_the_stack() {
    if !has(NEEDS) {
        return;
    }
    let stack = Project::of(repository("compose/compose.yaml"));
    let text = succeed(stack.compose("config --format json").env("STOP_SECONDS", "45"));
    let services = &serde_json::from_str::<Value>(&text).unwrap()["services"];
    for tenant in TENANTS {
        assert_eq!(services[tenant]["environment"]["MPS_SHIM_STOP_TIMEOUT"], "45s");
        assert_eq!(services[tenant]["stop_grace_period"], "46s");
    }
}

fn printed_project(host: &Host, text: &str) -> Project {
    let file = host.gpu.directory().join("compose.yaml");
    fs::write(&file, text).unwrap();
    Project::of(file)
}

#[test]
fn a_printed_service_runs_and_keeps_text_as_it_is() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    let project = printed_project(&host, &host.print_awkward("compose", "--network none"));
    succeed(&mut project.compose("up --detach"));
    host.assert_awkward_text_arrived();
}

#[test]
fn compose_accepts_every_option_that_is_translated() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    let mut command = host.gpu.shim("docker --print compose run");
    let options = "--name app -dit --rm --gpus all,capabilities=compute --stop-timeout 30 \
        --add-host a:127.0.0.2 --annotation a=b --cap-add NET_RAW --cap-drop ALL \
        --cgroup-parent p --cgroupns host --cpu-period 1000 --cpu-quota 1000 --cpu-rt-period 1 \
        --cpu-rt-runtime 1 -c 2 --cpus 1.5 --cpuset-cpus 0 --device /dev/null \
        --dns 127.0.0.2 --dns-opt ndots:1 --dns-search a --domainname a -e HOME -e no=1 \
        --env-file /dev/null --expose 80 --group-add 5 --health-cmd true --health-interval 1s \
        --health-retries 2 --health-start-period 1s --health-start-interval 1s --health-timeout 1s \
        -h box --init --isolation default -l a.b=$c --link a --log-driver local --log-opt max-size=1m \
        --mac-address 02:00:00:00:00:01 -m 1g --memory-reservation 512m --memory-swap -1 \
        --memory-swappiness 1 --mount type=tmpfs,dst=/t,tmpfs-size=1m --mount src=data,dst=/d,ro \
        --network lan --network-alias web --oom-kill-disable --oom-score-adj 5 --pid host \
        --pids-limit 9 --platform linux/amd64 --privileged -p 127.0.0.1:22:22 --pull never \
        --read-only --restart on-failure:3 --runtime runc --security-opt no-new-privileges \
        --shm-size 1g --stop-signal QUIT --storage-opt size=1G --sysctl a.b=1 --tmpfs /u:exec \
        --ulimit memlock=-1 -u 5 --userns host --uts host -v cache:/c -v ./here:/h:ro \
        --volumes-from other -w /w IMAGE id";
    let text =
        succeed(command.env("MPS_SHIM_DIRECTORY", host.directory()).args(host.words(options)));
    assert!(text.starts_with("# Start it with: docker compose run --rm"), "{text}");

    let configuration = printed_project(&host, &text).configuration();
    let service = &configuration["services"]["app"];
    let request = &service["deploy"]["resources"]["reservations"]["devices"][0];
    assert_eq!(request["device_ids"], json!(host.gpu.uuids()));
    assert_eq!(service["stop_grace_period"], "30s");
    assert_eq!(service["environment"]["MPS_SHIM_STOP_TIMEOUT"], "29s");
    assert_eq!(service["environment"]["no"], "1");
    assert_eq!(service["mem_limit"], (1 << 30).to_string());
    assert_eq!(service["networks"]["lan"]["aliases"], json!(["web"]));
    assert_eq!(configuration["volumes"]["cache"]["name"], "cache");
}
