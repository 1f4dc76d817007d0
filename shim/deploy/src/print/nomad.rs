//! A container as a Nomad job with one task.

use serde_json::{Value, json};

use super::hcl::block;
use super::nomad_config::Config;
use super::{bytes, title, untranslatable};
use crate::flags::Flag;
use crate::gpu::RUNTIME_VARIABLE;
use crate::{Error, Run, fields};

pub const TARGET: &str = "Nomad";
/// Where a client cuts `kill_timeout` short, unless it is set up otherwise.
const USUAL_MAX_KILL_TIMEOUT: i64 = 30;

struct Job {
    task: Value,
    config: Config,
    ports: Vec<String>,
    memory: Option<u64>,
    restart: Restart,
    notes: Vec<String>,
}

enum Restart {
    Always,
    OnFailure { attempts: Option<u32> },
}

pub fn render(run: &Run) -> Result<String, Error> {
    let mut job = Job {
        task: json!({ "driver": "docker", "kill_signal": "SIGTERM" }),
        config: Config::new(run),
        ports: Vec::new(),
        memory: None,
        restart: Restart::OnFailure { attempts: Some(0) },
        notes: vec!["Nomad runs it detached, and removes its container afterwards.".into()],
    };
    run.flags.iter().try_for_each(|flag| job.translate(flag))?;
    Ok(job.write(&title(run)))
}

impl Job {
    fn translate(&mut self, flag: &Flag) -> Result<(), Error> {
        let refuse = |remedy| Err(untranslatable(flag, TARGET, remedy));
        match (flag.name.as_str(), flag.pair()) {
            ("detach" | "rm" | "name", _) => {}
            ("env", (name, Some(value))) => self.set_variable(name, value),
            ("env", (_, None)) => return refuse("give its value, as in NAME=value"),
            ("env-file", _) => return refuse("use --env, or add a `template` with `env = true`"),
            ("user", _) => self.task["user"] = flag.value.as_str().into(),
            ("memory", _) => self.memory = Some(bytes(flag, &flag.value)?.div_ceil(1 << 20)),
            ("stop-signal", (name, _)) if name.starts_with("SIGRT") => {
                return refuse("Nomad sends no real-time signal, so choose another");
            }
            ("stop-signal", (name, _)) => self.task["kill_signal"] = name.into(),
            ("stop-timeout", _) => self.set_grace(flag.number()?),
            ("restart", _) => self.restart = restart(flag)?,
            ("publish", _) => self.publish(flag)?,
            // Nomad's own `device` block would give the GPU to this task alone.
            ("gpus", _) => match &fields::split(flag)[..] {
                [(_, Some(uuids))] => {
                    self.set_variable(RUNTIME_VARIABLE, uuids);
                    self.config
                        .translate(&Flag { name: "runtime".into(), value: "nvidia".into() })?;
                }
                _ => return refuse("give only `device=`, and set NVIDIA_DRIVER_CAPABILITIES"),
            },
            _ => self.config.translate(flag)?,
        }
        Ok(())
    }

    /// The client replaces `${NAME}` in a variable and knows no escape, so the `$` comes from `meta`.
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

    fn publish(&mut self, flag: &Flag) -> Result<(), Error> {
        // Nomad maps each port for both TCP and UDP.
        let ports = flag.value.trim_end_matches("/tcp").trim_end_matches("/udp");
        let ports: Result<Vec<u16>, _> = ports.split(':').map(str::parse).collect();
        let attributes = match ports.as_deref() {
            Ok([to]) => json!({ "to": to }),
            Ok([host, to]) => json!({ "static": host, "to": to }),
            _ => {
                let remedy = "write [HOST_PORT:]PORT, with no range and no address";
                return Err(untranslatable(flag, TARGET, remedy));
            }
        };
        let label = format!("port{}", self.ports.len() + 1);
        self.ports.push(block(&format!("port \"{label}\""), &attributes, &[]));
        self.config.add_port(&label);
        Ok(())
    }

    fn write(mut self, title: &str) -> String {
        let mut in_task = vec![self.config.block()];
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

fn restart(flag: &Flag) -> Result<Restart, Error> {
    let wrong = || flag.not_like("no, always, unless-stopped or on-failure:3");
    match flag.value.split_once(':').unwrap_or((&flag.value, "0")) {
        ("no", "0") => Ok(Restart::OnFailure { attempts: Some(0) }),
        ("always" | "unless-stopped", "0") => Ok(Restart::Always),
        ("on-failure", "0") => Ok(Restart::OnFailure { attempts: None }),
        ("on-failure", count) => {
            Ok(Restart::OnFailure { attempts: Some(count.parse().map_err(|_| wrong())?) })
        }
        _ => Err(wrong()),
    }
}
