//! The variables that a container will have, and the places that the shim takes in it.

use std::collections::HashMap;
use std::{env, fs};

use mps_shim_mps::limits;
use mps_shim_protocol::share::Share;

use super::{Error, Image, Run};

pub const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
pub const TOOLKIT_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// On the PATH of nearly every image, for `docker exec CONTAINER mps-shim status`.
pub const SHIM: &str = "/usr/local/bin/mps-shim";
pub const PIPE_DIRECTORY: &str = "/run/mps";

pub struct Environment(HashMap<String, String>);

impl Environment {
    /// In Docker's order: the image's, then each `--env-file`, then each `--env`.
    pub fn of(run: &Run, image: &Image) -> Result<Self, Error> {
        let mut lines = image.env.clone().unwrap_or_default();
        for file in run.all("env-file").map(|flag| &flag.value) {
            let failed = |error| Error::EnvFile(file.clone(), error);
            // Reading a pipe here would leave it empty for Docker.
            if fs::metadata(file).map_err(failed)?.is_file() {
                let text = fs::read_to_string(file).map_err(failed)?;
                let text = text.trim_start_matches('\u{feff}');
                lines.extend(text.lines().map(|line| line.trim_start().to_owned()));
            }
        }
        lines.extend(run.all("env").map(|flag| flag.value.clone()));
        let mut variables = HashMap::new();
        for line in lines {
            let own = || env::var(&line).ok().map(|value| (line.as_str(), value));
            match line.split_once('=').map(|(name, value)| (name, value.into())).or_else(own) {
                Some((name, value)) => variables.insert(name.into(), value),
                None => variables.remove(&line),
            };
        }
        Ok(Self(variables))
    }

    /// From `NAME=value` lines, of which the last counts.
    pub fn from_lines<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        let pairs = lines.filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Whether `CUDA_VISIBLE_DEVICES` says, in one of the usual ways, that CUDA is to see no GPU.
    pub fn hides_gpus(&self) -> bool {
        let value = self.0.get(CUDA_DEVICES).map(|value| value.trim().to_lowercase());
        value.is_some_and(|value| value.starts_with('-') || ["", "none"].contains(&value.as_str()))
    }

    /// What the container's shim will ask for.
    pub fn share(&self) -> Result<Share, Error> {
        Ok(Share {
            budget_bytes: self.parse("MPS_SHIM_GPU_MEMORY", limits::budget)?,
            priority: self.parse("MPS_SHIM_PRIORITY", limits::priority)?.unwrap_or_default(),
            share_percent: self.parse("MPS_SHIM_GPU_SHARE", limits::share)?,
        })
    }

    pub fn has_any(&self, prefix: &str) -> bool {
        self.0.keys().any(|name| name.starts_with(prefix))
    }

    /// An empty variable counts as unset, as it does for the shim in the container.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn parse<T>(
        &self,
        name: &'static str,
        parser: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        self.get(name).map(parser).transpose().map_err(|why| Error::Variable { name, why })
    }
}
