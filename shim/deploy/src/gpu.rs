//! Which GPUs a container asks for, and how the engine is told to hand them over.

use std::mem;
use std::path::Path;

use clap::ValueEnum;

use super::daemons::{Choice, candidates};
use super::environment::{CUDA_DEVICES, Environment, TOOLKIT_DEVICES};
use super::flags::Flag;
use super::node_numbers::node_number;
use super::toolkit::Toolkit;
use super::wanted::{CDI_PREFIX, Wanted};
use super::{Error, Run, fields};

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
    pub(crate) wanted: Wanted,
    /// The names come from `CUDA_VISIBLE_DEVICES`, whose indices will mean other GPUs inside the
    /// container.
    is_by_cuda: bool,
    access: Option<Access>,
    /// What else `--gpus` said, such as capabilities.
    other_fields: Vec<String>,
}

impl Request {
    /// Takes the request out of the arguments. The first way that names a GPU counts.
    pub fn take(run: &mut Run, environment: &Environment) -> Result<Self, Error> {
        let mut request = Self::default();
        let is_cdi = |flag: &mut Flag| flag.name == "device" && flag.value.starts_with(CDI_PREFIX);
        for flag in run.flags.extract_if(.., is_cdi) {
            request.access = Some(Access::Cdi);
            request.wanted.add(&flag.value);
        }
        run.take("gpus").iter().try_for_each(|flag| request.read_gpus(flag))?;

        let by_toolkit = environment.get(TOOLKIT_DEVICES);
        if let (None, Some(none @ ("none" | "void"))) = (request.access, by_toolkit) {
            return Err(Error::NoGpu(none.into()));
        }
        if by_toolkit.is_some() || run.last("runtime").is_some_and(|flag| flag.value == "nvidia") {
            request.access.get_or_insert(Access::Runtime);
        }
        run.unset_variable(TOOLKIT_DEVICES);
        let paths = run.all("device").filter_map(|flag| flag.value.split(':').next());
        let nodes: Vec<_> = paths.filter(|path| node_number(path).is_some()).collect();
        request.is_by_cuda = request.wanted.fill(by_toolkit, &nodes, environment);
        Ok(request)
    }

    fn read_gpus(&mut self, flag: &Flag) -> Result<(), Error> {
        self.access = Some(Access::Gpus);
        for (key, value) in fields::split(&flag.value) {
            match (key.as_str(), value.as_deref()) {
                ("device", Some(names)) => self.wanted.add(names),
                ("driver", Some("cdi")) => self.access = Some(Access::Cdi),
                ("auto", None) => self.wanted.add("auto"),
                ("all", None) | ("count", Some("all" | "-1")) => {}
                (count, None) | ("count", Some(count)) => {
                    let count =
                        count.parse().ok().filter(|n| *n > 0 && self.wanted.names.is_empty());
                    let example = r#"all, 1, device=0 or '"device=0,1"'"#;
                    self.wanted.count = Some(count.ok_or_else(|| flag.not_like(example))?);
                }
                (key, Some(value)) => self.other_fields.push(format!("{key}={value}")),
            }
        }
        Ok(())
    }

    /// Keeps the container to these GPUs, which are behind its own pipe directory.
    pub(crate) fn narrow(&mut self, uuids: &[String], directory: &Path) -> Result<(), Error> {
        // In a script that was written for MPS, `CUDA_VISIBLE_DEVICES` already counts the daemon's
        // GPUs and not the host's.
        if mem::take(&mut self.is_by_cuda) || self.wanted.names.is_empty() {
            self.wanted.names = uuids.into();
        }
        let named =
            candidates(directory, &self.wanted)?.into_iter().flat_map(|choice| choice.uuids);
        self.wanted.names = named.filter(|uuid| uuids.contains(uuid)).collect();
        if self.wanted.names.is_empty() {
            Err(Error::OtherGpusPipes(uuids.join(", ")))
        } else {
            Ok(())
        }
    }

    pub(crate) fn grant(
        self,
        run: &mut Run,
        choice: &Choice,
        access: Option<Access>,
    ) -> Result<(), Error> {
        let usual = if choice.is_lone_jetson { Access::Runtime } else { Access::Gpus };
        let access = access.or(self.access).unwrap_or(usual);
        if self.is_by_cuda {
            run.set_variable(CUDA_DEVICES, choice.for_cuda());
        }
        if access != Access::Gpus && !self.other_fields.is_empty() {
            return Err(Error::Untranslatable {
                flag: Flag { name: "gpus".into(), value: fields::join(self.other_fields) },
                target: "this --gpu-access",
                remedy: "leave it out, and set NVIDIA_DRIVER_CAPABILITIES if you need to",
            });
        }
        let list = choice.for_toolkit();
        match access {
            Access::Gpus => {
                let device = format!("device={list}");
                run.add("gpus", fields::join([device].into_iter().chain(self.other_fields)));
            }
            Access::Cdi => {
                list.split(',').for_each(|id| run.add("device", format!("{CDI_PREFIX}{id}")));
            }
            Access::Runtime => {
                if run.last("runtime").is_none() {
                    run.add("runtime", "nvidia");
                }
                run.set_variable(TOOLKIT_DEVICES, Toolkit::installed().device_list(&list));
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
    use crate::{Image, daemons};

    fn granted(options: &str, access: Option<Access>) -> Result<String, Error> {
        let mut run = Run::from_line(&format!("{options} img"))?;
        let environment = Environment::of(&run, &Image::default())?;
        let request = Request::take(&mut run, &environment)?;
        let choices = daemons::candidates(host().path(), &request.wanted)?;
        request.grant(&mut run, &choices[0], access)?;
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
            ("--gpus 2", format!(r#"--gpus "device={b},{c}" img"#)),
            ("--gpus device=2 -e NVIDIA_VISIBLE_DEVICES=0", format!("--gpus device={c} img")),
            (
                "--gpus driver=cdi,device=nvidia.com/gpu=gpu2",
                format!("--device nvidia.com/gpu={c} img"),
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
            ("--gpus 3", None, "asks for 3 GPUs"),
            ("-e NVIDIA_VISIBLE_DEVICES=void", None, "asks for no GPU"),
            ("--gpus 0", None, "is not understood"),
            ("--gpus device=1,2", None, "is not understood"),
            ("--gpus 2,device=0", None, "asks for 2 GPUs"),
            ("--gpus device=0,capabilities=video", Some(Access::Cdi), "capabilities=video"),
        ] {
            let error = granted(options, access).unwrap_err().to_string();
            assert!(error.contains(complaint), "{options}: {error}");
        }
    }
}
