//! A container as a Compose service.

use serde_json::{Value, json};

use super::mount::{Mount, absolute};
use super::{BY_HAND, push, title, untranslatable, yaml};
use crate::flags::Flag;
use crate::{Error, Run, fields};

const TARGET: &str = "Compose";

pub fn render(run: &Run) -> Result<String, Error> {
    let title = title(run);
    let mut file = json!({});
    let mut service = json!({ "image": run.image, "entrypoint": run.entrypoint });
    if !run.command.is_empty() {
        service["command"] = json!(run.command);
    }
    for flag in &run.flags {
        translate(flag, &mut service, &mut file)?;
    }
    if let Some(flag) = run.last("network-alias") {
        let networks = service["networks"].as_object_mut().filter(|all| all.len() == 1);
        let network = networks.and_then(|all| all.values_mut().next());
        let remedy = "give exactly one --network of your own";
        network.ok_or_else(|| untranslatable(flag, TARGET, remedy))?["aliases"] =
            run.all("network-alias").map(|flag| flag.value.as_str()).collect();
    }
    file["services"][&title] = service;

    // To Compose these two are options of the command, and no part of the service.
    let is_on = |name| run.last(name).is_some_and(Flag::is_on);
    let detach = if is_on("detach") { " --detach" } else { "" };
    let verb = if is_on("rm") { "run --rm --service-ports" } else { "up" };
    Ok(format!("# Start it with: docker compose {verb}{detach} {title}\n{}", yaml::document(&file)))
}

fn translate(flag: &Flag, service: &mut Value, file: &mut Value) -> Result<(), Error> {
    let (name, value) = (flag.name.as_str(), flag.value.as_str());
    let key = key(name);
    let health_key = key.trim_start_matches("health_");
    match name {
        "detach" | "rm" | "network-alias" => {}
        "memory-swap" if value == "-1" => service[key] = (-1).into(),
        "cgroup-parent" | "cgroupns" | "cpus" | "cpuset-cpus" | "domainname" | "hostname"
        | "ipc" | "isolation" | "mac-address" | "memory" | "memory-swap" | "name" | "pid"
        | "platform" | "pull" | "restart" | "runtime" | "shm-size" | "stop-signal" | "user"
        | "userns" | "uts" | "workdir" => service[key] = value.into(),
        "cpu-period" | "cpu-quota" | "cpu-rt-period" | "cpu-rt-runtime" | "cpu-shares"
        | "memory-swappiness" | "oom-score-adj" | "pids-limit" => {
            service[key] = flag.number()?.into();
        }
        "init" | "interactive" | "oom-kill-disable" | "privileged" | "read-only" | "tty" => {
            service[key] = flag.is_on().into();
        }
        "add-host" | "cap-add" | "cap-drop" | "device" | "device-cgroup-rule" | "dns"
        | "dns-option" | "dns-search" | "expose" | "group-add" | "link" | "publish"
        | "security-opt" | "tmpfs" => push(&mut service[key], value),
        "annotation" | "label" | "storage-opt" | "sysctl" => {
            service[key][flag.pair().0] = flag.pair().1.unwrap_or_default().into();
        }
        "env" => service["environment"][flag.pair().0] = flag.pair().1.into(),
        "env-file" => push(&mut service[key], json!({ "path": absolute(value), "format": "raw" })),
        "health-cmd" => service["healthcheck"]["test"] = json!(["CMD-SHELL", value]),
        "health-interval" | "health-start-interval" | "health-start-period" | "health-timeout" => {
            service["healthcheck"][health_key] = value.into();
        }
        "health-retries" => service["healthcheck"][health_key] = flag.number()?.into(),
        "no-healthcheck" => service["healthcheck"]["disable"] = flag.is_on().into(),
        "log-driver" => service["logging"]["driver"] = value.into(),
        "log-opt" => service["logging"]["options"][flag.pair().0] = flag.pair().1.into(),
        "stop-timeout" => service["stop_grace_period"] = format!("{value}s").into(),
        "ulimit" => service["ulimits"][flag.pair().0] = ulimit(flag)?,
        "volumes-from" => push(&mut service[key], format!("container:{value}")),
        "memory-reservation" => reservations(service)["memory"] = value.into(),
        "gpus" => reservations(service)["devices"] = json!([gpus(flag)?]),
        "network" => network(flag, service, file)?,
        "volume" => push(&mut service["volumes"], volume(value, file)),
        "mount" => push(&mut service["volumes"], mount(Mount::read(flag, TARGET)?, file)),
        _ => return Err(untranslatable(flag, TARGET, BY_HAND)),
    }
    Ok(())
}

fn key(option: &str) -> String {
    match option {
        "add-host" => "extra_hosts".into(),
        "annotation" | "device" | "device-cgroup-rule" | "label" | "sysctl" => {
            option.replace('-', "_") + "s"
        }
        "cgroupns" => "cgroup".into(),
        "cpuset-cpus" => "cpuset".into(),
        "dns-option" => "dns_opt".into(),
        "interactive" => "stdin_open".into(),
        "link" => "external_links".into(),
        "memory" => "mem_limit".into(),
        "memory-swap" => "memswap_limit".into(),
        "memory-swappiness" => "mem_swappiness".into(),
        "name" => "container_name".into(),
        "publish" => "ports".into(),
        "pull" => "pull_policy".into(),
        "userns" => "userns_mode".into(),
        "workdir" => "working_dir".into(),
        _ => option.replace('-', "_"),
    }
}

fn reservations(service: &mut Value) -> &mut Value {
    &mut service["deploy"]["resources"]["reservations"]
}

fn ulimit(flag: &Flag) -> Result<Value, Error> {
    let limits = flag.pair().1.unwrap_or_default();
    let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
    let number = |text: &str| text.parse::<i64>().map_err(|_| flag.not_like("nofile=1024:4096"));
    Ok(json!({ "soft": number(soft)?, "hard": number(hard)? }))
}

fn gpus(flag: &Flag) -> Result<Value, Error> {
    let mut request = json!({ "driver": "nvidia", "capabilities": ["gpu"] });
    for (key, value) in fields::split(flag) {
        let value = value.unwrap_or_default();
        match key.as_str() {
            "device" => request["device_ids"] = value.split(',').collect(),
            "capabilities" => value.split(',').for_each(|name| push(&mut request[&key], name)),
            "driver" => request[&key] = value.into(),
            _ => return Err(untranslatable(flag, TARGET, BY_HAND)),
        }
    }
    Ok(request)
}

fn network(flag: &Flag, service: &mut Value, file: &mut Value) -> Result<(), Error> {
    match flag.value.as_str() {
        name if name.contains('=') => {
            return Err(untranslatable(flag, TARGET, "give just its name"));
        }
        "default" => service["network_mode"] = "bridge".into(),
        mode @ ("bridge" | "host" | "none") => service["network_mode"] = mode.into(),
        mode if mode.starts_with("container:") => service["network_mode"] = mode.into(),
        name => {
            service["networks"][name] = json!({});
            file["networks"][name] = json!({ "external": true });
        }
    }
    Ok(())
}

fn volume(short_form: &str, file: &mut Value) -> String {
    match short_form.split_once(':') {
        Some((path, rest)) if path.starts_with('.') => return format!("{}:{rest}", absolute(path)),
        Some((name, _)) if !name.starts_with('/') => declare_volume(name, file),
        _ => {}
    }
    short_form.into()
}

fn mount(mount: Mount, file: &mut Value) -> Value {
    let mut long_form =
        json!({ "type": mount.kind, "target": mount.target, "read_only": mount.read_only });
    if let Some(source) = mount.source {
        if mount.kind == "volume" {
            declare_volume(&source, file);
        }
        long_form["source"] = source.into();
    }
    if let Some(propagation) = mount.propagation {
        long_form["bind"]["propagation"] = propagation.into();
    }
    if let Some(size) = mount.size {
        long_form["tmpfs"]["size"] = size.into();
    }
    long_form
}

/// Without a name of its own, Compose would make a new volume under the project's.
fn declare_volume(name: &str, file: &mut Value) {
    file["volumes"][name] = json!({ "name": name });
}
