//! A card's reader keeps away from the other cards.

use std::fs::{self, File};

use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
use mps_shim_mps::usage::ReadError;
use mps_shim_tests::{Gpu, Process, Spawn, descendants, eventually, needs_simulator, report_skip};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::{Reader, Through, bare, readers, set, unset};

macro_rules! needs_landlock {
    () => {
        needs_simulator!();
        let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        if strict.handle_access(AccessFs::WriteFile).is_err() {
            return report_skip("the kernel has no Landlock");
        }
    };
}

/// Sees every process that opens one card's node.
struct NodeWatch(Inotify);

impl NodeWatch {
    fn start(gpu: &Gpu, minor: u32) -> Self {
        let node = gpu.directory().join(format!("sim/nvidia{minor}"));
        File::create(&node).unwrap();
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        // The closes keep inotify from merging one open with the next.
        inotify.add_watch(&node, AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE).unwrap();
        Self(inotify)
    }

    /// Since the last call.
    fn opens(&self) -> usize {
        let events = std::iter::from_fn(|| self.0.read_events().ok()).flatten();
        events.filter(|event| event.mask.contains(AddWatchFlags::IN_OPEN)).count()
    }
}

/// The minor numbers of the nodes that the process's descendants have open.
fn open_cards(ancestor: &Process) -> Vec<u32> {
    let minor = |entry: fs::DirEntry| {
        let path = fs::read_link(entry.path()).ok()?;
        path.file_name()?.to_str()?.strip_prefix("nvidia")?.parse().ok()
    };
    let of_process = |pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let descriptors = descendants(ancestor.pid()).into_iter().flat_map(of_process);
    let mut minors: Vec<_> = descriptors.filter_map(minor).collect();
    minors.sort();
    minors
}

/// A reader that is past its first child, which opens every card.
fn confined_reader(gpu: &Gpu, index: usize) -> Reader {
    let reader = Reader::start(gpu, &gpu.uuids()[index], Through::Nvml);
    reader.read().unwrap();
    reader.read().unwrap();
    reader
}

fn start_daemon(gpu: &Gpu) -> Process {
    let daemon = gpu.shim("daemon").env("MPS_SHIM_DIRECTORY", gpu.directory().join("run")).start();
    eventually("the daemon is healthy", || {
        gpu.shim(&format!("health --shim {}", daemon.pid())).finish().status == 0
    });
    daemon
}

fn operate(gpu: &Gpu, words: &str) -> String {
    let done = gpu.shim(words).env("MPS_SHIM_DIRECTORY", gpu.directory().join("run")).finish();
    assert_eq!(done.status, 0, "{done:?}");
    done.stdout
}

#[test]
fn a_child_has_only_its_own_card_open_and_is_kept() {
    needs_landlock!();
    let gpu = bare(Gpu::setup().gpus(3));
    set(&gpu, "minor-1", "7");
    // The first child cannot tell whose node this is, and it is denied all the same.
    set(&gpu, "lost-2", "");
    let list = gpu.command("nvidia-smi").args(["-L"]).finish().stdout;
    let uuid = list.rsplit("UUID: ").next().unwrap().trim_end_matches([')', '\n']);
    let reader = Reader::start(&gpu, uuid, Through::Nvml);
    reader.read().unwrap();
    reader.read().unwrap();
    let child = reader.children();
    reader.read().unwrap();
    assert_eq!((reader.children(), open_cards(&reader.0)), (child, vec![7]));
}

#[test]
fn a_hanging_card_is_unreadable_alone_and_its_child_is_ended() {
    needs_landlock!();
    let gpu = bare(Gpu::setup().gpus(2));
    let [first, second] = readers(&gpu, Through::Either);
    for reader in [&first, &first, &second] {
        reader.read().unwrap();
    }
    set(&gpu, "hang-0", "");
    first.0.send("read");
    // One read starts a child beside the hanging card, and the other finds it running.
    second.read().unwrap();
    second.read().unwrap();
    assert!(matches!(first.answer(), Err(ReadError::Unreadable(it)) if it.contains("no answer")));
    assert_eq!(first.children(), [0; 0]);
    unset(&gpu, "hang-0");
    first.read().unwrap();
}

#[test]
fn a_card_whose_node_has_changed_is_never_called_lost() {
    needs_landlock!();
    let gpu = bare(Gpu::setup().gpus(2));
    set(&gpu, "taken-mib-0", "100");
    let reader = confined_reader(&gpu, 0);
    for [own, other] in [[1, 0], [5, 0], [0, 6]] {
        reader.order("close");
        set(&gpu, "minor-0", &own.to_string());
        set(&gpu, "minor-1", &other.to_string());
        for _ in 0..2 {
            assert_eq!(reader.read().unwrap().used_bytes, Some(100 << 20));
        }
        assert_eq!(open_cards(&reader.0), [own]);
    }
}

#[test]
fn a_card_that_stays_lost_leaves_the_others_closed_and_is_found_at_any_node() {
    needs_landlock!();
    for [own, other] in [[0, 1], [5, 1], [1, 0]] {
        let gpu = bare(Gpu::setup().gpus(2));
        let reader = confined_reader(&gpu, 0);
        let sibling = NodeWatch::start(&gpu, 1);
        set(&gpu, "lost-0", "");
        for _ in 0..6 {
            assert!(matches!(reader.read(), Err(ReadError::Lost(_))));
        }
        assert_eq!(sibling.opens(), 1);
        set(&gpu, "minor-0", &own.to_string());
        set(&gpu, "minor-1", &other.to_string());
        unset(&gpu, "lost-0");
        // A child cannot open a node that it has had to make itself, but the next child can.
        if own == 5 {
            let _ = reader.read();
        }
        reader.read().unwrap();
    }
}

#[test]
fn the_daemon_leaves_an_evacuated_card_closed_while_it_reads_another() {
    needs_landlock!();
    let gpu = bare(Gpu::setup().gpus(2));
    let daemon = start_daemon(&gpu);
    assert!(operate(&gpu, "gpu evacuate 1").contains("is free"));
    let evacuated = NodeWatch::start(&gpu, 1);
    for taken in [1000, 2000, 3000, 4000] {
        set(&gpu, "taken-mib-0", &taken.to_string());
        eventually("GPU 0 has been read again", || {
            let status: serde_json::Value =
                serde_json::from_str(&operate(&gpu, "ps --json")).unwrap();
            status["gpus"][0]["memory_used_bytes"].as_u64() >= Some(taken << 20)
        });
    }
    assert_eq!((evacuated.opens(), open_cards(&daemon)), (0, vec![0]));
}

#[test]
fn the_daemon_s_start_opens_each_of_16_cards_only_a_few_times() {
    needs_landlock!();
    let gpu = bare(Gpu::setup().gpus(16));
    let last = NodeWatch::start(&gpu, 15);
    let daemon = start_daemon(&gpu);
    eventually("each card has a child of its own", || open_cards(&daemon) == Vec::from_iter(0..16));
    // Two calls of `nvidia-smi`, the first child, and the card's own.
    assert!((2..=4).contains(&last.opens()));
}
