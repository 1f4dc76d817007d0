//! Other drivers, protocols and cards, as the simulator has them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use mps_shim_tests::{Gpu, Setup, Signal, Spawn, eventually, needs_root, needs_simulator};
use serde_json::json;

use super::operator::list;
use super::{Host, OFTEN, assert_computes, bare, root};

fn dialect(driver: &str, protocol: &str) -> Setup {
    Gpu::setup().env("MPS_SIM_DRIVER_VERSION", driver).env("CUDA_MPS_PROTOCOL_VERSION", protocol)
}

/// Checks are rare, so that it is the log that tells of arrivals and faults.
fn is_understood(setup: Setup, socket: &str) {
    let options =
        "--memory-limit 2G --thread-percentage 50 --hold 1s --check-interval 15s --on-wedge report";
    let host = Host::start(setup, options);
    let own = root(&host.gpu).join(format!("servers/{}/{socket}", host.card()["servers"][0]["id"]));
    let inode = |path| fs::metadata(path).unwrap().ino();
    assert_eq!(inode(root(&host.gpu).join("0/control")), inode(own));
    let limited = host.run("", "memory");
    assert!((1024..=2048).contains(&limited.expect_number("free=")));
    assert!(limited.finish().stdout.contains("multiprocessors=66"));

    let idler = host.attach("0", host.gpu.tenant("open idle"));
    host.await_cover(idler.pid());
    let culprit = host.run("--name culprit", "open pid cue=illegal idle");
    host.await_cover(culprit.expect_number("pid "));
    culprit.send("");
    assert_eq!(culprit.wait(), 75);
    let fault = &host.faults(1)[0];
    assert_eq!([&fault["culprit"], &fault["victims"]], [&json!("culprit"), &json!(["tenant"])]);
    let lingering = format!("ended: {} (tenant)", idler.pid());
    host.until(0, "the idler is seen to hold the fault", |status| {
        status["state"] == "faulted" && status["detail"].to_string().contains(&lingering)
    });
    drop(idler);
    assert_eq!(host.reaches("ready")["faults"], 1);
    let neighbour = host.worker("0");

    let victim = host.attach("0", host.gpu.tenant("open cue=queue=2x300 idle"));
    host.await_cover(victim.pid());
    victim.send("");
    victim.expect("queued");
    victim.signal(Signal::SIGKILL);
    eventually("it has been held and let go", || {
        let history = host.json("history");
        let is_held = |it: &serde_json::Value| it["pid"] == victim.pid() && it["covered"] == true;
        list(&history["departures"]).iter().any(is_held) && host.card()["holds"] == 0
    });
    assert_eq!(host.status(0)["faults"], 1);
    assert_computes(&neighbour);
}

macro_rules! dialects {
    ($($name:ident: $driver:literal, $protocol:literal, $card:literal => $socket:literal;)*) => {$(
        #[test]
        fn $name() {
            needs_simulator!();
            needs_root!();
            is_understood(dialect($driver, $protocol).env("MPS_SIM_CARD", $card), $socket);
        }
    )*};
}

dialects! {
    driver_535: "535.261.03", "", "" => "control";
    driver_550: "550.163.01", "", "" => "control";
    driver_575: "575.57.08", "", "" => "control";
    driver_580: "580.178.04", "", "" => "control";
    driver_580_asked_for_protocol_3: "580.178.04", "3", "" => "control";
    driver_590: "590.48.01", "2", "" => "control";
    driver_595: "595.45.04", "", "" => "control";
    driver_615: "615.0", "", "" => "control";
    driver_615_with_protocol_3: "615.0", "3", "" => "mps/control";
    orin: "540.4.0", "", "orin" => "control";
}

#[test]
fn a_protocol_that_cannot_be_had_is_named_and_costs_no_multi_user_server() {
    needs_simulator!();
    needs_root!();
    for (asked, why) in [("3", "lacks protocol 3"), ("three", "neither 2 nor 3")] {
        let host = Host::start(dialect("580.178.04", asked), "");
        host.daemon.expect(why);
        let _first = host.worker("0");
        host.attach("0", host.gpu.tenant("setuid=1000 neighbour")).expect("progress");
        assert_eq!(host.status(0)["detail"], json!(null));
    }
}

#[test]
fn a_kept_server_keeps_its_protocol_and_its_successor_takes_the_new_one() {
    needs_simulator!();
    needs_root!();
    let (_kept, mut host) = Host::keeping(dialect("615.0", "3"), OFTEN);
    let (worker, first) = (host.worker("0"), host.control_pid());
    host.attach("0", host.gpu.tenant("setuid=1000 open")).expect("opened");
    host.daemon.signal(Signal::SIGKILL);
    host.daemon.wait();
    let mut next = super::daemon(&host.gpu, &format!("--keep-servers {OFTEN}"));
    host.daemon = next.env_remove("CUDA_MPS_PROTOCOL_VERSION").start();
    host.daemon.expect("the control daemon is ready");
    assert_eq!(host.reaches("ready")["servers"][0]["state"], "Ready");
    assert_eq!(host.control_pid(), first);
    host.order("gpu replace 0");
    host.until(0, "the successor answers", |status| status["servers"][0]["state"] == "ACTIVE");
    host.computing("--cell apart");
    assert_computes(&worker);
}

#[test]
fn it_says_what_it_cannot_see_on_an_unknown_driver_and_still_serves() {
    needs_simulator!();
    needs_root!();
    let host = Host::start(dialect("900.1", ""), &format!("{OFTEN} --on-wedge report"));
    let idler = host.attach("0", host.gpu.tenant("open idle"));
    host.await_cover(idler.pid());
    host.daemon.expect("log is not understood");
    let pages = [host.order("ps"), host.ask("status").stdout];
    host.attach("0", host.gpu.tenant("illegal")).wait();
    assert_eq!(host.faults(1)[0]["culprit"], json!(null));
    host.reaches("faulted");
    for words in ["driver 900.1 is not among the known", "log is not understood"] {
        assert!(pages.iter().all(|page| page.contains(words)), "{pages:?}");
        assert_eq!(host.daemon.stderr().matches(words).count(), 1, "{words}");
    }
}

#[test]
fn each_mig_instance_has_a_server_a_cordon_and_a_fate_of_its_own() {
    needs_simulator!();
    let host = Host::start(Gpu::setup().gpus(2).env("MPS_SIM_CARD", "mig"), "--memory-limit 2G");
    let bystander = host.worker("0:0");
    let culprit = host.gpu.shim("run --mps require -- tenant memory cue=illegal idle");
    let culprit = host.attach("0:1", culprit);
    assert!((1024..=2048).contains(&culprit.expect_number("free=")));
    culprit.send("");
    let uuid = host.faults(1)[0]["gpu"].as_str().unwrap().to_owned();
    assert!(uuid.starts_with("MIG-") && root(&host.gpu).join(&uuid).is_dir(), "{uuid}");
    assert_eq!(host.order("gpu cordon 0:1"), "GPU 0:1 is cordoned\n");
    let page = host.order("ps");
    assert!(page.contains(&format!("GPU 0:1  {uuid}  cordoned")), "{page}");
    assert!(page.contains("memory and outside users cannot be seen"), "{page}");
    let done = host.operate("gpu evacuate 0:1");
    assert!(done.status == 1 && done.stdout.contains("may not be free: a MIG"), "{done:?}");
    assert_eq!(host.card()["state"], "ready");
    assert_computes(&bystander);
}

#[test]
fn an_orin_s_kept_server_is_adopted_and_its_memory_is_unknown() {
    needs_simulator!();
    let (_kept, mut host) = Host::keeping(dialect("540.4.0", "").env("MPS_SIM_CARD", "orin"), "");
    let (worker, first) = (host.worker("0"), host.control_pid());
    host.restart(Signal::SIGKILL, "");
    assert_eq!(host.reaches("ready")["pid"], first);
    let card = host.card_once("nvidia-smi has answered", |it| it["memory_age_seconds"].is_f64());
    assert!(card["memory_total_bytes"].is_null() && list(&card["outsiders"]).is_empty(), "{card}");
    assert!(card["uuid"].as_str().unwrap().starts_with("51a0"), "{card}");
    assert_computes(&worker);
}

#[test]
fn the_gate_knows_a_multi_user_daemon_of_protocol_3() {
    needs_simulator!();
    let gpu = bare(dialect("615.0", "3"));
    let daemon = gpu.command("nvidia-cuda-mps-control").args(["-f", "-m"]).start();
    daemon.expect("Starting control daemon");
    let said = gpu.shim("doctor --patience 2s").env("MPS_SIM_FAIL", "cuInit=hang").finish().stdout;
    assert!(said.contains("hung") && !said.contains("another uid"), "{said}");
}
