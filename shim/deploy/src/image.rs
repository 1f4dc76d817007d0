//! What an image says about how it is run.

use std::io;
use std::time::Duration;

use serde::Deserialize;
use tokio::process::Command;

use super::{Error, Run, tool};

const INSPECT_LIMIT: Duration = Duration::from_secs(60);
const PULL_LIMIT: Duration = Duration::from_secs(6 * 3600);

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Image {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub stop_signal: Option<String>,
}

impl Image {
    /// Pulls the image first wherever `docker run` would.
    pub async fn of(run: &Run) -> Result<Self, Error> {
        let policy = run.last("pull");
        match policy.map_or("missing", |flag| &flag.value) {
            "never" => return inspect(&run.image).await,
            "always" => {}
            "missing" | "" => match inspect(&run.image).await {
                Err(Error::Inspect { why, .. }) if why.to_lowercase().contains("no such image") => {
                }
                found => return found,
            },
            _ => return Err(policy.expect("it has a value").not_like("always, missing or never")),
        }
        pull(run).await?;
        inspect(&run.image).await
    }
}

async fn inspect(image: &str) -> Result<Image, Error> {
    let mut docker = Command::new("docker");
    docker.args(["image", "inspect", "--format", "{{json .Config}}", image]);
    let output =
        tool::output(&mut docker, INSPECT_LIMIT).await.map_err(|why| failure("inspect", why))?;
    let failed = |why| Error::Inspect { image: image.into(), why };
    if !output.status.success() {
        return Err(failed(String::from_utf8_lossy(&output.stderr).trim().into()));
    }
    serde_json::from_slice::<Option<Image>>(&output.stdout)
        .map(Option::unwrap_or_default)
        .map_err(|error| failed(error.to_string()))
}

async fn pull(run: &Run) -> Result<(), Error> {
    let options = ["platform", "quiet", "disable-content-trust"].map(|name| run.last(name));
    let mut docker = Command::new("docker");
    docker.arg("pull").args(options.into_iter().flatten().flat_map(|flag| flag.words()));
    // Standard output is the container's alone.
    let output = tool::finish(docker.arg(&run.image).stdout(io::stderr()), PULL_LIMIT).await;
    let output = output.map_err(|why| failure("pull", why))?;
    output.status.success().then_some(()).ok_or_else(|| Error::Pull(run.image.clone()))
}

fn failure(verb: &'static str, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::TimedOut => Error::DockerHangs(verb),
        _ => Error::NoDocker(error),
    }
}
