//! Start-up scripts that change the pipe directory after the shim has been admitted.

use std::fs;
use std::process::Command;

use mps_shim_tests::{
    Daemon, Gpu, Process, Signal, Spawn, eventually, harmless, needs_root, needs_simulator, wrapped,
};

use super::{PATIENT, REFUSING, assert_turned_away, earn_refusal};
use crate::daemon::absence::kill_daemon;
use crate::daemon::operator::{clients, list};
use crate::daemon::{Host, assert_computes, root};

pub const PIPES: &str = "CUDA_MPS_PIPE_DIRECTORY";

/// A shim on GPU 0. Its script has the daemon's directory in `$0`.
pub fn scripted(host: &Host, options: &str, script: &str) -> Command {
    let mut command = host.gpu.shim(&format!("run {options} -- sh -c"));
    command.arg(script).arg(root(&host.gpu));
    host.at("0", command)
}

fn moving_to_gpu_1(host: &Host, options: &str, steps: &str) -> Process {
    scripted(host, options, &format!("export {PIPES}=$0/1; exec tenant {steps}")).start()
}

/// What NVIDIA's own control daemon in that directory says.
fn is_client_in(host: &Host, alias: &str, pid: i32) -> bool {
    let script = "for server in $(echo get_server_list | nvidia-cuda-mps-control); do
        echo get_client_list $server | nvidia-cuda-mps-control; done";
    let listed = host.at(alias, host.gpu.command("sh")).args(["-c", script]).finish().stdout;
    listed.lines().any(|line| line == pid.to_string())
}

#[test]
fn an_isolated_tenant_stays_in_its_cell_whatever_path_its_script_exports() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.order("tenant isolate suspect");
    let bystander = host.run("", "open pid wait").leaving_at_end_of_input();
    assert!(is_client_in(&host, "0", bystander.expect_number("pid ")));
    for path in ["$0/0", "$0/0/./", "$(realpath $0/0)", "$(dirname $(realpath $0/0/control))", "0"]
    {
        let script = format!("cd $0; export {PIPES}={path}; exec tenant init open pid wait");
        let suspect = scripted(&host, "--name suspect", &script).start().leaving_at_end_of_input();
        assert!(suspect.expect_stdout("initialized").contains("mps=true"));
        assert!(!is_client_in(&host, "0", suspect.expect_number("pid ")), "{path}");
        suspect.expect("is sent to the right one");
    }
}

#[test]
fn a_tenant_stays_in_its_cell_when_its_script_falls_back_on_the_default_directory() {
    needs_root!();
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let shim = scripted(&host, "--cell own", &format!("unset {PIPES}; exec tenant init pid idle"));
    // A /tmp of its own, with this scenario's directory in its usual place.
    let mount = format!(
        r#"set -e; cd "$0"; mount -t tmpfs tmp /mnt; mkdir /mnt/nvidia-mps "/mnt/${{0##*/}}"
        mount --bind . "/mnt/${{0##*/}}"; mount --bind run/0 /mnt/nvidia-mps
        for kept in /tmp/*; do [ -e "/mnt/${{kept##*/}}" ] || case $(realpath "$1") in "$kept"/*)
            mkdir "/mnt/${{kept##*/}}"; mount --rbind "$kept" "/mnt/${{kept##*/}}";; esac; done
        mount --rbind /mnt /tmp; {PIPES}=/tmp/nvidia-mps exec "$@""#
    );
    let directory = host.gpu.directory().to_str().unwrap();
    let tenant = wrapped(&["unshare", "--mount", "sh", "-c", &mount, directory], &shim).start();
    assert!(tenant.expect_stdout("initialized").contains("mps=true"));
    tenant.expect("is sent to the right one");
    assert!(!is_client_in(&host, "0", tenant.expect_number("pid ")));
}

#[test]
fn another_gpu_s_cordon_isolation_and_evacuation_all_apply() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    host.order("tenant isolate mover");
    host.order("gpu cordon 1");
    let mover = moving_to_gpu_1(&host, "--name mover", "init pid neighbour");
    mover.expect("GPU 1 is cordoned");
    assert_eq!(mover.stdout(), "");
    host.order("gpu uncordon 1");
    assert!(mover.expect_stdout("initialized").contains("mps=true"));
    let pid = mover.expect_number("pid ");
    assert_computes(&mover);
    assert!(!is_client_in(&host, "1", pid));
    eventually("GPU 1 has the client, under its shim", || {
        let card = &host.json("ps")["gpus"][1];
        list(&card["tenants"]).iter().all(|it| it["name"] == "mover" && it["shim"] == true)
            && clients(card).any(|it| it["pid"] == pid && it["covered"] == true)
    });
    host.order("gpu evacuate 1");
    assert_eq!(mover.wait(), 143);
}

#[test]
fn a_shim_that_ran_without_mps_is_refused_once_its_script_asks_for_it() {
    let host = Host::start(Gpu::setup(), REFUSING);
    earn_refusal(&host, "culprit");
    let options = "--name culprit --on-fault restart";
    let mut unasked = scripted(&host, options, &format!("export {PIPES}=$0/0; tenant init"));
    unasked.env_remove(PIPES).env_remove("CUDA_MPS_LOG_DIRECTORY");
    let mut hidden = scripted(&host, options, "unset CUDA_VISIBLE_DEVICES; tenant init");
    hidden.env("CUDA_VISIBLE_DEVICES", "");
    for tenant in [unasked.start(), hidden.start()] {
        tenant.expect("running without MPS");
        assert_turned_away(&tenant, "refuses");
    }
    let mut modest = scripted(&host, options, "tenant init; exit 7");
    assert_eq!(modest.env("CUDA_VISIBLE_DEVICES", "").finish().status, 7);
}

#[test]
fn a_client_that_waits_for_admission_times_out_or_is_stopped() {
    needs_simulator!();
    let (_kept, host) = Host::keeping(Gpu::setup().gpus(2), "");
    host.order("gpu cordon 1");
    // Only the signal can end these in time.
    for steps in ["init", "handle=TERM init", "ignore=TERM init"] {
        let tenant = moving_to_gpu_1(&host, &format!("{PATIENT} --stop-timeout 10m"), steps);
        tenant.expect("GPU 1 is cordoned");
        tenant.signal(Signal::SIGTERM);
        assert_eq!(tenant.wait(), 143, "{steps}");
        assert!(!tenant.stdout().contains("initialized") && tenant.stderr().contains("drained"));
    }
    let hasty = || moving_to_gpu_1(&host, "--mps off --start-timeout 1s", "init");
    assert_turned_away(&hasty(), "GPU 1 is cordoned");
    kill_daemon(&host);
    assert_turned_away(&hasty(), "GPU 1 is cordoned");
}

#[test]
fn a_client_that_dies_while_it_waits_leaves_the_queue_and_one_that_loses_its_shim_dies() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    host.order("gpu cordon 1");
    let script = format!("export {PIPES}=$0/1; tenant pid init; read line; tenant pid init");
    let shim = scripted(&host, "", &script).start();
    let await_queue = |length| {
        eventually("the queue has that length", || {
            list(&host.json("ps")["gpus"][1]["tenants"]).len() == length
        });
    };
    let first = shim.expect_number("pid ");
    await_queue(1);
    mps_shim_tests::signal(first, Signal::SIGKILL);
    await_queue(0);
    shim.send("");
    await_queue(1);
    shim.signal(Signal::SIGKILL);
    shim.expect("its supervisor has gone");
    assert!(!shim.stdout().contains("initialized"));
}

#[test]
fn somebody_else_s_directory_is_left_alone() {
    needs_simulator!();
    let mut host = Host::start(Gpu::setup(), "--gpu 0");
    host.gpu.start_daemon(Daemon::MultiUser);
    let foreign = fs::canonicalize(host.gpu.pipe_directory()).unwrap();
    let script = format!("export {PIPES}={}; exec tenant open pid idle", foreign.display());
    let tenant = scripted(&host, "--mps off", &script).start();
    let pid = tenant.expect_number("pid ");
    assert_eq!(host.gpu.clients(), [pid]);
}

#[test]
fn a_helper_that_hides_every_gpu_touches_no_server_that_was_not_granted() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2), "");
    host.order("tenant isolate suspect");
    host.order("gpu cordon 1");
    let helper = "CUDA_VISIBLE_DEVICES= tenant init";
    let script =
        format!("export {PIPES}=$0/0; {helper}; {PIPES}=$0/1 {helper}; exec tenant neighbour");
    let suspect = scripted(&host, "--name suspect", &script).start();
    assert_computes(&suspect);
    host.tenant_once("suspect", |it| it["cell"].is_string() && it["clients"][0].is_object());
    assert_computes(&suspect);
    suspect.signal(Signal::SIGTERM);
    suspect.expect("received SIGTERM");
}

#[test]
fn a_shim_that_is_given_a_cell_s_directory_asks_the_daemon_and_goes_where_it_is_sent() {
    harmless();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    let script = format!("echo cell ${PIPES}; exec tenant open idle");
    let resident = scripted(&host, "--cell own", &script).start();
    let cell = resident.expect_stdout("cell ").replace("cell ", "") + "/";
    resident.expect_stdout("idle");
    host.order("gpu cordon 0");
    let mut intruder = scripted(&host, "", "env -u CUDA_INJECTION64_PATH tenant open pid wait");
    let intruder = intruder.env(PIPES, cell).start().leaving_at_end_of_input();
    intruder.expect("GPU 0 is cordoned");
    host.order("gpu uncordon 0");
    assert!(is_client_in(&host, "0", intruder.expect_number("pid ")));
}
