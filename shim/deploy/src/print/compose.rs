//! A container as a Compose service.

use serde_json::{Value, json};

use super::{BY_HAND, Refusal, at, escape, push, put, yaml};
use crate::container::Setting::{self, *};
use crate::container::{Container, Mount, MountKind};
use crate::flags::Flag;

const KEYS: &str = "add-host=extra_hosts annotation=annotations cap-add cap-drop cgroup-parent \
    cgroupns=cgroup cpu-period cpu-quota cpu-rt-period cpu-rt-runtime cpu-shares cpus \
    cpuset-cpus=cpuset device-cgroup-rule=device_cgroup_rules dns dns-option=dns_opt dns-search \
    domainname expose group-add health-interval=healthcheck.interval \
    health-retries=healthcheck.retries health-start-interval=healthcheck.start_interval \
    health-start-period=healthcheck.start_period health-timeout=healthcheck.timeout hostname init \
    interactive=stdin_open ipc isolation label=labels link=external_links log-driver=logging.driver \
    log-opt=logging.options mac-address memory-reservation=deploy.resources.reservations.memory \
    memory-swap=memswap_limit memory-swappiness=mem_swappiness no-healthcheck=healthcheck.disable \
    oom-kill-disable oom-score-adj pid pids-limit platform privileged read-only runtime security-opt \
    storage-opt sysctl=sysctls tty userns=userns_mode uts workdir=working_dir";
const GPU_PATH: &str = "deploy.resources.reservations.devices.0";
const MOUNT_KEYS: [&str; 3] = ["read_only", "bind.propagation", "tmpfs.size"];

#[derive(Default)]
struct Project<'a> {
    file: Value,
    service: Value,
    aliases: Vec<&'a Flag>,
    // To Compose these two are options of the command, and no part of the service.
    detach: bool,
    remove: bool,
}

pub fn render<'a>(container: &Container<'a>) -> Result<String, (&'a Flag, Refusal)> {
    let Container { title, image, entrypoint, command, settings } = container;
    let service = json!({ "image": image, "entrypoint": entrypoint });
    let mut project = Project { service, ..Project::default() };
    if !command.is_empty() {
        project.service["command"] = json!(command);
    }
    for (flag, setting) in settings {
        project.add(flag, setting).map_err(|remedy| (*flag, remedy))?;
    }
    let Project { mut file, mut service, aliases, detach, remove } = project;
    if let Some(flag) = aliases.last() {
        let networks = service["networks"].as_object_mut().filter(|all| all.len() == 1);
        let network = networks.and_then(|all| all.values_mut().next());
        network.ok_or((*flag, "give exactly one --network of your own"))?["aliases"] =
            aliases.iter().map(|flag| flag.value.as_str()).collect();
    }
    file["services"][title] = service;
    // `$` starts a variable in a value, but not in a key.
    escape(&mut file, |text| text.replace('$', "$$"));
    let detach = if detach { " --detach" } else { "" };
    let verb = if remove { "run --rm --service-ports" } else { "up" };
    Ok(format!("# Start it with: docker compose {verb}{detach} {title}\n{}", yaml::document(&file)))
}

impl<'a> Project<'a> {
    fn add(&mut self, flag: &'a Flag, setting: &Setting) -> Result<(), Refusal> {
        // Compose writes sizes, ports and policies as Docker does.
        let (service, as_typed) = (&mut self.service, json!(flag.value));
        match *setting {
            Name(name) => service["container_name"] = name.into(),
            Detach(is_on) => self.detach = is_on,
            Remove(is_on) => self.remove = is_on,
            User(user) => service["user"] = user.into(),
            Variable(name, value) => service["environment"][name] = value.into(),
            VariableFile(ref path) => {
                push(&mut service["env_file"], json!({ "path": path, "format": "raw" }));
            }
            Memory(_) => service["mem_limit"] = as_typed,
            SharedMemory(_) => service["shm_size"] = as_typed,
            Ulimit { name, soft, hard } => {
                service["ulimits"][name] = json!({ "soft": soft, "hard": hard });
            }
            StopSignal(name) => service["stop_signal"] = name.into(),
            StopSeconds(grace) => service["stop_grace_period"] = format!("{grace}s").into(),
            Restart(_) => service["restart"] = as_typed,
            Pull(policy) => service["pull_policy"] = policy.into(),
            HealthCommand(line) => service["healthcheck"]["test"] = json!(["CMD-SHELL", line]),
            Network(name) if name.contains('=') => return Err("give just its name"),
            Network("default") => service["network_mode"] = "bridge".into(),
            Network(name) if name.contains(':') => service["network_mode"] = as_typed,
            Network("bridge" | "host" | "none") => service["network_mode"] = as_typed,
            Network(name) => {
                service["networks"][name] = json!({});
                self.file["networks"][name] = json!({ "external": true });
            }
            NetworkAlias(_) => self.aliases.push(flag),
            Port { .. } | PortRangeOrAddress => push(&mut service["ports"], as_typed),
            Device(device) => push(&mut service["devices"], device),
            Gpus(ref fields) => *at(service, GPU_PATH) = gpus(fields)?,
            Mount(ref mount) => self.mount(mount)?,
            VolumesFrom(name) => push(&mut service["volumes_from"], format!("container:{name}")),
            Plain(ref plain) => put(service, KEYS, flag, plain)?,
        }
        Ok(())
    }

    fn mount(&mut self, mount: &Mount) -> Result<(), Refusal> {
        // Without a name of its own, Compose would make a new volume under the project's.
        if let (MountKind::Volume, Some(name)) = (mount.kind, &mount.source) {
            self.file["volumes"][name] = json!({ "name": name });
        }
        match &mount.short_form {
            Some(text) if mount.kind == MountKind::Tmpfs => {
                push(&mut self.service["tmpfs"], json!(text))
            }
            Some(text) => push(&mut self.service["volumes"], json!(text)),
            None => push(&mut self.service["volumes"], super::mount(mount, MOUNT_KEYS)?),
        }
        Ok(())
    }
}

fn gpus(fields: &[(String, Option<String>)]) -> Result<Value, Refusal> {
    let mut request = json!({ "driver": "nvidia", "capabilities": ["gpu"] });
    for (key, value) in fields {
        let value = value.as_deref().unwrap_or_default();
        match key.as_str() {
            "device" => request["device_ids"] = value.split(',').collect(),
            "capabilities" => value.split(',').for_each(|name| push(&mut request[key], name)),
            "driver" => request[key] = value.into(),
            _ => return Err(BY_HAND),
        }
    }
    Ok(request)
}
