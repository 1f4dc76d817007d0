//! Reading one card, through NVML and through `nvidia-smi`, and listing cards beside a bad one.

mod confinement;

use std::fs;
use std::os::unix::fs::symlink;

use mps_shim_mps::usage::{ReadError, Usage};
use mps_shim_tests::{
    Daemon, Gpu, Process, Setup, Signal, Spawn, children, eventually, harmless, is_alive,
    needs_simulator, signal,
};
use serde_json::Value;

#[derive(Clone, Copy)]
enum Through {
    Nvml,
    Smi,
    Either,
}

struct Reader(Process);

impl Reader {
    fn start(gpu: &Gpu, uuid: &str, through: Through) -> Self {
        let mut command = gpu.command(mps_shim_tests::stage().root().join("card-reader"));
        match through {
            Through::Nvml => command.env("PATH", "/nowhere"),
            Through::Smi => command.env("LD_LIBRARY_PATH", "/nowhere"),
            Through::Either => &mut command,
        };
        Self(command.arg(uuid).start())
    }

    fn order(&self, order: &str) {
        self.0.send(order);
        self.0.expect("done");
    }

    fn read(&self) -> Result<Usage, ReadError> {
        self.0.send("read");
        self.answer()
    }

    fn answer(&self) -> Result<Usage, ReadError> {
        serde_json::from_str(self.0.expect("done").trim_start_matches("done")).unwrap()
    }

    fn children(&self) -> Vec<i32> {
        children(self.0.pid()).into_iter().filter(|&pid| is_alive(pid)).collect()
    }
}

fn bare(setup: Setup) -> Gpu {
    setup.daemon(Daemon::NotStarted).start()
}

/// A reader for each of the first two cards.
fn readers(gpu: &Gpu, through: Through) -> [Reader; 2] {
    let uuids = gpu.uuids();
    [0, 1].map(|index| Reader::start(gpu, &uuids[index], through))
}

fn set(gpu: &Gpu, condition: &str, text: &str) {
    fs::write(gpu.directory().join("sim").join(condition), text).unwrap();
}

fn unset(gpu: &Gpu, condition: &str) {
    fs::remove_file(gpu.directory().join("sim").join(condition)).unwrap();
}

#[test]
fn the_hidden_verb_gives_nvidia_smi_s_figures() {
    harmless();
    let gpu = Gpu::start();
    let client = gpu.tenant("open idle").start();
    client.expect("idle");
    let uuid = &gpu.uuids()[0];
    let child = gpu.shim(&format!("read-card {uuid}")).start();
    child.send("");
    let answer: Value = serde_json::from_str(&child.expect("result")).unwrap();
    let usage: Usage = serde_json::from_value(answer["result"]["Ok"].clone()).unwrap();
    let smi = |query| {
        let words = [query, "--format=csv,noheader,nounits", "-i", uuid];
        gpu.command("nvidia-smi").args(words).finish().stdout
    };
    let mib = |bytes: Option<u64>| bytes.unwrap() >> 20;
    let figures = format!("{}, {}", mib(usage.used_bytes), mib(usage.total_bytes));
    assert_eq!(figures, smi("--query-gpu=memory.used,memory.total").trim());
    let rows = smi("--query-compute-apps=pid,used_memory");
    for user in &usage.users {
        assert!(
            rows.lines().any(|row| row == format!("{}, {}", user.pid, mib(user.bytes))),
            "{rows}"
        );
    }
    let kinds = |is_server| usage.users.iter().filter(|it| it.is_server == is_server).count();
    assert_eq!((kinds(true), kinds(false)), (1, 1), "{usage:?}");
}

#[test]
fn nvml_and_nvidia_smi_tell_the_same() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(2).start();
    let client = gpu.tenant("open=1 idle").start();
    let outsider = gpu.tenant("open=1 idle").env("CUDA_MPS_PIPE_DIRECTORY", "/nowhere").start();
    client.expect("idle");
    outsider.expect("idle");
    set(&gpu, "compute-mode-1", "Exclusive_Process");
    set(&gpu, "recovery-action-1", "Drain and Reset");
    let [by_nvml, by_smi] = [Through::Nvml, Through::Smi].map(|through| {
        let mut read = readers(&gpu, through).map(|reader| reader.read().unwrap());
        read.iter_mut().for_each(|usage| usage.users.sort_by_key(|it| (!it.is_server, it.pid)));
        read
    });
    assert_eq!(by_nvml, by_smi);
    let [quiet, busy] = by_nvml;
    assert_eq!((quiet.users.len(), quiet.is_exclusive, quiet.recovery_action), (1, false, None));
    assert_eq!((busy.used_bytes, busy.is_exclusive), (Some((70 + 2 * 514) << 20), true));
    assert_eq!(busy.recovery_action.as_deref(), Some("Drain and Reset"));
    assert_eq!(busy.users[0].pid, gpu.server_pid());
    for pid in [client.pid(), outsider.pid()] {
        assert!(busy.users.iter().any(|it| it.pid == pid && it.program == "tenant"), "{busy:?}");
    }
}

#[test]
fn old_drivers_and_odd_cards_give_what_they_have() {
    needs_simulator!();
    for (name, value, total) in [
        ("MPS_SIM_DRIVER_VERSION", "535.0.0", Some(81_920 << 20)),
        ("MPS_SIM_CARD", "orin", None),
        ("MPS_SIM_CARD", "mig", None),
    ] {
        let gpu = bare(Gpu::setup().env(name, value));
        set(&gpu, "recovery-action-0", "Reset");
        let list = gpu.command("nvidia-smi").arg("-L").finish().stdout;
        let uuid = list.rsplit("UUID: ").next().unwrap().trim_end_matches([')', '\n']);
        for through in [Through::Nvml, Through::Smi] {
            let usage = Reader::start(&gpu, uuid, through).read().unwrap();
            assert_eq!((usage.total_bytes, usage.recovery_action), (total, None), "{value}");
        }
    }
}

#[test]
fn a_lost_card_is_lost_alone_and_until_it_is_back() {
    needs_simulator!();
    for through in [Through::Nvml, Through::Smi] {
        let gpu = bare(Gpu::setup().gpus(2));
        let [first, second] = readers(&gpu, through);
        first.read().unwrap();
        set(&gpu, "lost-0", "");
        // The first read finds the card open, and the second cannot open it.
        for _ in 0..2 {
            assert!(matches!(first.read(), Err(ReadError::Lost(_))));
            second.read().unwrap();
        }
        assert_eq!(first.children(), [0; 0]);
        unset(&gpu, "lost-0");
        first.read().unwrap();
    }
}

#[test]
fn a_failing_nvml_gives_way_to_nvidia_smi_and_is_tried_again() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let uuid = &gpu.uuids()[0];
    let [alone, helped] = [Through::Nvml, Through::Either].map(|it| Reader::start(&gpu, uuid, it));
    let healthy = alone.read();
    assert_eq!(helped.read(), healthy);
    signal(helped.children()[0], Signal::SIGKILL);
    assert_eq!(helped.read(), healthy);
    set(&gpu, "nvml-error", "18");
    let cause = alone.read().unwrap_err();
    let names_both = |it: &str| it.contains("version mismatch") && it.contains("nvidia-smi");
    assert!(matches!(&cause, ReadError::Unreadable(it) if names_both(it)), "{cause}");
    assert_eq!(helped.read(), healthy);
    unset(&gpu, "nvml-error");
    assert!(healthy.is_ok() && alone.read() == healthy);
}

#[test]
fn one_child_is_kept_and_no_longer_than_its_reader_lives() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let reader = Reader::start(&gpu, &gpu.uuids()[0], Through::Nvml);
    for order in ["close", "drop"] {
        reader.read().unwrap();
        let child = reader.children();
        reader.read().unwrap();
        assert_eq!((child.len(), reader.children()), (1, child));
        reader.order(order);
        eventually("the child has ended", || reader.children().is_empty());
    }
    let maps = fs::read_to_string(format!("/proc/{}/maps", reader.0.pid())).unwrap();
    assert!(!maps.contains("libnvidia-ml"));
    reader.read().unwrap();
    let child = reader.children()[0];
    signal(child, Signal::SIGSTOP);
    reader.0.signal(Signal::SIGKILL);
    eventually("the child has died with its parent", || !is_alive(child));
}

#[test]
fn a_child_that_has_other_cards_open_leaves_after_its_answer() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(2));
    let child = gpu.shim(&format!("read-card {}", gpu.uuids()[0])).start();
    child.send("");
    child.expect("total_bytes");
    assert_eq!(child.wait(), 0);
}

#[test]
fn a_cancelled_read_s_answer_is_not_taken_for_the_next() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    let reader = Reader::start(&gpu, &gpu.uuids()[0], Through::Nvml);
    reader.read().unwrap();
    set(&gpu, "hang-0", "");
    reader.order("cancel");
    unset(&gpu, "hang-0");
    for taken in [100, 200] {
        set(&gpu, "taken-mib-0", &taken.to_string());
        assert_eq!(reader.read().unwrap().used_bytes, Some(taken << 20));
    }
    assert_eq!(reader.children().len(), 1);
}

#[test]
fn cards_are_listed_beside_lost_and_hanging_ones() {
    needs_simulator!();
    for (driver, bad) in [("535.0.0", ["lost-0", "lost-7"]), ("580.0.0", ["lost-0", "hang-7"])] {
        let gpu = bare(Gpu::setup().gpus(9).env("MPS_SIM_DRIVER_VERSION", driver));
        bad.iter().for_each(|condition| set(&gpu, condition, ""));
        let refusal = gpu.shim("drill --gpu 99").finish().stderr;
        let listed: Vec<_> =
            (0..9).filter(|it| refusal.contains(&format!(" {it} (GPU-"))).collect();
        assert_eq!(listed, [1, 2, 3, 4, 5, 6, 8], "{refusal}");
    }
}

#[test]
fn a_mig_card_is_not_taken_whole_when_its_instances_cannot_be_listed() {
    needs_simulator!();
    let gpu = bare(Gpu::setup().gpus(2).env("MPS_SIM_CARD", "mig"));
    let script = format!(
        "#!/bin/sh\n[ $1 = -L ] && exec /bin/sleep 600\nexec {}/nvidia-smi \"$@\"",
        mps_shim_tests::stage().bin().display()
    );
    // A child writes it, since a file that another test's fork holds open cannot be executed.
    let write = ["-c", "printf %s \"$0\" >\"$1\" && chmod +x \"$1\"", &script];
    gpu.command("sh").args(write).arg(gpu.directory().join("nvidia-smi")).finish();
    let refusal = gpu.shim("drill").env("PATH", gpu.directory()).finish().stderr;
    assert!(refusal.contains("GPU 0 is lost") && refusal.contains("MIG instances"), "{refusal}");
}

#[test]
fn with_no_card_to_list_the_cause_is_named() {
    needs_simulator!();
    let gpu = bare(Gpu::setup());
    set(&gpu, "lost-0", "");
    let refusal = gpu.shim("drill").finish().stderr;
    assert!(refusal.contains("GPU 0 is lost"), "{refusal}");
    symlink("/bin/false", gpu.directory().join("nvidia-smi")).unwrap();
    let refusal = gpu.shim("drill").env("PATH", gpu.directory()).finish().stderr;
    assert!(refusal.contains("nvidia-smi said") && !refusal.contains("lost"), "{refusal}");
}

#[test]
fn nothing_starts_on_a_lost_card() {
    needs_simulator!();
    let gpu = Gpu::setup().gpus(2).start();
    let opens = |index, pipes| {
        gpu.tenant(&format!("open={index}")).env("CUDA_MPS_PIPE_DIRECTORY", pipes).finish().status
            == 0
    };
    set(&gpu, "lost-1", "");
    gpu.tenant("open").finish();
    gpu.daemon().expect("Failed to start");
    unset(&gpu, "lost-1");
    assert!(opens(1, gpu.pipe_directory()));
    set(&gpu, "lost-1", "");
    for pipes in [gpu.pipe_directory(), "/nowhere".into()] {
        assert_eq!([opens(0, pipes.clone()), opens(1, pipes)], [true, false]);
    }
}
