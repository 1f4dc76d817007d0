//! A container as a Nomad job with one task.

use serde_json::{Value, json};

use super::hcl::{block, literal};
use super::{BY_HAND, Refusal, at, push, put};
use crate::container::Setting::{self, *};
use crate::container::{Container, Mount, MountKind, Restart};
use crate::environment::TOOLKIT_DEVICES;
use crate::flags::Flag;
use crate::toolkit::Toolkit;

/// Nomad takes a map whose keys have dots, or a block, only as a list of one map.
const DRIVER_KEYS: &str = "add-host=extra_hosts cap-add cap-drop dns=dns_servers \
    dns-option=dns_options dns-search=dns_search_domains group-add hostname init interactive \
    ip=ipv4_address ip6=ipv6_address ipc=ipc_mode label=labels.0 log-driver=logging.0.type \
    log-opt=logging.0.config.0 mac-address no-healthcheck=healthchecks.0.disable oom-score-adj \
    pid=pid_mode pids-limit privileged read-only=readonly_rootfs runtime security-opt \
    storage-opt=storage_opt.0 sysctl=sysctl.0 tty userns=userns_mode uts=uts_mode volume-driver \
    workdir=work_dir";
const EVACUATED_STATUS: &str = "MPS_SHIM_EVACUATED_STATUS";
/// A Nomad client cuts `kill_timeout` to this many seconds, unless it is set up otherwise.
const USUAL_MAX_KILL_TIMEOUT: i64 = 30;

struct Job {
    task: Value,
    /// The settings of the docker driver.
    config: Value,
    ports: Vec<String>,
    memory: Option<u64>,
    restart: Restart,
    notes: Vec<String>,
}

pub fn render<'a>(container: &Container<'a>) -> Result<String, (&'a Flag, Refusal)> {
    let Container { title, image, entrypoint, command, settings } = container;
    let mut job = Job {
        task: json!({ "driver": "docker", "kill_signal": "SIGTERM" }),
        config: json!({ "image": image, "entrypoint": entrypoint, "args": command }),
        ports: Vec::new(),
        memory: None,
        restart: Restart::OnFailure { attempts: Some(0) },
        notes: vec!["Nomad runs it detached, and removes its container afterwards.".into()],
    };
    for (flag, setting) in settings {
        job.add(flag, setting).map_err(|remedy| (*flag, remedy))?;
    }
    Ok(job.write(title))
}

impl Job {
    fn add(&mut self, flag: &Flag, setting: &Setting) -> Result<(), Refusal> {
        let config = &mut self.config;
        match *setting {
            Name(_) | Detach(_) | Remove(_) => {}
            User(user) => self.task["user"] = user.into(),
            Variable(name, Some(value)) => self.set_variable(name, value),
            Variable(_, None) => return Err("give its value, as in NAME=value"),
            VariableFile(_) => return Err("use --env, or add a `template` with `env = true`"),
            Memory(bytes) => self.memory = Some(bytes.div_ceil(1 << 20)),
            SharedMemory(bytes) => config["shm_size"] = bytes.into(),
            Ulimit { name, .. } => at(config, "ulimit.0")[name] = flag.pair().1.into(),
            StopSignal(name) if name.starts_with("SIGRT") => {
                return Err("Nomad sends no real-time signal, so choose another");
            }
            StopSignal(name) => self.task["kill_signal"] = name.into(),
            StopSeconds(seconds) => self.set_grace(seconds),
            Restart(restart) => self.restart = restart,
            Pull(policy) if policy != "never" => config["force_pull"] = json!(policy == "always"),
            Network(name) if !name.contains('=') && config.get("network_mode").is_none() => {
                config["network_mode"] = name.into();
            }
            NetworkAlias(alias) => push(&mut config["network_aliases"], alias),
            Port { host, container } => self.publish(host, container),
            PortRangeOrAddress => return Err(super::PLAIN_PORT),
            Device(device) if device.starts_with('/') => {
                let keys = ["host_path", "container_path", "cgroup_permissions"];
                let mut parts: Vec<_> = device.splitn(3, ':').collect();
                if parts.get(1).is_none_or(|second| !second.starts_with('/')) {
                    parts.insert(1, parts[0]);
                }
                push(&mut config["devices"], keys.into_iter().zip(parts).collect::<Value>());
            }
            // Nomad's own `device` block would give the GPU to this task alone.
            Gpus(ref fields) => {
                let [(_, Some(uuids))] = &fields[..] else { return Err(super::PLAIN_GPUS) };
                config["runtime"] = "nvidia".into();
                self.set_variable(TOOLKIT_DEVICES, &Toolkit::installed().device_list(uuids));
            }
            // Docker makes the missing source of a --volume, and Nomad does so only in this form.
            Mount(Mount { kind: MountKind::Bind, short_form: Some(ref text), .. }) => {
                push(&mut config["volumes"], text.as_str());
            }
            Mount(ref mount) => {
                let keys = ["readonly", "bind_options.0.propagation", "tmpfs_options.0.size"];
                push(&mut config["mounts"], super::mount(mount, keys)?);
            }
            Plain(ref plain) => put(config, DRIVER_KEYS, flag, plain)?,
            _ => return Err(BY_HAND),
        }
        Ok(())
    }

    /// Nomad's client replaces `${NAME}` in a variable and knows no escape, so the `$` comes from
    /// `meta`.
    fn set_variable(&mut self, name: &str, value: &str) {
        if value.contains("${") {
            self.task["meta"]["dollar"] = "$".into();
        }
        self.task["env"][name] = value.replace("${", "${NOMAD_META_dollar}{").into();
    }

    fn set_grace(&mut self, seconds: i64) {
        self.task["kill_timeout"] = format!("{seconds}s").into();
        if seconds > USUAL_MAX_KILL_TIMEOUT {
            self.notes.push(format!("Raise the client's max_kill_timeout to {seconds}s or more."));
        }
    }

    /// Nomad maps each port for both TCP and UDP.
    fn publish(&mut self, host: Option<u16>, to: u16) {
        let attributes =
            host.map_or(json!({ "to": to }), |host| json!({ "static": host, "to": to }));
        let label = format!("port{}", self.ports.len() + 1);
        self.ports.push(block(&format!("port \"{label}\""), &attributes, &[]));
        push(&mut self.config["ports"], label);
    }

    fn write(mut self, title: &str) -> String {
        if ["ipc", "pid", "userns", "uts"]
            .iter()
            .any(|kind| self.config[format!("{kind}_mode")].is_string())
        {
            self.notes.push("From Nomad 2.0.4 the client's docker plugin needs allow_privileged or allowed_modes.".into());
        }
        // Nomad would take a batch job that exits with 0 on an evacuation for finished.
        if !matches!(self.restart, Restart::Always) && self.task["env"][EVACUATED_STATUS].is_null()
        {
            self.set_variable(EVACUATED_STATUS, "75");
        }
        escape_for_client(&mut self.config);
        let mut in_task = vec![block("config", &self.config, &[])];
        match self.memory {
            Some(memory) => in_task.push(block("resources", &json!({ "memory": memory }), &[])),
            None => self.notes.push("Nomad limits it to 300 MB; give --memory for more.".into()),
        }
        let (kind, attempts) = match self.restart {
            Restart::Always => ("service", None),
            Restart::OnFailure { attempts } => ("batch", attempts),
        };
        let mut in_group = match attempts {
            None => {
                let policy =
                    json!({ "attempts": 10, "interval": "1m", "delay": "2s", "mode": "delay" });
                vec![block("restart", &policy, &[])]
            }
            Some(attempts) => vec![
                block("restart", &json!({ "attempts": attempts, "mode": "fail" }), &[]),
                block("reschedule", &json!({ "attempts": 0, "unlimited": false }), &[]),
            ],
        };
        if !self.ports.is_empty() {
            in_group.push(block("network", &Value::Null, &self.ports));
        }
        in_group.push(block(&format!("task \"{title}\""), &self.task, &in_task));
        let group = block(&format!("group \"{title}\""), &Value::Null, &in_group);
        let notes: String = self.notes.iter().map(|note| format!("# {note}\n")).collect();
        notes + &block(&format!("job \"{title}\""), &json!({ "type": kind }), &[group])
    }
}

/// Nomad's client evaluates a driver's settings as templates for a second time.
fn escape_for_client(value: &mut Value) {
    match value {
        Value::String(text) => *text = literal(text),
        Value::Array(items) => items.iter_mut().for_each(escape_for_client),
        Value::Object(map) => {
            map.values_mut().for_each(escape_for_client);
            *map = std::mem::take(map).into_iter().map(|(k, v)| (literal(&k), v)).collect();
        }
        _ => {}
    }
}
