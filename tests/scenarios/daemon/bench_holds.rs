//! The host's hold, judged by the witness, and `ps` beside `nvidia-smi`. None of it harms a GPU.

use std::thread;
use std::time::{Duration, Instant};

use mps_shim_tests::{
    Departure, Gpu, Process, Queue, Spawn, Targets, Way, Witness, deadline, departures, harmless,
    needs_root, publish, setting,
};

use super::Host;
use super::operator::{clients, pid};

const AT_ONCE: usize = 5;

fn strike(hold: &str, count: usize, way: Way, prefix: &str) -> Vec<Departure> {
    let host = Host::start(Gpu::setup(), &format!("--gpu 0 --hold {hold}"));
    let witness = Witness::start(host.at("0", host.gpu.shim("")));
    let command = |words: &str| host.at("0", host.gpu.shim(&format!("{prefix}{words}")));
    let wave = |_| {
        let victims: Vec<_> =
            (0..AT_ONCE).map(|_| witness.victim(way, Queue(4, 100), command)).collect();
        victims.iter().for_each(|victim| _ = victim.pid());
        victims.iter().for_each(|victim| victim.work());
        victims.iter().for_each(|victim| victim.strike());
        departures(&victims)
    };
    (0..count.div_ceil(AT_ONCE)).flat_map(wave).collect()
}

fn judge(what: &str, way: Way, prefix: &str) {
    let mut targets = Targets::default();
    for (hold, count) in [("0", 2 * AT_ONCE), ("3s", setting("DEPARTURES", 50))] {
        let departures = strike(hold, count, way, prefix);
        let exposed = departures.iter().filter(|it| it.is_exposed()).count();
        let at_work = departures.iter().filter(|it| it.work_ms > 0.0).count();
        let least = departures.iter().map(|it| it.margin_ms).fold(f64::INFINITY, f64::min);
        targets.judge(
            (exposed > 0) == (hold == "0") && at_work == departures.len(),
            format_args!(
                "{what}, 4 x 100 ms queued, {AT_ONCE} at once, --hold {hold}: {exposed} of {} exposed, \
                 {at_work} at work, least margin {least:+.0} ms",
                departures.len()
            ),
        );
    }
    targets.assert_met();
}

#[test]
#[ignore = "measures"]
fn killed_containers() {
    harmless();
    needs_root!();
    judge("killed containers", Way::Container, "run --mps require -- mps-shim ");
}

#[test]
#[ignore = "measures"]
fn killed_clients_with_no_shim() {
    harmless();
    judge("killed clients with no shim", Way::Kill, "");
}

/// How long it takes for this to become true, to a millisecond.
fn time_until(mut is_true: impl FnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !is_true() {
        assert!(began.elapsed() < deadline());
        thread::sleep(Duration::from_millis(1));
    }
    began.elapsed()
}

fn longest(rounds: usize, time: impl FnMut(usize) -> Duration) -> Duration {
    (0..rounds).map(time).max().unwrap_or_default()
}

#[test]
#[ignore = "measures"]
fn delays() {
    harmless();
    let (host, mut targets) = (Host::start(Gpu::setup(), "--gpu 0"), Targets::default());
    let start = |has_shim, steps: &str| match has_shim {
        true => host.run("", steps),
        false => host.attach("0", host.gpu.tenant(steps)),
    };
    let free_mib = |job: Process| (job.expect_number("free="), job.wait()).0;
    host.server_pid();
    for (has_shim, kind) in [(false, "with no shim"), (true, "with a shim")] {
        let cover = longest(5, |_| {
            time_until(|| host.descriptors_held() == 0);
            let client = start(has_shim, "init wait");
            client.expect_stdout("initialized");
            let took = time_until(|| host.descriptors_held() >= 2);
            client.finish();
            took
        });
        targets.judge(
            cover.as_millis() < 100,
            format_args!("{kind}: covered within {cover:.1?} of cuInit, 5 times"),
        );

        time_until(|| host.descriptors_held() == 0);
        let (alone, mut least) = (free_mib(start(has_shim, "memory")), i32::MAX);
        let release = longest(setting("ROUNDS", 5), |_| {
            let next = start(has_shim, "init wait");
            let ended = Instant::now();
            next.expect_stdout("initialized");
            time_until(|| host.descriptors_held() <= 2);
            let took = ended.elapsed();
            next.finish();
            start(has_shim, "open").wait();
            least = least.min(free_mib(start(has_shim, "memory")));
            took
        });
        targets.judge(
            least >= alone,
            format_args!(
                "{kind}: the next job finds {least} MiB free, and {alone} MiB on an empty GPU; \
                 the last one's hold ended within {release:.0?} of its exit"
            ),
        );
    }
    drop(host);
    targets.assert_met();
}

#[test]
#[ignore = "measures"]
fn ps_agrees_with_nvidia_smi() {
    harmless();
    let (host, mut targets) = (Host::start(Gpu::setup(), "--gpu 0"), Targets::default());
    let mut tenants: Vec<_> =
        (0..3).map(|it| host.run(&format!("--name tenant{it}"), "open wait")).collect();
    tenants.extend((0..2).map(|_| host.attach("0", host.gpu.tenant("open wait"))));
    tenants.iter().for_each(|tenant| drop(tenant.expect_stdout("waiting")));
    // Each agent's first heartbeat takes a little memory.
    thread::sleep(Duration::from_secs(2));
    let settled = Instant::now();
    let is_fresh = |card: &serde_json::Value| {
        card["memory_age_seconds"].as_f64() < Some(settled.elapsed().as_secs_f64() - 0.3)
    };
    let card = host.card_once("the figures are fresh", is_fresh);
    let smi = |query| {
        let words = [query, "--format=csv,noheader,nounits", "-i", "0"];
        host.gpu.command("nvidia-smi").args(words).finish().stdout
    };
    let mebibytes = |bytes: &serde_json::Value| bytes.as_u64().unwrap_or(0) >> 20;
    let users = smi("--query-compute-apps=pid,used_memory");
    let agrees = |it: &&serde_json::Value| {
        users
            .lines()
            .any(|row| row == format!("{}, {}", pid(&it["pid"]), mebibytes(&it["memory_bytes"])))
    };
    let (agreeing, all) = (clients(&card).filter(agrees).count(), clients(&card).count());
    targets.judge(
        (agreeing, all) == (5, 5),
        format_args!("{agreeing} of {all} clients have nvidia-smi's pid and memory"),
    );
    let ours = format!(
        "{}, {}",
        mebibytes(&card["memory_used_bytes"]),
        mebibytes(&card["memory_total_bytes"])
    );
    let theirs = smi("--query-gpu=memory.used,memory.total");
    targets.judge(
        ours == theirs.trim(),
        format_args!("MiB used and in all: {ours} in ps, {} in nvidia-smi", theirs.trim()),
    );
    let slowest = longest(10, |_| time_until(|| !host.order("ps").is_empty()));
    targets.judge(
        slowest.as_millis() < 200,
        format_args!("ps answered within {slowest:.0?}, 10 times"),
    );
    publish(format_args!("ps:\n{}nvidia-smi:\n{users}", host.order("ps")));
    tenants.into_iter().for_each(|tenant| drop(tenant.finish()));
    drop(host);
    targets.assert_met();
}
