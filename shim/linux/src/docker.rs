//! What Docker keeps on disk about a container. The engine is not asked, since it may be slow or stuck.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    /// As `docker ps` shows it.
    pub name: Option<String>,
    pub compose_project: Option<String>,
    pub compose_service: Option<String>,
    pub stop_signal: Option<String>,
    /// `None` where Docker uses its default, or waits for ever.
    pub stop_timeout: Option<Duration>,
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
    labels: Option<BTreeMap<String, String>>,
    stop_signal: Option<String>,
    stop_timeout: Option<i64>,
}

impl Container {
    /// Docker mounts a container's `/etc/hostname` from the directory that has its record.
    pub fn beside_hostname(source: &Path) -> Option<Self> {
        Self::parse(&fs::read(source.with_file_name("config.v2.json")).ok()?)
    }

    /// The container with this id, in which this process runs.
    pub fn of_process(pid: i32, id: &str) -> Option<Self> {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        let hostname = format!("/containers/{id}/hostname");
        let data_root = mounts.split(' ').find_map(|word| word.strip_suffix(&hostname));
        // The second is the host's file system, to a container in the host's pid namespace.
        let paths = |data| ["", "/proc/1/root"].map(|root| format!("{root}{data}{hostname}"));
        let mut sources = data_root.into_iter().chain(["/var/lib/docker"]).flat_map(paths);
        sources.find_map(|source| Self::beside_hostname(Path::new(&source)))
    }

    /// What a tenant in it is called by default.
    pub fn service_or_name(&self) -> Option<&str> {
        self.compose_service.as_deref().or(self.name.as_deref())
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let Record { name, config } = serde_json::from_slice(text).ok()?;
        let mut labels = config.labels.unwrap_or_default();
        let mut label = |key| labels.remove(key).filter(|value| !value.is_empty());
        let seconds = config.stop_timeout.and_then(|seconds| seconds.try_into().ok());
        Some(Self {
            name: name.map(|name| name.trim_start_matches('/').into()),
            compose_project: label("com.docker.compose.project"),
            compose_service: label("com.docker.compose.service"),
            stop_signal: config.stop_signal,
            stop_timeout: seconds.map(Duration::from_secs),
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
            stop_timeout: Some(Duration::from_secs(30)),
        };
        assert_eq!(container, expected);
    }

    #[test]
    fn what_is_null_empty_or_endless_costs_no_other_field() {
        for config in [
            r#"{}"#,
            r#"{"Labels": null, "StopTimeout": null}"#,
            r#"{"Labels": {"com.docker.compose.service": ""}, "StopTimeout": -1}"#,
        ] {
            let text = format!(r#"{{"Name": "/web", "Config": {config}}}"#);
            let expected = Container { name: Some("web".into()), ..Container::default() };
            assert_eq!(Container::parse(text.as_bytes()), Some(expected), "{config}");
        }
    }
}
