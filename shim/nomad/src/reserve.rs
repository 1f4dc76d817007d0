//! What a task gets with its devices: the GPU, its pipe directory and a budget.
//!
//! Nomad does not say which driver will run the task, so the same answer must suit them all.

use std::collections::BTreeSet;
use std::path::Path;

use mps_shim_deploy::node_numbers;
use mps_shim_protocol::host::NOMAD_DEVICES;

use crate::messages::{DeviceNode, Mount, TaskAdditions};
use crate::offer::Offer;
use crate::settings::Settings;

const COMMON_NODES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

pub fn additions(
    offers: &mut [Offer],
    device_ids: &[String],
    Settings { directory, exec_tasks }: &Settings,
) -> Result<TaskAdditions, String> {
    let found = offers.iter_mut().find_map(|offer| Some((slots_of(offer, device_ids)?, offer)));
    let Some((slots, offer)) = found else {
        return Err(format!("{device_ids:?} are not devices of one GPU; see `mps-shim ps`"));
    };
    // Nomad's servers hear of a closure seconds late. A failure here has the task placed elsewhere.
    if let Some(closure) = offer.closure.as_ref().filter(|it| it.is_lasting) {
        return Err(format!("{}, so the task must be rescheduled", closure.reason));
    }
    offer.note_use(&slots);
    let pipes = directory.join(&offer.name).display().to_string();
    let budget = format!("{}G", slots.len());
    let limits: Vec<_> = (0..offer.uuids.len()).map(|gpu| format!("{gpu}={budget}")).collect();
    let slots: Vec<_> = slots.iter().map(usize::to_string).collect();
    let variables = [
        // On seeing this, Nomad's Docker driver uses the runtime that its `nvidia_runtime` names.
        // Ours then mounts the GPU's pipe directory, and adds the shim.
        ("NVIDIA_VISIBLE_DEVICES", offer.uuids.join(",")),
        ("CUDA_MPS_PIPE_DIRECTORY", pipes.clone()),
        ("MPS_SHIM_GPU_MEMORY", budget),
        // The shim would set it too. This way it also caps a task that has left the shim out.
        ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limits.join(",")),
        (NOMAD_DEVICES, slots.join(",")),
    ];
    // The variable must hold for a `raw_exec` task too, so the mount is at the host's path.
    let mount = Mount { task_path: pipes.clone(), host_path: pipes, is_read_only: true };
    Ok(TaskAdditions {
        variables: variables.map(|(name, value)| (name.into(), value)).into(),
        mounts: Vec::from_iter(exec_tasks.then_some(mount)),
        nodes: device_nodes(offer, directory),
    })
}

/// `None` unless there are ids, and all of them are this offer's.
fn slots_of(offer: &Offer, device_ids: &[String]) -> Option<BTreeSet<usize>> {
    let slot = |id: &String| (0..offer.slots.len()).find(|&slot| offer.device_id(slot) == *id);
    device_ids.iter().map(slot).collect::<Option<BTreeSet<_>>>().filter(|it| !it.is_empty())
}

/// The `exec` driver has no toolkit to add them.
fn device_nodes(offer: &Offer, directory: &Path) -> Vec<DeviceNode> {
    let numbers = node_numbers(directory);
    let own = offer.uuids.iter().filter_map(|it| Some(format!("/dev/nvidia{}", numbers.get(it)?)));
    let paths = own.chain(COMMON_NODES.map(Into::into)).filter(|path| Path::new(path).exists());
    let node = |path: String| DeviceNode {
        task_path: path.clone(),
        host_path: path,
        permissions: "rw".into(),
    };
    paths.map(node).collect()
}

#[cfg(test)]
mod tests {
    use mps_shim_protocol::status::host::{Card, Cordon};

    use super::*;
    use crate::offer::tests::{card, offers};

    fn reserve(second: Card, ids: &str) -> Result<TaskAdditions, String> {
        let ids: Vec<_> = ids.split_whitespace().map(Into::into).collect();
        additions(&mut offers([card(0, 79), second]), &ids, &Settings::default())
    }

    #[test]
    fn a_task_gets_its_devices_gpu_and_a_gib_for_each() {
        let variables = reserve(card(1, 79), "gpu1-070 gpu1-002 gpu1-009").unwrap().variables;
        assert_eq!(variables["CUDA_MPS_PIPE_DIRECTORY"], "/run/mps-shim/GPU-1");
        assert_eq!(variables["MPS_SHIM_GPU_MEMORY"], "3G");
        assert_eq!(variables[NOMAD_DEVICES], "2,9,70");
    }

    #[test]
    fn devices_that_are_not_of_one_gpu_are_refused() {
        for ids in ["", "gpu0-001 gpu1-001", "gpu1-080", "gpu2-000"] {
            assert!(reserve(card(1, 79), ids).unwrap_err().contains("one GPU"), "{ids}");
        }
    }

    #[test]
    fn only_a_closure_that_lasts_turns_a_placed_task_away() {
        let in_state = |state: &str, cordon| Card { state: state.into(), cordon, ..card(1, 79) };
        let cordoned = reserve(in_state("cordoned", Some(Cordon::Cordoned)), "gpu1-000");
        assert!(cordoned.unwrap_err().contains("GPU 1 is cordoned"));
        assert!(reserve(in_state("lost", None), "gpu1-000").is_err());
        assert!(reserve(in_state("faulted", None), "gpu1-000").is_ok());
    }
}
