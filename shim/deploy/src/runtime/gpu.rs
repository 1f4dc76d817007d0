//! Finds out which GPU a container asks for, and gives it that GPU's pipe directory and nothing of
//! the others.

use std::collections::BTreeSet;
use std::path::Path;

use mps_shim_linux::docker;
use mps_shim_protocol::share::Share;

use super::spec::{Spec, Variables};
use crate::daemons::{self, Choice, Error};
use crate::environment::{
    CUDA_DEVICES, Environment, PIPE_DIRECTORY, PIPE_VARIABLE, TOOLKIT_DEVICES,
};
use crate::node_numbers::{node_number, node_numbers};
use crate::toolkit::Toolkit;
use crate::wanted::{Wanted, is_cdi_gpu};
use crate::{note, pick};

/// The device plugin can name GPUs by mounts below this.
const MOUNTED_NAMES: &str = "/var/run/nvidia-container-devices/";

pub struct Request {
    wanted: Wanted,
    /// The names come from `CUDA_VISIBLE_DEVICES`, whose indices will mean other GPUs inside the
    /// container.
    is_by_cuda: bool,
    /// NVIDIA's runtime or hook is yet to add the GPU.
    is_by_toolkit: bool,
    /// The container does not ask for the `compute` capability, so it may only want to monitor its
    /// GPUs.
    may_be_a_monitor: bool,
}

impl Request {
    /// `None` if the container gets no CUDA, or declines it.
    pub fn read(
        spec: &Spec,
        docker: &docker::Container,
        environment: &Environment,
        toolkit: &Toolkit,
    ) -> Option<Self> {
        let (by_toolkit, nodes) = (toolkit_names(spec, environment), spec.gpu_nodes());
        let asks_to_compute = environment.get("NVIDIA_DRIVER_CAPABILITIES").is_none_or(|list| {
            list.split(',').any(|name| ["compute", "all"].contains(&name.trim()))
        });
        let gets_cuda = !nodes.is_empty()
            || (by_toolkit.is_some() && (asks_to_compute || !toolkit.obeys_capabilities()));
        if !gets_cuda
            || environment.hides_gpus()
            || environment.get(PIPE_VARIABLE) == Some("/dev/null")
        {
            return None;
        }
        let asked = asked_of_docker(docker);
        let is_recorded = asked.is_some();
        let mut wanted = asked.unwrap_or_default();
        let is_by_cuda = if is_recorded {
            let typed = Environment::from_lines(docker.variables.iter().map(String::as_str));
            let nodes =
                docker.devices.iter().map(String::as_str).filter(|it| node_number(it).is_some());
            wanted.fill(typed.get(TOOLKIT_DEVICES), &nodes.collect::<Vec<_>>(), environment)
        } else {
            wanted.fill(by_toolkit.as_deref(), &nodes, environment)
        };
        Some(Self {
            wanted,
            is_by_cuda,
            is_by_toolkit: by_toolkit.is_some(),
            may_be_a_monitor: !asks_to_compute,
        })
    }

    /// Whether the container may get no CUDA, as an older toolkit gives none without the `compute`
    /// capability.
    pub fn may_lack_cuda(&self, spec: &Spec) -> bool {
        self.may_be_a_monitor && spec.gpu_nodes().is_empty()
    }

    /// For a container that mounts a pipe directory itself. If its request leaves a choice of GPUs,
    /// it gets those of that directory.
    pub fn follow(
        &self,
        pipes: &Path,
        spec: &mut Spec,
        directory: &Path,
        toolkit: &Toolkit,
    ) -> Variables {
        let real = pipes.canonicalize().ok();
        let choices = daemons::candidates(directory, &self.wanted).unwrap_or_default();
        let own = choices.iter().find(|it| Some(&it.pipe_directory) == real.as_ref());
        own.filter(|_| choices.len() > 1)
            .map(|it| self.narrow(it, spec, directory, toolkit))
            .unwrap_or_default()
    }

    /// Picks a GPU, mounts its pipe directory, and returns the variables that go with it.
    pub async fn grant(
        &self,
        spec: &mut Spec,
        share: Share,
        directory: &Path,
        toolkit: &Toolkit,
    ) -> Result<Variables, Error> {
        let mut variables = vec![(PIPE_VARIABLE, PIPE_DIRECTORY.into())];
        let picked = match self.choices(spec, directory) {
            Ok(choices) => pick::pick(directory, &self.wanted, share, choices).await,
            Err(error) => Err(error),
        };
        let choice = match picked {
            Ok(choice) => choice,
            // Docker's restart policy does not cover a start that fails, as this one would at boot. So
            // the container starts with no pipe directory, and its shim leaves with 69.
            Err(error) if error.may_pass() => {
                note(error);
                variables.push(("MPS_SHIM_START_TIMEOUT", "1s".into()));
                let is_unresolved = self.is_by_toolkit && self.wanted.count.is_some();
                variables.extend(is_unresolved.then(|| (TOOLKIT_DEVICES, "all".into())));
                return Ok(variables);
            }
            Err(error) => return Err(error),
        };
        // Read-only, so that the tenant cannot replace the sockets that its neighbours use.
        spec.bind(&choice.pipe_directory, PIPE_DIRECTORY, "ro");
        variables.extend(self.is_by_cuda.then(|| (CUDA_DEVICES, choice.for_cuda())));
        variables.extend(self.narrow(&choice, spec, directory, toolkit));
        Ok(variables)
    }

    /// Takes the other GPUs away.
    fn narrow(
        &self,
        choice: &Choice,
        spec: &mut Spec,
        directory: &Path,
        toolkit: &Toolkit,
    ) -> Variables {
        // A monitor keeps all of its GPUs. Under MPS, CUDA sees only the chosen one.
        if self.may_be_a_monitor && self.wanted.count.is_none() {
            return Vec::new();
        }
        let numbers = node_numbers(directory);
        let own: Option<BTreeSet<_>> =
            choice.uuids.iter().map(|it| numbers.get(it).copied()).collect();
        own.iter().for_each(|own| spec.set_gpu_nodes(own));
        Vec::from_iter(
            self.is_by_toolkit
                .then(|| (TOOLKIT_DEVICES, toolkit.device_list(&choice.for_toolkit()))),
        )
    }

    fn choices(&self, spec: &Spec, directory: &Path) -> Result<Vec<Choice>, Error> {
        daemons::served(directory)?;
        let mut choices = daemons::candidates(directory, &self.wanted)?;
        let is_mig = |choice: &Choice| choice.uuids.iter().any(|uuid| uuid.starts_with("MIG-"));
        // A MIG instance's device nodes cannot be made here, so an instance can be picked only if
        // the spec has the nodes of all candidates.
        let instances = choices.iter().filter(|it| is_mig(it)).count();
        let is_named = self.wanted.names.iter().any(|name| node_number(name).is_none());
        if !self.is_by_toolkit && !is_named && spec.mig_instances() < instances {
            choices.retain(|choice| !is_mig(choice) && spec.mig_instances() == 0);
        }
        if choices.is_empty() { Err(Error::UnknownInstance) } else { Ok(choices) }
    }
}

/// Reads the user's request from Docker's record, since in the spec Docker has turned a count into
/// the first indices, and `all` into device nodes.
fn asked_of_docker(container: &docker::Container) -> Option<Wanted> {
    let mut wanted = None::<Wanted>;
    for request in &container.device_requests {
        let mut names: Vec<_> = request.ids.iter().flatten().collect();
        match request.driver.as_str() {
            "cdi" => names.retain(|name| is_cdi_gpu(name)),
            "" | "nvidia" => {
                wanted.get_or_insert_default().count =
                    request.count.try_into().ok().filter(|&it| it > 0)
            }
            _ => continue,
        }
        names.iter().for_each(|name| wanted.get_or_insert_default().add(name));
    }
    wanted
}

fn toolkit_names(spec: &Spec, environment: &Environment) -> Option<String> {
    let mounted = spec.mounted().filter_map(|(_, path)| path.strip_prefix(MOUNTED_NAMES));
    // A CDI name is mounted as `cdi/VENDOR/CLASS/NAME`.
    let mounted: Vec<_> = mounted
        .filter(|it| !it.contains('/') || it.contains("/gpu/"))
        .filter_map(|it| it.rsplit('/').next())
        .collect();
    let by_variable = environment.get(TOOLKIT_DEVICES);
    let names = if mounted.is_empty() { by_variable?.into() } else { mounted.join(",") };
    (!["void", "none"].contains(&names.to_lowercase().as_str())).then_some(names)
}
