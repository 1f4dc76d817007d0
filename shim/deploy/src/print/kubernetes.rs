//! A container as a pod.

use mps_shim_console::values::duration;
use serde_json::{Value, json};

use super::{BY_HAND, PLAIN_GPUS, PLAIN_PORT, Refusal, at, escape, push, put, yaml};
use crate::container::Setting::{self, *};
use crate::container::{Container, Mount, MountKind, Restart};
use crate::environment::{SHIM, TOOLKIT_DEVICES};
use crate::flags::Flag;
use crate::toolkit::Toolkit;

const KEYS: &str = "annotation=metadata.annotations label=metadata.labels hostname=spec.hostname \
    cap-add=spec.containers.0.securityContext.capabilities.add \
    cap-drop=spec.containers.0.securityContext.capabilities.drop \
    cpus=spec.containers.0.resources.limits.cpu \
    health-retries=spec.containers.0.readinessProbe.failureThreshold \
    interactive=spec.containers.0.stdin privileged=spec.containers.0.securityContext.privileged \
    read-only=spec.containers.0.securityContext.readOnlyRootFilesystem \
    runtime=spec.runtimeClassName tty=spec.containers.0.tty workdir=spec.containers.0.workingDir";
/// Where an init container leaves the shim.
const DELIVERY: &str = "/mps-shim";

struct Pod {
    manifest: Value,
    shim: String,
    notes: Vec<&'static str>,
}

pub fn render<'a>(
    container: &Container<'a>,
    shim_image: Option<&str>,
) -> Result<String, (&'a Flag, Refusal)> {
    let Container { title, image, entrypoint, command, settings } = container;
    let name: String = title.to_lowercase().replace('_', "-").chars().take(63).collect();
    let name = name.trim_matches('-');
    let shim = if shim_image.is_some() { format!("{DELIVERY}/mps-shim") } else { SHIM.into() };
    let words =
        entrypoint.iter().chain(*command).map(|word| if word == SHIM { &shim } else { word });
    let probe =
        json!({ "exec": { "command": [shim, "health"] }, "periodSeconds": 5, "timeoutSeconds": 5 });
    let main = json!({ "name": name, "image": image, "command": words.collect::<Vec<_>>(), "readinessProbe": probe });
    let spec = json!({ "containers": [main], "restartPolicy": "Never" });
    let manifest =
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec });
    let mut pod = Pod { manifest, shim, notes: Vec::new() };
    for (flag, setting) in settings {
        pod.add(flag, setting).map_err(|remedy| (*flag, remedy))?;
    }
    match shim_image {
        Some(image) => pod.deliver_shim(image),
        None => pod.notes.push(
            "It mounts the shim and a GPU's pipe directory from this host, so give it a nodeName.",
        ),
    }
    for key in ["command", "env"] {
        escape(&mut pod.main()[key], without_references);
    }
    let notes: String = pod.notes.iter().map(|note| format!("# {note}\n")).collect();
    Ok(notes + &yaml::document(&pod.manifest))
}

impl Pod {
    fn main(&mut self) -> &mut Value {
        at(&mut self.manifest, "spec.containers.0")
    }

    fn add(&mut self, flag: &Flag, setting: &Setting) -> Result<(), Refusal> {
        match *setting {
            Name(_) | Detach(_) | Remove(_) | Network("bridge" | "default") => {}
            StopSignal("SIGTERM") => {}
            StopSignal(_) => {
                self.notes.push("Kubernetes stops it with the image's STOPSIGNAL, or else SIGTERM.")
            }
            Ulimit { .. } => {
                self.notes.push("A pod has no --ulimit; it gets the limits of the node's engine.")
            }
            User(user) => {
                for (key, id) in ["runAsUser", "runAsGroup"].into_iter().zip(user.split(':')) {
                    self.main()["securityContext"][key] =
                        id.parse::<u32>().or(Err("give numbers"))?.into();
                }
            }
            Variable(name, Some(value)) => self.set_variable(name, value),
            Variable(_, None) => return Err("give its value, as in NAME=value"),
            VariableFile(_) => return Err("use --env, or add `envFrom` with a ConfigMap"),
            Memory(bytes) => *at(self.main(), "resources.limits.memory") = json!(bytes.to_string()),
            SharedMemory(bytes) => self.mount_memory("/dev/shm", Some(bytes)),
            StopSeconds(grace) => {
                self.manifest["spec"]["terminationGracePeriodSeconds"] = grace.into()
            }
            Restart(restart) => {
                self.manifest["spec"]["restartPolicy"] = json!(match restart {
                    Restart::Always => "Always",
                    Restart::OnFailure { attempts: Some(0) } => "Never",
                    Restart::OnFailure { attempts: None } => "OnFailure",
                    Restart::OnFailure { .. } =>
                        return Err("a pod counts no restarts, so give no number"),
                });
            }
            Pull("always") => self.main()["imagePullPolicy"] = "Always".into(),
            Pull("never") => self.main()["imagePullPolicy"] = "Never".into(),
            Pull(_) => self.main()["imagePullPolicy"] = "IfNotPresent".into(),
            HealthCommand(line) => {
                let both = without_references(&format!("{} health || exit\n{line}", self.shim));
                *at(self.main(), "readinessProbe.exec.command") = json!(["/bin/sh", "-c", both]);
            }
            Network("host") => self.manifest["spec"]["hostNetwork"] = true.into(),
            Port { host, container } => {
                let protocol = if flag.value.ends_with("/udp") { "UDP" } else { "TCP" };
                let mut port = json!({ "containerPort": container, "protocol": protocol });
                host.iter().for_each(|host| port["hostPort"] = json!(host));
                push(&mut self.main()["ports"], port);
            }
            PortRangeOrAddress => return Err(PLAIN_PORT),
            // A `nvidia.com/gpu` resource would give the GPU to this pod alone.
            Gpus(ref fields) => {
                let [(_, Some(uuids))] = &fields[..] else { return Err(PLAIN_GPUS) };
                self.manifest["spec"]["runtimeClassName"] = "nvidia".into();
                self.set_variable(TOOLKIT_DEVICES, &Toolkit::installed().device_list(uuids));
            }
            Mount(ref mount) => self.mount(mount)?,
            Plain(ref plain) => {
                return self
                    .add_plain(flag)
                    .unwrap_or_else(|| put(&mut self.manifest, KEYS, flag, plain));
            }
            _ => return Err(BY_HAND),
        }
        Ok(())
    }

    /// The plain settings whose values a pod writes in another way.
    fn add_plain(&mut self, flag: &Flag) -> Option<Result<(), Refusal>> {
        let seconds = || duration(&flag.value).ok().map(|time| json!(time.as_secs().max(1)));
        let (path, value) = match (flag.name.as_str(), flag.value.as_str()) {
            ("init", _) | ("ipc", "private" | "shareable") => return Some(Ok(())),
            ("ipc", "host") => ("spec.hostIPC", json!(true)),
            ("pid", "host") => ("spec.hostPID", json!(true)),
            ("health-interval", _) => {
                ("spec.containers.0.readinessProbe.periodSeconds", seconds()?)
            }
            ("health-timeout", _) => {
                ("spec.containers.0.readinessProbe.timeoutSeconds", seconds()?)
            }
            (
                "security-opt",
                "no-new-privileges" | "no-new-privileges:true" | "no-new-privileges=true",
            ) => ("spec.containers.0.securityContext.allowPrivilegeEscalation", json!(false)),
            _ => return None,
        };
        *at(&mut self.manifest, path) = value;
        Some(Ok(()))
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        let list = &mut self.main()["env"];
        list.as_array_mut().into_iter().for_each(|all| all.retain(|other| other["name"] != name));
        push(list, json!({ "name": name, "value": value }));
    }

    fn mount(&mut self, mount: &Mount) -> Result<(), Refusal> {
        let volume = match (mount.kind, &mount.source) {
            _ if mount.has_other_options || mount.propagation.is_some() => return Err(BY_HAND),
            (MountKind::Tmpfs, _) => {
                self.mount_memory(&mount.target, mount.size);
                return Ok(());
            }
            (_, None) => json!({ "emptyDir": {} }),
            (MountKind::Bind, Some(path)) => json!({ "hostPath": { "path": path } }),
            (MountKind::Volume, Some(name)) => {
                json!({ "persistentVolumeClaim": { "claimName": name } })
            }
        };
        self.add_volume(volume, &mount.target, mount.read_only);
        Ok(())
    }

    fn mount_memory(&mut self, target: &str, size: Option<u64>) {
        let mut volume = json!({ "emptyDir": { "medium": "Memory" } });
        size.iter().for_each(|size| volume["emptyDir"]["sizeLimit"] = json!(size.to_string()));
        self.add_volume(volume, target, false);
    }

    /// Adds the volume and its mount, and returns the volume's name.
    fn add_volume(&mut self, mut volume: Value, target: &str, read_only: bool) -> String {
        let volumes = &mut self.manifest["spec"]["volumes"];
        let name = format!("volume{}", volumes.as_array().map_or(0, Vec::len) + 1);
        volume["name"] = json!(name);
        push(volumes, volume);
        let mount = json!({ "name": name, "mountPath": target, "readOnly": read_only });
        push(&mut self.main()["volumeMounts"], mount);
        name
    }

    fn deliver_shim(&mut self, image: &str) {
        self.notes
            .push("The cluster's plugin gives it the GPU and MPS. On GKE, add hostIPC: true.");
        self.main()["resources"]["limits"]["nvidia.com/gpu"] = 1.into();
        let name = self.add_volume(json!({ "emptyDir": {} }), DELIVERY, true);
        let mounts = json!([{ "name": name, "mountPath": DELIVERY }]);
        let copy = json!({ "name": "copy-mps-shim", "image": image, "command": ["cp", SHIM, DELIVERY], "volumeMounts": mounts });
        push(&mut self.manifest["spec"]["initContainers"], copy);
    }
}

/// In a command or a variable, the kubelet replaces `$(NAME)`, and reads `$$` as `$`.
fn without_references(text: &str) -> String {
    let doubled = |(at, letter): (usize, char)| match letter {
        '$' if text[at + 1..].starts_with(['$', '(']) => "$$".into(),
        _ => letter.to_string(),
    };
    text.char_indices().map(doubled).collect()
}
