//! The variables that a container will have.

use std::collections::HashMap;
use std::{env, fs};

use super::{Error, Image, Run};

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
        let variable = |line: String| match line.split_once('=') {
            Some((name, value)) => (name.to_owned(), value.to_owned()),
            None => (line.clone(), env::var(line).unwrap_or_default()),
        };
        Ok(Self(lines.into_iter().map(variable).collect()))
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
