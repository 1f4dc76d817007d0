//! What Docker keeps on disk about a container. The engine is not asked, since it may be slow or stuck.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    /// As `docker ps` shows it.
    pub name: Option<String>,
    pub compose_project: Option<String>,
    pub compose_service: Option<String>,
    pub stop_signal: Option<String>,
    /// `None` where Docker uses its default. With a negative number it waits for ever.
    pub stop_seconds: Option<i64>,
    /// The variables of the image and of the user, as `NAME=value`, before the engine adds its own.
    pub variables: Vec<String>,
    /// What `--gpus` and the CDI names of `--device` asked for.
    pub device_requests: Vec<DeviceRequest>,
    /// The host's paths that `--device` gave.
    pub devices: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DeviceRequest {
    pub driver: String,
    /// -1 for all.
    pub count: i64,
    #[serde(rename = "DeviceIDs")]
    pub ids: Option<Vec<String>>,
}

/// The part of `hostconfig.json` that is read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    device_requests: Option<Vec<DeviceRequest>>,
    devices: Option<Vec<Device>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Device {
    path_on_host: String,
}

/// The part of `config.v2.json` that is read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Record {
    name: Option<String>,
    config: Config,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    env: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
    stop_signal: Option<String>,
    stop_timeout: Option<i64>,
}

impl Container {
    /// Reads the container's directory, which is below Docker's `containers`.
    pub fn read(directory: &Path) -> Option<Self> {
        let container = Self::parse(&fs::read(directory.join("config.v2.json")).ok()?)?;
        let host = fs::read(directory.join("hostconfig.json")).unwrap_or_default();
        let HostConfig { device_requests, devices } =
            serde_json::from_slice(&host).unwrap_or_default();
        Some(Self {
            device_requests: device_requests.unwrap_or_default(),
            devices: devices.into_iter().flatten().map(|device| device.path_on_host).collect(),
            ..container
        })
    }

    /// Reads the container with this id, in which the process `pid` runs.
    pub fn of_process(pid: i32, id: &str) -> Option<Self> {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        // The mounted `hostname` file may be another container's, but it is below the same data
        // root.
        let hostnames = mounts.split(' ').filter(|word| word.ends_with("/hostname"));
        let data_roots = hostnames.filter_map(|path| Some(path.rsplit_once("/containers/")?.0));
        // `/proc/1/root` leads to the host's file system from a container in the host's pid
        // namespace.
        let paths = |data| ["", "/proc/1/root"].map(|root| format!("{root}{data}/containers/{id}"));
        let mut directories = data_roots.chain(["/var/lib/docker"]).flat_map(paths);
        directories.find_map(|directory| Self::read(Path::new(&directory)))
    }

    /// The default name of a tenant in this container.
    pub fn service_or_name(&self) -> Option<&str> {
        self.compose_service.as_deref().or(self.name.as_deref())
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let Record { name, config } = serde_json::from_slice(text).ok()?;
        let mut labels = config.labels.unwrap_or_default();
        let mut label = |key| labels.remove(key).filter(|value| !value.is_empty());
        Some(Self {
            name: name.map(|name| name.trim_start_matches('/').into()),
            compose_project: label("com.docker.compose.project"),
            compose_service: label("com.docker.compose.service"),
            stop_signal: config.stop_signal,
            stop_seconds: config.stop_timeout,
            variables: config.env.unwrap_or_default(),
            ..Self::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compose_container_has_a_project_a_service_and_a_name() {
        let text = r#"{"Name": "/shop-worker-1", "Config": {"StopSignal": "SIGINT", "StopTimeout": 30,
            "Labels": {"com.docker.compose.project": "shop", "com.docker.compose.service": "worker"}}}"#;
        let container = Container::parse(text.as_bytes()).unwrap();
        assert_eq!(container.service_or_name(), Some("worker"));
        let expected = Container {
            name: Some("shop-worker-1".into()),
            compose_project: Some("shop".into()),
            compose_service: Some("worker".into()),
            stop_signal: Some("SIGINT".into()),
            stop_seconds: Some(30),
            ..Container::default()
        };
        assert_eq!(container, expected);
    }

    #[test]
    fn what_is_null_or_empty_costs_no_other_field() {
        for config in [
            r#"{}"#,
            r#"{"Labels": null, "StopTimeout": null}"#,
            r#"{"Labels": {"com.docker.compose.service": ""}, "Env": null}"#,
        ] {
            let text = format!(r#"{{"Name": "/web", "Config": {config}}}"#);
            let expected = Container { name: Some("web".into()), ..Container::default() };
            assert_eq!(Container::parse(text.as_bytes()), Some(expected), "{config}");
        }
    }
}
