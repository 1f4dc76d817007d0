//! A distributed job: its ranks, how they are launched, and whether a stop has stranded one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use mps_shim_tests::{Gpu, Process, Signal, Spawn, descendants, eventually, signal};
use tempfile::TempDir;

/// It decides how a stop signal reaches the ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launch {
    /// A shell that dies of the signal.
    ParentDies,
    /// A shell that passes the signal to each rank, as torchrun does.
    Launcher,
    /// Rank 0 is the parent of the others.
    RankIsParent,
    /// Every process ignores the signal, so the stop's deadline ends them.
    Deaf,
}

impl Launch {
    pub const ALL: [Self; 4] = [Self::ParentDies, Self::Launcher, Self::RankIsParent, Self::Deaf];
}

pub struct Job {
    pub ranks: usize,
    /// The ranks are dealt out to so many GPUs.
    pub gpus: usize,
    /// What each rank does between opening its GPU and meeting the others.
    pub first_steps: String,
    file: PathBuf,
    is_hosted: bool,
}

impl Job {
    pub fn new(gpu: &Gpu, ranks: usize) -> Self {
        let file = TempDir::new_in(gpu.directory()).unwrap().keep().join("job");
        Self { ranks, gpus: 1, first_steps: String::new(), file, is_hosted: false }
    }

    /// `shim` is a build of `mps-shim`.
    pub fn command(&self, gpu: &Gpu, shim: &Path, options: &str, launch: Launch) -> Command {
        let mut command = gpu.command(shim);
        command.arg("run").args(options.split_whitespace());
        command.args(["--", "sh", "-c", &self.script(launch)]);
        command
    }

    fn script(&self, launch: Launch) -> String {
        let Self { ranks, gpus, first_steps, file, .. } = self;
        let rank = |index| {
            let (gpu, file) = (index % gpus, file.display());
            format!("tenant pid open={gpu} {first_steps} rank={index}/{ranks}@{file}")
        };
        let start_from = |first| -> String {
            (first..*ranks).map(|index| format!("{} & all=\"$all $!\"; ", rank(index))).collect()
        };
        match launch {
            Launch::ParentDies => format!("{}wait", start_from(0)),
            Launch::Launcher => format!("trap 'kill $all; wait' TERM INT; {}wait", start_from(0)),
            Launch::RankIsParent => format!("{}exec {}", start_from(1), rank(0)),
            Launch::Deaf => format!("trap '' TERM; {}wait", start_from(0)),
        }
    }

    /// Returns once all the ranks compute, with their pids.
    #[track_caller]
    pub fn await_meeting(&self, tenant: &Process) -> Vec<i32> {
        let pids = (0..self.ranks).map(|_| tenant.expect_number("pid ")).collect();
        (0..self.ranks).for_each(|_| drop(tenant.expect_stdout("meeting")));
        pids
    }

    /// Kills the last rank, and returns once each of the others has a kernel that waits for it.
    #[track_caller]
    pub fn crash_a_rank(&self, tenant: &Process) {
        let last = self.ranks - 1;
        let is_last = |&pid: &i32| {
            let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            words.contains(&format!("\0rank={last}/"))
        };
        signal(descendants(tenant.pid()).into_iter().find(is_last).unwrap(), Signal::SIGKILL);
        tenant.expect("client left");
        eventually("its peers wait for it", || {
            let memory = fs::read(self.simulated_memory().unwrap()).unwrap();
            let round = |rank: usize| u64::from_ne_bytes(memory.as_chunks().0[rank]);
            (0..last).all(|rank| round(rank) > round(last))
        });
    }

    /// The file in which the simulator keeps the ranks' shared memory.
    fn simulated_memory(&self) -> Option<String> {
        let header = fs::read(&self.file).ok()?;
        let handle = header.split(|&byte| byte == 0).next()?;
        Some(format!("/dev/shm/mps-sim-{}", String::from_utf8_lossy(handle)))
    }
}

impl Drop for Job {
    /// A killed rank leaves the simulator's file behind.
    fn drop(&mut self) {
        let _ = self.simulated_memory().filter(|_| !self.is_hosted).map(fs::remove_file);
    }
}

/// An idle client that owns the jobs' shared memory, and reads it once their ranks have gone.
pub struct Referee(Process);

impl Referee {
    pub fn start(mut tenant: Command) -> Self {
        let process = tenant.arg("host-ranks").start().leaving_at_end_of_input();
        process.expect_stdout("hosting");
        Self(process)
    }

    pub fn new_job(&self, gpu: &Gpu, ranks: usize) -> Job {
        let mut job = Job::new(gpu, ranks);
        job.is_hosted = true;
        self.0.send(&format!("new {}", job.file.display()));
        self.0.expect_stdout("prepared");
        job
    }

    /// Whether a kernel of the latest job was left waiting for a peer.
    pub fn was_stranded(&self, job: &Job) -> bool {
        self.0.send(&format!("judge {}", job.ranks));
        self.0.expect_stdout("judged").contains("stranded=true")
    }
}

/// How many of the shim's clients left so.
pub fn count_departures(shim: &Process, how: &str) -> usize {
    shim.stderr().matches(&format!("how=\"{how}\"")).count()
}
