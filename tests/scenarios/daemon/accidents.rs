//! What a tenant does in a pipe directory that it has mounted writable stays its own affair.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use mps_shim_tests::{Gpu, Signal, Spawn, eventually, harmless, needs_root, needs_simulator};

use super::{Host, assert_computes, root};

const LIMITED: &str = "--gpu 0 --memory-limit 2G";

fn has_the_limit(host: &Host) -> bool {
    let said = host.attach("0", host.gpu.tenant("init memory")).finish().stdout;
    let free = said.split("free=").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    said.contains("mps=true") && free.is_some_and(|free: u32| free <= 2048)
}

#[test]
fn a_second_control_daemon_does_not_start_even_while_ours_is_dead() {
    harmless();
    let (_kept, mut host) = Host::keeping(Gpu::setup(), LIMITED);
    let first = host.control_pid();
    for is_dead in [false, true] {
        if is_dead {
            host.daemon.signal(Signal::SIGKILL);
            host.daemon.wait();
        }
        let second = host.script("nvidia-cuda-mps-control -d 2>&1").finish();
        assert!(second.status != 0 && second.stdout.contains("already running"), "{second:?}");
        assert!(has_the_limit(&host));
    }
    host.start_again(LIMITED);
    assert_eq!(host.reaches("ready")["pid"], first);
}

#[test]
fn one_that_clears_the_directory_first_loses_its_name_and_stops_no_later_daemon() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), LIMITED);
    let (worker, first) = (host.worker("0"), host.control_pid());
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        host.daemon.signal(signal);
        let usurper = host.script("rm -rf ./*; exec nvidia-cuda-mps-control -f");
        usurper.expect("Starting control daemon");
        match signal {
            Signal::SIGSTOP => host.daemon.signal(Signal::SIGCONT),
            _ => host.restart(signal, LIMITED),
        }
        eventually("newcomers reach our server again", || has_the_limit(&host));
        assert_computes(&host.computing("--cell proof-of-a-daemon"));
        assert!(usurper.is_running());
    }
    assert_computes(&worker);
    assert!(mps_shim_tests::is_alive(first));
}

#[test]
fn whatever_is_removed_or_put_in_the_way_is_repaired_with_no_new_server() {
    let host = Host::start(Gpu::setup(), LIMITED);
    let (celled, first) = (host.computing("--cell own"), host.control_pid());
    host.order("tenant isolate somebody");
    let names = "control server.socket control_lock mps-shim mps-shim.orders c?????????";
    for accident in ["rm -rf $name", "rm -rf $name; mkdir -p $name/below", "rm -rf $name; : >$name"]
    {
        host.script(&format!("for name in {names}; do {accident}; done")).wait();
        eventually("newcomers get in again", || has_the_limit(&host));
        assert_computes(&host.computing("--cell own"));
        eventually("the orders are back", || {
            let orders = fs::read_to_string(root(&host.gpu).join("0/mps-shim.orders"));
            orders.is_ok_and(|text| text.contains("somebody"))
        });
    }
    assert_eq!(host.control_pid(), first);
    assert_computes(&celled);
}

#[test]
fn a_socket_that_a_chmod_has_closed_to_other_users_is_opened_again() {
    needs_root!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.script("chmod 600 ./*").wait();
    for socket in ["0/control", "0/mps-shim"].map(|name| root(&host.gpu).join(name)) {
        eventually("any user can connect", || {
            fs::metadata(&socket).unwrap().mode() & 0o666 == 0o666
        });
    }
}

#[test]
fn a_quit_gives_newcomers_a_successor_at_once_and_ends_no_tenant() {
    needs_simulator!();
    // With checks so rare, only the log can tell.
    let host = Host::start(Gpu::setup(), "--check-interval 1h --on-wedge report");
    let (worker, first) = (host.worker("0"), host.control_pid());
    host.script("echo quit | nvidia-cuda-mps-control").wait();
    let newcomer = host.computing("");
    assert_eq!(host.replaces(first)["replacements"]["quit"], 1);
    [&worker, &newcomer].into_iter().for_each(assert_computes);
}

#[test]
fn a_limit_that_a_tenant_raises_is_set_again() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), LIMITED);
    let command = format!("set_device_pinned_mem_limit {} 0 70G", host.server_pid());
    host.script(&format!("echo {command} | nvidia-cuda-mps-control")).wait();
    host.daemon.expect("changed the server's limits");
    eventually("the limit is back", || has_the_limit(&host));
}

#[test]
fn what_may_be_the_operator_s_doing_is_reported_and_left() {
    needs_simulator!();
    let host = Host::start(Gpu::setup(), "--gpu 0");
    host.script("echo set_default_active_thread_percentage 10 | nvidia-cuda-mps-control").wait();
    host.daemon.expect("later clients get them");
    host.script("chmod 700 .").wait();
    host.daemon.expect("has closed the pipe directory");
}

/// Each entry's name, mode and contents.
fn snapshot(directory: &Path) -> Vec<(String, u32, Vec<u8>)> {
    let entry = |it: fs::DirEntry| {
        let name = it.file_name().into_string().unwrap();
        (name, it.metadata().unwrap().mode(), fs::read(it.path()).unwrap_or_default())
    };
    let mut entries: Vec<_> = fs::read_dir(directory).unwrap().flatten().map(entry).collect();
    entries.sort();
    entries
}

#[test]
fn no_link_leads_the_daemon_out_of_its_directory() {
    let (_kept, mut host) = Host::keeping(Gpu::setup(), "--gpu 0 --cell-timeout 0");
    let (elsewhere, root) = (host.gpu.directory().join("elsewhere"), root(&host.gpu));
    fs::create_dir(&elsewhere).unwrap();
    let names =
        ["control", "server.socket", "control_lock", "mps-shim", "mps-shim.orders", "draft"];
    names.iter().for_each(|name| fs::write(elsewhere.join(name), "precious").unwrap());
    let before = snapshot(&elsewhere);
    let plant = |at: &Path, target: &Path| {
        let _ = fs::remove_file(at).or_else(|_| fs::remove_dir_all(at));
        symlink(target, at).unwrap();
    };

    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        host.daemon.signal(signal);
        eventually("it has stopped", || {
            !host.daemon.is_running() || mps_shim_tests::is_stopped(host.daemon.pid())
        });
        names.iter().for_each(|name| plant(&root.join("0").join(name), &elsewhere.join(name)));
        // The directory of the cell `batch`, and one that looks like an earlier release's server.
        ["c242945ad3", "123456"].iter().for_each(|it| plant(&root.join("0").join(it), &elsewhere));
        // For a tenant that has all of the directory mounted.
        ["draft", "state.json"]
            .iter()
            .for_each(|it| plant(&root.join(it), &elsewhere.join("draft")));
        match signal {
            Signal::SIGSTOP => host.daemon.signal(Signal::SIGCONT),
            _ => host.restart(signal, "--gpu 0 --cell-timeout 0"),
        }
        host.order("tenant isolate somebody");
        assert_eq!(host.run("--cell batch", "open").wait(), 0);
        host.await_servers(1);
        host.order("gpu replace 0");
        assert_eq!(snapshot(&elsewhere), before);
    }
}

#[test]
fn files_where_an_alias_belongs_cost_only_that_alias() {
    needs_simulator!();
    let gpu = super::bare(Gpu::setup().gpus(3));
    for (alias, file) in [("0", "notes"), ("1", "control.log")] {
        fs::create_dir_all(root(&gpu).join(alias)).unwrap();
        fs::write(root(&gpu).join(alias).join(file), "").unwrap();
    }
    let host = Host::once_ready(super::daemon(&gpu, "").start(), gpu);
    host.daemon.expect("cannot make the alias");
    assert!(root(&host.gpu).join("0/notes").exists());
    ["1", "2"].iter().for_each(|alias| assert_computes(&host.worker(alias)));
}
