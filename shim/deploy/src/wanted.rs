//! The GPUs that a container asks for, in whichever way.

use crate::environment::{CUDA_DEVICES, Environment};

pub const CDI_PREFIX: &str = "nvidia.com/gpu=";

/// Whether this is a CDI name of one of NVIDIA's kinds of GPU, such as `runtime.nvidia.com/gpu=0`.
pub fn is_cdi_gpu(name: &str) -> bool {
    name.contains(CDI_PREFIX)
}

/// The name without its CDI kind, and without the `gpu` or `mig` that some CDI files put before an
/// index.
fn plain_name(name: &str) -> &str {
    let name = name.split_once(CDI_PREFIX).map_or(name, |(_, name)| name).trim();
    let index = name.strip_prefix("gpu").or(name.strip_prefix("mig"));
    index.filter(|index| index.starts_with(|first: char| first.is_ascii_digit())).unwrap_or(name)
}

/// With no names and no count, all the GPUs of any one daemon.
#[derive(Default)]
pub struct Wanted {
    /// Indices, UUIDs or their beginnings, or device nodes.
    pub names: Vec<String>,
    pub count: Option<usize>,
}

impl Wanted {
    pub fn add(&mut self, list: &str) {
        for name in list.split(',').map(plain_name) {
            match name.to_lowercase().as_str() {
                "" | "all" | "none" | "void" => {}
                "auto" => self.count = Some(1),
                _ if self.names.iter().any(|known| known == name) => {}
                _ => self.names.push(name.into()),
            }
        }
    }

    /// Fills in missing names from the toolkit's variable, `CUDA_VISIBLE_DEVICES` or the device
    /// nodes, in that order. True if they came from `CUDA_VISIBLE_DEVICES`.
    pub fn fill(
        &mut self,
        by_toolkit: Option<&str>,
        nodes: &[&str],
        environment: &Environment,
    ) -> bool {
        if self.names.is_empty() {
            self.add(by_toolkit.unwrap_or_default());
        }
        // `CUDA_VISIBLE_DEVICES` counts the container's GPUs, so its indices are the host's only if
        // the container asks for all of them.
        let by_cuda = environment.get(CUDA_DEVICES).filter(|_| !environment.hides_gpus());
        let by_cuda = by_cuda.filter(|_| self.names.is_empty() && self.count.is_none());
        match (by_cuda, nodes) {
            (Some(list), []) => self.add(list),
            // A card's node does not tell its MIG instances apart.
            (Some(list), [_]) if list.to_uppercase().starts_with("MIG-") => self.add(list),
            (Some(list), [_, _, ..]) => list.split(',').for_each(|name| {
                let node = name.trim().parse().ok().and_then(|index: usize| nodes.get(index));
                self.add(node.unwrap_or(&name));
            }),
            _ if self.names.is_empty() => {
                self.add(&nodes.join(","));
                return false;
            }
            _ => return false,
        }
        true
    }
}
