//! The package and its unit, under a real systemd in a container.

mod machine;

use mps_shim_tests::{Neighbours, Process, Spawn, eventually, stage};
use serde_json::Value;

use self::machine::{Machine, NEEDS};
use crate::engine::{has, repository};
use crate::last_release::last_release;

const CAP_SYS_ADMIN: u64 = 1 << 21;
/// The daemon needs its capabilities to see into another user's process.
const OTHER_USER: &str = "setpriv --reuid 1000 --regid 1000 --clear-groups";
const CONTAINED: &str = "unshare --pid --fork --mount-proc --kill-child";
/// The names of the unit's processes whose parent is systemd, the daemon among them.
const ORPHANS: &str = r"for pid in $(cat /sys/fs/cgroup/system.slice/mps-shim.service/cgroup.procs); do
    ! grep -qs '^PPid:\s1$' /proc/$pid/status || cat /proc/$pid/comm; done; true";

fn install_this_release(machine: &Machine) {
    machine.install(&stage().shim(), &repository("packaging"));
}

fn clients(card: &Value) -> Vec<&Value> {
    let tenants = card["tenants"].as_array().unwrap().iter();
    tenants.flat_map(|tenant| tenant["clients"].as_array().unwrap()).collect()
}

fn computing(machine: &Machine, wrapper: &str) -> Process {
    let tenant = machine.command(&format!("{wrapper} tenant init neighbour")).start();
    tenant.expect_stdout("initialized mps=true");
    tenant.expect_stdout("progress");
    tenant
}

/// One under a shim, one in a cell, and another user's with no shim.
fn tenants(machine: &Machine) -> Neighbours {
    let shim = |options| format!("{CONTAINED} mps-shim run --mps require {options} --");
    let wrappers = [shim("--name common"), shim("--name celled --cell lab"), OTHER_USER.into()];
    Neighbours(wrappers.iter().map(|wrapper| computing(machine, wrapper)).collect())
}

/// Waits until the daemon has every tenant's descriptors, and gives its control daemons' pids.
fn await_cover(machine: &Machine, tenants: &Neighbours) -> Vec<i64> {
    let card = machine.card_once("every tenant is covered", |card| {
        clients(card).iter().filter(|it| it["covered"] == true).count() == tenants.0.len()
    });
    let servers = card["servers"].as_array().unwrap().iter();
    let mut pids: Vec<_> = servers.map(|it| it["control_pid"].as_i64().unwrap()).collect();
    pids.sort_unstable();
    pids
}

/// `event` must give the unit a new daemon, which keeps the servers and disturbs nobody.
#[track_caller]
fn assert_survived(machine: &Machine, tenants: &Neighbours, event: impl FnOnce()) {
    let (daemon, servers) = (machine.unit("MainPID"), await_cover(machine, tenants));
    event();
    eventually("the unit has a new daemon", || {
        ![&daemon, "0"].contains(&&*machine.unit("MainPID"))
            && machine.unit("SubState") == "running"
    });
    assert_eq!(await_cover(machine, tenants), servers);
    eventually("the old daemon has left nothing else behind", || {
        let orphans = machine.shell(ORPHANS);
        orphans.lines().filter(|name| !name.contains("nvidia-cuda-mps")).count() == 1
    });
    tenants.assert_unhurt();
}

/// Only the daemon's hold can cover a client with no shim that is killed in a long kernel.
fn assert_a_killed_client_is_held(machine: &Machine, tenants: &Neighbours) {
    let victim = machine.command(&format!("{OTHER_USER} tenant pid stand=2x1000")).start();
    let pid = victim.expect_number("pid ");
    victim.expect_stdout("standing");
    machine.card_once("the victim is covered", |card| {
        clients(card).iter().any(|it| it["pid"] == pid && it["covered"] == true)
    });
    machine.shell(&format!("kill -KILL {pid}"));
    eventually("its departure is listed", || {
        let history = machine.json("history").unwrap();
        let mut departures = history["departures"].as_array().unwrap().iter();
        departures.any(|it| it["pid"] == pid && it["covered"] == true)
    });
    machine.card_once("its hold is over", |card| card["holds"] == 0);
    tenants.assert_unhurt();
}

fn assert_sandboxed(machine: &Machine, pid: &str) {
    let status = machine.shell(&format!("cat /proc/{pid}/status"));
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!(u64::from_str_radix(field("CapBnd:"), 16).unwrap() & CAP_SYS_ADMIN, 0);
    assert_eq!(field("NoNewPrivs:"), "0", "nvidia-modprobe is a setuid program");
    let write = machine.command(&format!("cp /bin/id /proc/{pid}/root/etc")).finish();
    assert!(write.stderr.contains("Read-only file system"), "{write:?}");
}

#[test]
fn tenants_compute_through_a_restart_a_kill_and_a_reinstall() {
    if !has(NEEDS) {
        return;
    }
    let machine = Machine::boot();
    install_this_release(&machine);
    machine.shell("systemctl enable --no-reload mps-shim && systemctl start mps-shim");
    // The unit counts as started only once a tenant could attach.
    machine.shell("mps-shim run --mps require --start-timeout 0 -- tenant open");
    machine.shell("mps-shim doctor");
    let tenants = tenants(&machine);
    assert_sandboxed(&machine, &machine.unit("MainPID"));
    assert_sandboxed(&machine, &await_cover(&machine, &tenants)[0].to_string());

    assert_survived(&machine, &tenants, || drop(machine.shell("systemctl restart mps-shim")));
    assert_survived(&machine, &tenants, || {
        machine.shell(&format!("kill -KILL {}", machine.unit("MainPID")));
    });
    assert_survived(&machine, &tenants, || install_this_release(&machine));
    assert_survived(&machine, &tenants, || {
        machine.shell("systemctl stop mps-shim");
        tenants.assert_unhurt();
        machine.shell("systemctl start mps-shim");
    });
    assert_a_killed_client_is_held(&machine, &tenants);

    // These servers were started in an earlier daemon's mount namespace.
    let _newcomer = computing(&machine, "mps-shim run --mps require --cell lab --");
    machine.shell("mps-shim gpu replace 0");
    computing(&machine, "mps-shim run --mps require --");
    tenants.assert_unhurt();
}

#[test]
fn tenants_compute_through_an_upgrade_from_the_last_release() {
    let Some(last) = last_release().filter(|_| has(NEEDS)) else { return };
    let machine = Machine::boot();
    machine.install(&last.join("mps-shim"), &last.join("packaging"));
    machine.shell("systemctl start mps-shim");
    let tenants = tenants(&machine);
    machine.shell("mps-shim tenant isolate loner");

    assert_survived(&machine, &tenants, || install_this_release(&machine));
    machine.shell(&format!("diff /proc/{}/exe /usr/bin/mps-shim", machine.unit("MainPID")));
    assert_eq!(machine.unit("ProtectSystem"), "no", "the package has reloaded systemd");
    assert_a_killed_client_is_held(&machine, &tenants);

    // The sandboxed daemon adopts servers that have more capabilities than it has.
    assert_survived(&machine, &tenants, || {
        machine.shell("systemctl daemon-reload && systemctl restart mps-shim");
    });
    assert_sandboxed(&machine, &machine.unit("MainPID"));
    assert_a_killed_client_is_held(&machine, &tenants);
    let _loner = computing(&machine, "mps-shim run --mps require --name loner --");
    machine.card_once("it is still isolated", |card| {
        card["tenants"].as_array().unwrap().iter().any(|it| it["cell"] == "isolated:loner")
    });
}

#[test]
fn the_sandbox_allows_another_directory_a_low_port_and_a_single_user_server() {
    if !has(NEEDS) {
        return;
    }
    let machine = Machine::boot().with_directory("/srv/mps");
    install_this_release(&machine);
    let options = "--directory /srv/mps --listen 127.0.0.1:940 --evict-faulted-after 0 \
        --attach-interval 100ms --check-interval 100ms";
    machine.set_defaults(&format!("OPTIONS=\"{options}\"\nMPS_SIM_DRIVER_VERSION=550.0.0"));
    machine.shell("systemctl start mps-shim");
    assert!(machine.shell("cat /proc/net/tcp").contains(&format!("0100007F:{:04X}", 940)));
    let tenants = Neighbours(vec![computing(&machine, OTHER_USER)]);
    assert_survived(&machine, &tenants, || drop(machine.shell("systemctl restart mps-shim")));

    // The daemon's trial client takes the server's uid, and an eviction signals another user.
    let log = machine.shell("journalctl --unit mps-shim");
    assert!(log.contains("one uid only") && !log.contains("cannot check"), "{log}");
    let lingerer = machine.command(&format!("{OTHER_USER} tenant illegal idle")).start();
    assert_eq!(lingerer.wait(), 137);
    machine.card_once("the GPU has recovered", |card| card["state"] == "ready");
}

/// Docker's start waits for the unit's, so the unit must not wait for a GPU that will not come.
#[test]
fn the_unit_starts_beside_a_lost_card_and_with_an_evacuated_one() {
    if !has(NEEDS) {
        return;
    }
    let machine = Machine::boot();
    install_this_release(&machine);
    machine.set_defaults("MPS_SIM_GPUS=2\nMPS_SIM_DIRECTORY=/tmp");
    machine.shell(": >/tmp/lost-1 && systemctl start mps-shim");
    let tenant = computing(&machine, "mps-shim run --mps require --");
    machine.shell("mps-shim gpu evacuate 0 && systemctl restart mps-shim");
    assert_eq!(tenant.wait(), 143);
    machine.card_once("it is still evacuated", |card| card["state"] == "evacuated");
    machine.shell("mps-shim gpu uncordon 0");
    computing(&machine, "mps-shim run --mps require --");
}

#[test]
fn wrong_settings_fail_the_unit_with_no_restart() {
    if !has(NEEDS) {
        return;
    }
    let machine = Machine::boot();
    install_this_release(&machine);
    for (options, status) in [("--gpu 7", "78"), ("--no-such-option", "125")] {
        machine.set_defaults(&format!("OPTIONS=\"{options}\""));
        assert_ne!(machine.command("systemctl start mps-shim").finish().status, 0);
        assert_eq!([machine.unit("SubState"), machine.unit("ExecMainStatus")], ["failed", status]);
    }
}
