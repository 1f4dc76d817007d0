//! The manifests in kubernetes/, and printed pods: checked by a real API server, and run by Podman.

use std::fs;
use std::path::Path;
use std::process::Command;

use mps_shim_tests::{Spawn, eventually};
use serde_json::{Value, json};

use crate::engine::{Host, Image, VICTIM, docker, has, repository, succeed};
use crate::runtime::node::{NEEDS, Node, Sandbox};

fn printed(host: &Host, ours: &str, words: &str) -> String {
    let mut command = host.gpu.shim(&format!("docker --print kubernetes {ours} run"));
    succeed(command.env("MPS_SHIM_DIRECTORY", host.directory()).args(host.words(words)))
}

#[test]
fn an_api_server_accepts_every_manifest() {
    if !has(
        &[&NEEDS[..], &["etcd --version", "kube-apiserver --version", "openssl version"]].concat()
    ) {
        return;
    }
    let host = Host::start();
    let (sandbox, here) = (Sandbox::start(), host.gpu.directory().display());
    succeed(&mut sandbox.command(&format!("openssl genrsa -out {here}/key 2048")));
    fs::write(format!("{here}/tokens"), "secret,admin,1,system:masters").unwrap();
    let _etcd = sandbox.command("etcd --data-dir /run/etcd").start();
    let server = format!(
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \
         --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir /run/certificates \
         --token-auth-file {here}/tokens --service-account-issuer none --allow-privileged \
         --service-account-key-file {here}/key --service-account-signing-key-file {here}/key \
         --disable-admission-plugins ServiceAccount --service-cluster-ip-range 10.0.0.0/24"
    );
    let _server = sandbox.command(&server).start();
    let kubectl = |words: &str| {
        let access = "--server https://127.0.0.1:6443 --token secret --insecure-skip-tls-verify";
        let mut command = sandbox.command(&format!("kubectl {access} {words}"));
        command.env("HOME", host.gpu.directory()).env_remove("KUBECONFIG");
        command
    };
    // It is slow to start on a busy machine, so each stage has a wait of its own.
    for stage in ["/livez/ping", "/readyz", "/api/v1/namespaces/default"] {
        let answers = || kubectl(&format!("get --raw {stage}")).finish().status == 0;
        eventually("the API server answers", answers);
    }
    let create = |text: &str| {
        let process = kubectl("create --validate=strict --output json --filename -").start();
        process.send(text);
        let created = process.finish();
        assert_eq!(created.status, 0, "{text}\n{}", created.stderr);
        serde_json::from_str::<Value>(&created.stdout).unwrap()
    };

    succeed(
        kubectl("apply --validate=strict --warnings-as-errors --kustomize")
            .arg(repository("kubernetes")),
    );
    create(
        "apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: {name: nvidia}\nhandler: nvidia",
    );
    let example =
        |name| fs::read_to_string(repository(&format!("kubernetes/examples/{name}.yaml"))).unwrap();
    assert_eq!(create(&example("runtime-class"))["spec"]["nodeSelector"]["mps-shim"], "true");
    create(&example("init-container"));

    let options = "--name My_App -dit --rm --gpus all --stop-timeout 40 --restart always -m 1g \
        --annotation a=b --cap-add NET_RAW --cap-drop ALL --cpus 1.5 -e A=$(B) -h box --init -l c=d \
        --health-cmd true --health-interval 1m --health-retries 2 --health-timeout 2s --pid host \
        -p 80:81/udp --pull never --read-only --security-opt no-new-privileges --shm-size 1g \
        --tmpfs /t --ulimit memlock=-1 -u 5:6 -v data:/d -v /a:/b:ro -w /w IMAGE echo $$ $HOME";
    let pod = create(&printed(&host, "", options));
    for (path, expected) in [
        ("runtimeClassName", json!("nvidia")),
        ("terminationGracePeriodSeconds", json!(40)),
        ("containers/0/name", json!("my-app")),
        (
            "containers/0/command",
            json!(["/usr/local/bin/mps-shim", "run", "--", "echo", "$$$", "$HOME"]),
        ),
        ("containers/0/env/0/value", json!("$$(B)")),
        ("containers/0/resources/limits", json!({ "cpu": "1500m", "memory": "1073741824" })),
        ("containers/0/readinessProbe/periodSeconds", json!(60)),
        ("containers/0/securityContext/runAsGroup", json!(6)),
    ] {
        assert_eq!(pod["spec"].pointer(&format!("/{path}")), Some(&expected), "{path}");
    }
    let pod = create(&printed(&host, "--shim-image shim", "--name delivered --gpus 1 IMAGE id"));
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"], "1");
    assert!(!pod.to_string().contains("hostPath"), "{pod}");
}

fn read(file: &Path) -> Value {
    let mut kubectl = Command::new("kubectl");
    kubectl
        .env("KUBECONFIG", "/dev/null")
        .args("label --local --output json read=yes --filename".split(' '));
    serde_json::from_str(&succeed(kubectl.arg(file))).unwrap()
}

fn play(node: &Node, runtime: &str, pod: &Value) {
    fs::write(node.file("pod.json"), pod.to_string()).unwrap();
    node.succeed(&format!("podman --runtime {runtime} kube play --network none HERE/pod.json"));
}

/// What NVIDIA's device plugin adds to a container.
fn add_plugins_part(pod: &mut Value) {
    let push = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
    let spec = &mut pod["spec"];
    push(
        &mut spec["containers"][0]["env"],
        json!({ "name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/mps" }),
    );
    for (name, path, inside) in
        [("pipe", "/run/mps-shim/0", "/mps"), ("shm", "/dev/shm", "/dev/shm")]
    {
        push(&mut spec["volumes"], json!({ "name": name, "hostPath": { "path": path } }));
        push(
            &mut spec["containers"][0]["volumeMounts"],
            json!({ "name": name, "mountPath": inside }),
        );
    }
}

#[test]
fn the_pods_run_and_one_leaves_without_hurting_the_others() {
    if !has(&[&NEEDS[..], &["podman --version", "kubectl version --client"]].concat()) {
        return;
    }
    let (node, shim) = (Node::on(Host::without_daemon()).with_podman(), Image::shim());
    let image = &node.host.image.0;
    let bases = format!("--build-arg BASE={image} --build-arg SHIM={}", shim.0);
    let daemon = Image::build(&repository("docker/daemon"), &bases);
    succeed(docker("save --output").arg(node.file("daemon.tar")).arg(&daemon.0));
    node.succeed("podman load --input HERE/daemon.tar");
    node.succeed("sed -i /DIRECTORY/d /etc/default/mps-shim");

    // Podman knows no DaemonSet.
    let mut spec = read(&repository("kubernetes/daemon.yaml"))["spec"]["template"]["spec"].take();
    spec["containers"][0]["image"] = json!(daemon.0);
    // It would publish them, and there is no network.
    spec["containers"][0]["ports"] = json!([]);
    play(
        &node,
        "runc",
        &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "mps" }, "spec": spec }),
    );
    let daemons_log = node.command("podman logs --follow mps-daemon").start();
    daemons_log.expect("is ready");
    let is_ready = |words: &str| node.command(&format!("podman exec {words}")).finish().status == 0;
    eventually("the daemon is ready", || is_ready("mps-daemon mps-shim health"));

    let mut with_runtime = read(&repository("kubernetes/examples/runtime-class.yaml"));
    let mut with_init = read(&repository("kubernetes/examples/init-container.yaml"));
    with_init["spec"]["initContainers"][0]["image"] = json!(daemon.0);
    for pod in [&mut with_runtime, &mut with_init] {
        pod["spec"]["containers"][0]["image"] = json!(image);
        pod["spec"]["containers"][0]["args"] = json!(["tenant", "init", "neighbour"]);
    }
    let text = printed(
        &node.host,
        &format!("--shim-image {}", daemon.0),
        &format!("--name victim IMAGE {VICTIM}"),
    );
    fs::write(node.file("printed.yaml"), text).unwrap();
    let mut victim = read(&node.file("printed.yaml"));
    [&mut with_init, &mut victim].into_iter().for_each(add_plugins_part);

    let here = "--gpu-access manual --directory /run/mps-shim";
    let gpu = format!("--gpus device={} -v /dev/shm:/dev/shm", node.host.gpu.uuids()[0]);
    let text =
        printed(&node.host, here, &format!("--name mounted {gpu} IMAGE tenant init neighbour"));
    fs::write(node.file("printed.yaml"), text).unwrap();
    let mounted = read(&node.file("printed.yaml"));

    let mut logs = Vec::new();
    for (runtime, pod, cue) in [
        ("mps-shim", &with_runtime, "initialized mps=true"),
        ("runc", &with_init, "initialized mps=true"),
        ("runc", &mounted, "initialized mps=true"),
        ("runc", &victim, "standing"),
    ] {
        play(&node, runtime, pod);
        let main = &pod["spec"]["containers"][0];
        let name = format!("{}-{}", pod["metadata"]["name"], main["name"]).replace('"', "");
        logs.push(node.command(&format!("podman logs --follow {name}")).start());
        logs.last().unwrap().expect_stdout(cue);
        let probe = &main["readinessProbe"]["exec"]["command"];
        let probe = format!("{name} {} {}", probe[0], probe[1]).replace('"', "");
        eventually("its probe passes", || is_ready(&probe));
    }
    logs.pop();
    node.succeed("podman pod stop victim");
    assert_eq!(node.succeed("podman inspect --format {{.State.ExitCode}} victim-victim"), "143");
    mps_shim_tests::Neighbours(logs).assert_unhurt();
}
