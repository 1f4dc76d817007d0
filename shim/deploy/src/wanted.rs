//! The GPUs that a container asks for, in whichever way.

use crate::environment::{CUDA_DEVICES, Environment};

pub const CDI_PREFIX: &str = "nvidia.com/gpu=";

/// With no names and no count, all the GPUs of any one daemon.
#[derive(Default)]
pub struct Wanted {
    /// Indices, UUIDs or their beginnings, or device nodes.
    pub names: Vec<String>,
    pub count: Option<usize>,
}

impl Wanted {
    pub fn add(&mut self, list: &str) {
        for name in list.split(',').map(|name| name.trim().trim_start_matches(CDI_PREFIX)) {
            match name.to_lowercase().as_str() {
                "" | "all" | "none" | "void" => {}
                "auto" => self.count = Some(1),
                _ if self.names.iter().any(|known| known == name) => {}
                _ => self.names.push(name.into()),
            }
        }
    }

    /// Takes names from the first of these that has any. True if that is `CUDA_VISIBLE_DEVICES`.
    pub fn fill(
        &mut self,
        by_toolkit: Option<&str>,
        nodes: &[&str],
        environment: &Environment,
    ) -> bool {
        if self.names.is_empty() {
            self.add(by_toolkit.unwrap_or_default());
        }
        // That variable counts the GPUs that the container has, so only of "all" is it the host's.
        let by_cuda = environment.get(CUDA_DEVICES).filter(|_| !environment.hides_gpus());
        let by_cuda = by_cuda.filter(|_| self.names.is_empty() && self.count.is_none());
        match (by_cuda, nodes) {
            (Some(list), []) => self.add(list),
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
