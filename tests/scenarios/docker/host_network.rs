//! Two tenants on the host's network see each other's abstract sockets, and both run as root.

use std::fs;
use std::process::Command;

use mps_shim_protocol::LINK_VARIABLE;
use mps_shim_tests::{Process, Spawn, eventually};
use serde_json::Value;

use crate::engine::{Host, docker, has, inspect, succeed, unique_name};

const NEEDS: &[&str] =
    &["docker info", "test $(id -u) = 0", "nsenter --version", "perl -MSocket -e1"];

const ASK_TO_STOP: &str = r#"$SIG{PIPE} = "IGNORE"; connect(S, $address) or die $!;
    syswrite(S, qq("stop"\n)); print scalar <S>"#;
const ANSWER_READY: &str = r#"$SIG{PIPE} = "IGNORE"; bind(S, $address) && listen(S, 8) or die $!;
    syswrite(STDOUT, "listening\n"); syswrite(C, qq({"Ok":null}\n)) while accept(C, S)"#;

struct Tenant {
    name: String,
    output: Process,
    init: String,
}

impl Tenant {
    fn start(host: &Host) -> Self {
        let name = unique_name();
        let script = format!(
            "echo link=${LINK_VARIABLE}; echo notify=$NOTIFY_SOCKET; exec tenant open idle"
        );
        let options = format!("--network host --name {name} -e MPS_SHIM_NAME={name} IMAGE sh -c");
        let output = host.run(&options).arg(script).start();
        output.expect_stdout("idle");
        Self { init: inspect(&name, ".State.Pid"), name, output }
    }

    fn exec(&self, words: &str) -> Command {
        docker(&format!("exec {} {words}", self.name))
    }

    fn status(&self) -> Value {
        serde_json::from_str(&succeed(&mut self.exec("mps-shim status --json"))).unwrap()
    }

    fn printed(&self, prefix: &str) -> String {
        self.output.stdout().lines().find_map(|line| line.strip_prefix(prefix)).unwrap().into()
    }

    fn control_socket(&self) -> String {
        let namespace = fs::read_link(format!("/proc/{}/ns/pid", self.init)).unwrap();
        let number = namespace.to_str().unwrap().trim_matches(|c: char| !c.is_ascii_digit());
        let (sockets, prefix) =
            (fs::read("/proc/net/unix").unwrap(), format!("@mps-shim/{number}/1/"));
        let sockets = String::from_utf8_lossy(&sockets);
        sockets.split_whitespace().find(|name| name.starts_with(&prefix)).unwrap()[1..].into()
    }

    /// A script with a socket `S`, as a process of this container's pid namespace.
    fn use_socket(&self, name: &str, script: &str) -> Command {
        let start =
            r#"socket(S, AF_UNIX, SOCK_STREAM, 0); $address = pack("S", AF_UNIX) . "\0$ARGV[0]";"#;
        let mut command = Command::new("nsenter");
        command.args([
            "--pid", "--target", &self.init, "perl", "-MSocket", "-e", start, "-e", script, name,
        ]);
        command
    }

    /// Reports to `target` as a workload and as a CUDA client do.
    fn pose_as_part_of(&self, target: &Self) -> Process {
        let (notify, link) = (target.printed("notify="), target.printed("link="));
        let variables = format!("NOTIFY_SOCKET={notify} {LINK_VARIABLE}={link}");
        let script = format!("{variables} exec tenant notify=STATUS=posing open idle");
        let poser = self.exec("mps-shim exec -- sh -c").arg(script).start();
        poser.expect("idle");
        poser
    }
}

/// A poser that the other shim has refused is also a client, with no agent, of its own container.
fn agents(status: &Value) -> usize {
    status["clients"].as_array().unwrap().iter().filter(|it| it["has_agent"] == true).count()
}

#[test]
fn neither_of_two_containers_can_stop_or_pose_as_the_other() {
    if !has(NEEDS) {
        return;
    }
    let host = Host::start();
    let (first, second) = (Tenant::start(&host), Tenant::start(&host));

    for (one, other) in [(&first, &second), (&second, &first)] {
        let by_name = one.exec(&format!("mps-shim stop --shim {}", other.name)).finish();
        assert_eq!(by_name.status, 125, "{by_name:?}");
        let socket = other.control_socket();
        assert_eq!(succeed(&mut one.use_socket(&socket, ASK_TO_STOP)), "");

        let false_shim = one.use_socket(&format!("{socket}0"), ANSWER_READY).start();
        false_shim.expect("listening");
        let _false_client = one.pose_as_part_of(other);

        let status = other.status();
        assert_eq!(status["name"], other.name);
        assert_eq!(status["state"], "running");
        assert_eq!(status["workload_status"], Value::Null);
        assert_eq!(agents(&status), 1, "{status}");
    }

    // The control: from inside, the very same requests are obeyed.
    let _client = first.pose_as_part_of(&first);
    eventually("the shim has heard its own container", || {
        let status = first.status();
        status["workload_status"] == "posing" && agents(&status) == 2
    });
    first.use_socket(&first.control_socket(), ASK_TO_STOP).finish();
    assert_eq!(first.output.wait(), 143);
    assert_eq!(second.status()["state"], "running");
}
