//! Whether an installed engine has the runtime, for `doctor`.

use std::path::Path;
use std::time::Duration;

use clap::ValueEnum;
use serde_json::Value;
use tokio::process::Command;

use super::{Engine, NAME, containerd, crio, docker, file, podman};
use crate::tool;

const INFO_LIMIT: Duration = Duration::from_secs(5);

pub enum Standing {
    /// With the program that the engine calls.
    Present(String),
    Absent {
        why: String,
        fix: String,
    },
    Needless(String),
}

impl Engine {
    /// `None` if the engine is not installed.
    pub async fn standing(self) -> Option<Standing> {
        let name = self.to_possible_value()?.get_name().to_owned();
        tool::find(&name)?;
        let configure = format!("`sudo mps-shim runtime configure {name} --write`");
        let absent = |why: String, fix: String| Some(Standing::Absent { why, fix });
        let configured = self.configured_program().await;
        let loaded = if let Self::Docker = self { loaded_by_docker().await } else { None };
        match (loaded, configured) {
            (Some(None), Ok(Some(_))) => absent(
                "docker's settings have the runtime, but the running engine does not".into(),
                "run `sudo systemctl reload docker`".into(),
            ),
            (Some(Some(program)), _) | (None, Ok(Some(program))) => match tool::find(&program) {
                Some(_) => Some(Standing::Present(program)),
                None => absent(
                    format!("{name} has the runtime, but its program {program:?} is missing"),
                    format!("remove the entry `{NAME}` from its settings, and run {configure}"),
                ),
            },
            _ if matches!(self, Self::Containerd) && !has_kubernetes() => {
                Some(Standing::Needless("containerd needs the runtime only for Kubernetes".into()))
            }
            (Some(None), _) | (None, Ok(None)) => {
                absent(format!("{name} does not have the runtime"), format!("run {configure}"))
            }
            (None, Err(why)) => absent(
                format!("cannot read {name}'s settings: {why}"),
                format!("run {configure}, which says more"),
            ),
        }
    }

    async fn configured_program(self) -> Result<Option<String>, String> {
        let file = self.usual_file();
        let text = file::read(&file).map_err(|error| error.to_string())?;
        match self {
            Self::Docker => Ok(docker::program(&text)),
            Self::Podman => podman::program(&file),
            Self::Containerd => containerd::program(&file, &text, containerd::release().await),
            Self::Crio => crio::program(&file),
        }
    }
}

/// The runtime's program in the running engine. The outer `None` is an engine that does not answer.
async fn loaded_by_docker() -> Option<Option<String>> {
    let mut info = Command::new(tool::find("docker")?);
    let said =
        tool::output(info.args(["info", "--format", "{{json .Runtimes}}"]), INFO_LIMIT).await;
    let runtimes: Value = serde_json::from_slice(&said.ok()?.stdout).ok()?;
    Some(runtimes.as_object()?.get(NAME).and_then(|it| it["path"].as_str()).map(Into::into))
}

fn has_kubernetes() -> bool {
    Path::new("/var/lib/kubelet").exists() || tool::find("kubelet").is_some()
}
