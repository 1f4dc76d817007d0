//! The options that become settings of Nomad's docker driver.

use serde_json::{Value, json};

use super::mount::Mount;
use super::nomad::TARGET;
use super::{BY_HAND, bytes, hcl, push, untranslatable};
use crate::flags::Flag;
use crate::{Error, Run};

pub struct Config(Value);

impl Config {
    pub fn new(run: &Run) -> Self {
        Self(json!({ "image": run.image, "entrypoint": run.entrypoint, "args": run.command }))
    }

    pub fn translate(&mut self, flag: &Flag) -> Result<(), Error> {
        let (config, value) = (&mut self.0, flag.value.as_str());
        let key = key(&flag.name);
        match flag.name.as_str() {
            "hostname" | "ip" | "ip6" | "ipc" | "mac-address" | "pid" | "runtime" | "userns"
            | "uts" | "volume-driver" | "workdir" => config[key] = value.into(),
            "network" if !value.contains('=') && config.get(&key).is_none() => {
                config[key] = value.into();
            }
            "init" | "interactive" | "privileged" | "read-only" | "tty" => {
                config[key] = flag.is_on().into();
            }
            "add-host" | "cap-add" | "cap-drop" | "dns" | "dns-option" | "dns-search"
            | "group-add" | "network-alias" | "security-opt" => push(&mut config[key], value),
            "oom-score-adj" | "pids-limit" => config[key] = flag.number()?.into(),
            "shm-size" => config[key] = bytes(flag, value)?.into(),
            "label" | "storage-opt" | "sysctl" | "ulimit" => set_pair(&mut config[key], flag),
            "log-driver" => only(&mut config["logging"])["type"] = value.into(),
            "log-opt" => set_pair(&mut only(&mut config["logging"])["config"], flag),
            "no-healthcheck" => only(&mut config["healthchecks"])["disable"] = flag.is_on().into(),
            "pull" if value != "never" => config["force_pull"] = (value == "always").into(),
            "device" if value.starts_with('/') => {
                let keys = ["host_path", "container_path", "cgroup_permissions"];
                let mut parts: Vec<_> = value.splitn(3, ':').collect();
                if parts.get(1).is_none_or(|second| !second.starts_with('/')) {
                    parts.insert(1, parts[0]);
                }
                push(&mut config["devices"], keys.into_iter().zip(parts).collect::<Value>());
            }
            "mount" | "tmpfs" | "volume" => self.mount(flag)?,
            _ => return Err(untranslatable(flag, TARGET, BY_HAND)),
        }
        Ok(())
    }

    pub fn add_port(&mut self, label: &str) {
        push(&mut self.0["ports"], label);
    }

    pub fn block(mut self) -> String {
        escape_for_client(&mut self.0);
        hcl::block("config", &self.0, &[])
    }

    fn mount(&mut self, flag: &Flag) -> Result<(), Error> {
        let mount = Mount::read(flag, TARGET)?;
        // Docker makes the missing source of a --volume, and Nomad does so only in this form.
        if let ("volume", "bind", Some(source)) = (&*flag.name, &*mount.kind, &mount.source) {
            let rest = flag.value.split_once(':').unwrap_or_default().1;
            push(&mut self.0["volumes"], format!("{source}:{rest}"));
            return Ok(());
        }
        let mut entry =
            json!({ "type": mount.kind, "target": mount.target, "readonly": mount.read_only });
        if let Some(source) = mount.source {
            entry["source"] = source.into();
        }
        if let Some(propagation) = mount.propagation {
            entry["bind_options"] = json!([{ "propagation": propagation }]);
        }
        if let Some(size) = mount.size {
            entry["tmpfs_options"] = json!([{ "size": size }]);
        }
        push(&mut self.0["mounts"], entry);
        Ok(())
    }
}

fn key(option: &str) -> String {
    match option {
        "add-host" => "extra_hosts".into(),
        "dns" => "dns_servers".into(),
        "dns-option" => "dns_options".into(),
        "dns-search" => "dns_search_domains".into(),
        "ip" => "ipv4_address".into(),
        "ip6" => "ipv6_address".into(),
        "ipc" | "network" | "pid" | "userns" | "uts" => format!("{option}_mode"),
        "label" => "labels".into(),
        "network-alias" => "network_aliases".into(),
        "read-only" => "readonly_rootfs".into(),
        "workdir" => "work_dir".into(),
        _ => option.replace('-', "_"),
    }
}

/// Nomad takes a map whose keys have dots, or a block, only as a list of one map.
fn only(list: &mut Value) -> &mut Value {
    if list.is_null() {
        *list = json!([{}]);
    }
    &mut list[0]
}

fn set_pair(list: &mut Value, flag: &Flag) {
    only(list)[flag.pair().0] = flag.pair().1.unwrap_or_default().into();
}

/// The client evaluates a driver's settings as templates for a second time.
fn escape_for_client(value: &mut Value) {
    match value {
        Value::String(text) => *text = hcl::literal(text),
        Value::Array(items) => items.iter_mut().for_each(escape_for_client),
        Value::Object(map) => {
            map.values_mut().for_each(escape_for_client);
            *map = std::mem::take(map).into_iter().map(|(k, v)| (hcl::literal(&k), v)).collect();
        }
        _ => {}
    }
}
