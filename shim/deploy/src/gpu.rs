//! Which GPUs a container asks for, and how the engine is told to hand them over.

use clap::ValueEnum;

use super::daemons::{self, Choice};
use super::flags::Flag;
use super::{Error, Run, fields};

const CDI_PREFIX: &str = "nvidia.com/gpu=";
pub const RUNTIME_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Access {
    /// With `--gpus`
    Gpus,
    /// With `--device nvidia.com/gpu=…`
    Cdi,
    /// With `--runtime nvidia` and NVIDIA_VISIBLE_DEVICES
    Runtime,
    /// Not at all: the image or your own options bring the devices and the driver
    Manual,
}

#[derive(Default)]
pub struct Request {
    /// Empty for "all".
    pub names: Vec<String>,
    count: Option<usize>,
    access: Option<Access>,
    /// What else `--gpus` said, such as capabilities.
    other_fields: Vec<String>,
}

impl Request {
    /// Takes the request out of the arguments, in whichever of Docker's three ways it is made.
    pub fn take(run: &mut Run) -> Result<Self, Error> {
        let mut request = Self::default();
        if run.last("runtime").is_some_and(|flag| flag.value == "nvidia") {
            request.access = Some(Access::Runtime);
        }
        let is_request = |flag: &mut Flag| match flag.name.as_str() {
            "gpus" => true,
            "device" => flag.value.starts_with(CDI_PREFIX),
            "env" => matches!(flag.pair(), (RUNTIME_VARIABLE, Some(_))),
            _ => false,
        };
        for flag in run.flags.extract_if(.., is_request) {
            match flag.name.as_str() {
                "gpus" => request.read_gpus(&flag)?,
                name => {
                    let access = if name == "device" { Access::Cdi } else { Access::Runtime };
                    request.access.get_or_insert(access);
                    request.add_names(flag.pair().1.unwrap_or_default());
                }
            }
        }
        Ok(request)
    }

    fn read_gpus(&mut self, flag: &Flag) -> Result<(), Error> {
        self.access = Some(Access::Gpus);
        for (key, value) in fields::split(&flag.value) {
            match (key.as_str(), value.as_deref()) {
                ("device", Some(names)) => self.add_names(names),
                ("all", None) | ("count", Some("all" | "-1")) => {}
                (count, None) | ("count", Some(count)) => {
                    let count = count.parse().ok().filter(|_| self.names.is_empty());
                    let example = r#"all, device=0 or '"device=0,1"'"#;
                    self.count = Some(count.ok_or_else(|| flag.not_like(example))?);
                }
                (key, Some(value)) => self.other_fields.push(format!("{key}={value}")),
            }
        }
        Ok(())
    }

    fn add_names(&mut self, list: &str) {
        for name in list.split(',').map(str::trim) {
            if !name.eq_ignore_ascii_case("all") && !self.names.iter().any(|known| known == name) {
                self.names.push(name.into());
            }
        }
    }

    /// Asks again by UUID, so that the container's GPUs are surely its daemon's.
    pub fn grant(
        self,
        run: &mut Run,
        choice: &Choice,
        access: Option<Access>,
    ) -> Result<(), Error> {
        let served = choice.uuids.len();
        if let Some(wanted) = self.count.filter(|wanted| *wanted != served) {
            return Err(daemons::Error::Count { wanted, served }.into());
        }
        let access = access.or(self.access).unwrap_or(Access::Gpus);
        if access != Access::Gpus && !self.other_fields.is_empty() {
            return Err(Error::Untranslatable {
                flag: Flag { name: "gpus".into(), value: fields::join(self.other_fields) },
                target: "this --gpu-access",
                remedy: "leave it out, and set NVIDIA_DRIVER_CAPABILITIES if you need to",
            });
        }
        let list = choice.uuids.join(",");
        match access {
            Access::Gpus => {
                let device = format!("device={list}");
                run.add("gpus", fields::join([device].into_iter().chain(self.other_fields)));
            }
            Access::Cdi => {
                choice.uuids.iter().for_each(|id| run.add("device", format!("{CDI_PREFIX}{id}")));
            }
            Access::Runtime => {
                if run.last("runtime").is_none() {
                    run.add("runtime", "nvidia");
                }
                run.set_variable(RUNTIME_VARIABLE, list);
            }
            Access::Manual => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemons::tests::{UUIDS, host};

    fn granted(options: &str, access: Option<Access>) -> Result<String, Error> {
        let mut run = Run::from_line(&format!("{options} img"))?;
        let request = Request::take(&mut run)?;
        let choice = daemons::choose(host().path(), &request.names)?;
        request.grant(&mut run, &choice, access)?;
        Ok(run.lines().concat().join(" "))
    }

    #[test]
    fn each_way_of_asking_is_kept_but_by_uuid() {
        let [a, b, c] = UUIDS;
        for (options, expected) in [
            ("--gpus device=0", format!("--gpus device={a} img")),
            (
                r#"--gpus '"device=1,2",capabilities=compute'"#,
                format!(r#"--gpus "device={b},{c}",capabilities=compute img"#),
            ),
            ("--device nvidia.com/gpu=2", format!("--device nvidia.com/gpu={c} img")),
            (
                "-e NVIDIA_VISIBLE_DEVICES=1",
                format!("--runtime nvidia --env NVIDIA_VISIBLE_DEVICES={b} img"),
            ),
        ] {
            assert_eq!(granted(options, None).unwrap(), expected);
        }
        assert_eq!(granted("--gpus device=0", Some(Access::Manual)).unwrap(), "img");
    }

    #[test]
    fn a_request_that_cannot_be_met_is_refused() {
        for (options, access, complaint) in [
            ("--gpus all", None, "several daemons"),
            ("--gpus device=1,2", None, "is not understood"),
            ("--gpus 2,device=0", None, "asks for 2 GPUs"),
            ("--gpus device=0,capabilities=video", Some(Access::Cdi), "capabilities=video"),
        ] {
            let error = granted(options, access).unwrap_err().to_string();
            assert!(error.contains(complaint), "{options}: {error}");
        }
    }
}
