//! Who a process is, by what the kernel and Docker's own files say.

use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, iter};

use mps_shim_linux::docker;
use mps_shim_linux::process::Process;
use mps_shim_linux::procfs::{self, Stat};
use mps_shim_protocol::PROBE_NAME;
use nix::time::{ClockId, clock_gettime};

use crate::machine::{Identity, Time, tenant_name};

const MOST_ANCESTORS: usize = 32;
const ID_LENGTH: usize = 64;
/// `/proc` gives times in clock ticks, which last 10 ms on every architecture.
const MILLIS_A_TICK: u64 = 10;

static OWN_CONTAINER: LazyLock<Option<String>> = LazyLock::new(|| cgroup_id("self"));

pub fn of(process: &Process, now: Time) -> Identity {
    let (pid, started) = (process.pid, process.started);
    let parent = |&pid: &i32| Some(Stat::of(pid)?.parent).filter(|&parent| parent > 0);
    let ancestors: Vec<_> = iter::successors(parent(&pid), parent).take(MOST_ANCESTORS).collect();
    let command = procfs::name(pid).unwrap_or_default();
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
    let age =
        started.map(|ticks| uptime.saturating_sub(Duration::from_millis(ticks * MILLIS_A_TICK)));
    let container = container(pid);
    let docker = container.as_ref().and_then(|id| docker::Container::of_process(pid, id));
    let docker = docker.unwrap_or_default();
    Identity {
        pid,
        started,
        born: now.saturating_sub(age.unwrap_or_default()),
        uid: procfs::numbers(&format!("/proc/{pid}/status"), "Uid:")
            .and_then(|it| it.first().copied()),
        is_probe: command.as_bytes() == PROBE_NAME.to_bytes(),
        command,
        ancestors,
        container_name: docker.service_or_name().and_then(tenant_name),
        project: docker.compose_project.as_deref().and_then(tenant_name),
        container,
    }
}

/// The id of the process's container, unless the daemon runs in that container too.
pub fn container(pid: i32) -> Option<String> {
    cgroup_id(&pid.to_string()).filter(|id| Some(id) != OWN_CONTAINER.as_ref())
}

fn cgroup_id(process: &str) -> Option<String> {
    id_in(&fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?)
}

/// Every engine puts the container's id somewhere in the cgroup path, and a nested container's id
/// comes last.
fn id_in(cgroups: &str) -> Option<String> {
    let mut words = cgroups.rsplit(|letter: char| !letter.is_ascii_hexdigit());
    words.find(|word| word.len() == ID_LENGTH).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::id_in;

    #[test]
    fn each_engine_s_cgroup_gives_the_container() {
        let (id, outer) = ("0123456789abcdef".repeat(4), "f".repeat(64));
        for cgroups in [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("4:memory:/docker/{id}\n0::/\n"),
            format!("0::/../libpod-{id}.scope/container\n"),
            format!("0::/kubepods/besteffort/pod1f2e-3d4c/cri-containerd-{id}.scope\n"),
            format!("0::/docker/{outer}/docker/{id}\n"),
        ] {
            assert_eq!(id_in(&cgroups), Some(id.clone()), "{cgroups}");
        }
        assert_eq!(id_in("0::/user.slice/user-1000.slice/session-2.scope\n"), None);
    }
}
