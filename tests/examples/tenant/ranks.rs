//! The ranks of a distributed job, whose kernels wait for each other as collectives do.
//!
//! They find each other through a file. It has the IPC handle of their shared memory, the offset of
//! their words in that, and then one byte for each rank that has come.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

use crate::cuda::{IpcHandle, Work};
use crate::{Outcome, parse, say};

/// The driver shares whole blocks of this size.
const BLOCK_BYTES: usize = 2 << 20;
const HANDLE_BYTES: usize = size_of::<IpcHandle>();
const HEADER_BYTES: usize = HANDLE_BYTES + size_of::<u64>();
const MOST_RANKS: u64 = 63;
/// A word for each rank, and one that says whether a kernel has given up.
const JOB_BYTES: u64 = 8 * (MOST_RANKS + 1);
const KERNEL: Duration = Duration::from_millis(1);
const ROUNDS_IN_A_STEP: u64 = 4;
const LONGEST_PAUSE_MICROS: u64 = 4000;

/// `value` is `I/N@PATH`. A rank that does not synchronize fills its launch queue.
pub fn run(work: Work, value: &str, synchronizes: bool) -> Outcome {
    let parts =
        value.split_once('@').and_then(|(place, path)| Some((place.split_once('/')?, path)));
    let ((rank, ranks), path) = parts.ok_or("write it like 0/2@/tmp/job")?;
    let (rank, ranks) = (parse::<u64>(rank)?, parse::<u64>(ranks)?);
    if rank >= ranks || ranks > MOST_RANKS {
        return Err(
            format!("the rank must be below the count, and that at most {MOST_RANKS}").into()
        );
    }
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let meet = work.meeter(find_words(work, &mut file)?, rank, ranks)?;
    file.write_all(b"+")?;
    while file.metadata()?.len() < HEADER_BYTES as u64 + ranks {
        thread::sleep(Duration::from_millis(2));
    }
    say!("meeting");
    for round in 1.. {
        work.spin(KERNEL)?;
        meet(round)?;
        if round % ROUNDS_IN_A_STEP == 0 {
            synchronizes.then(|| work.synchronize()).transpose()?;
            thread::sleep(Duration::from_micros(fastrand::u64(..LONGEST_PAUSE_MICROS)));
        }
    }
    Ok(())
}

/// The first to come makes the memory, unless a host has.
fn find_words(work: Work, file: &mut File) -> Outcome<u64> {
    file.lock()?;
    let (mut handle, mut offset) = (IpcHandle([0; HANDLE_BYTES]), [0; 8]);
    let words = if file.metadata()?.len() == 0 {
        let (address, handle) = work.export(BLOCK_BYTES)?;
        file.write_all(&header(handle, 0)).map(|()| address)?
    } else {
        file.read_exact(&mut handle.0).and_then(|()| file.read_exact(&mut offset))?;
        work.import(handle)? + u64::from_ne_bytes(offset)
    };
    Ok(file.unlock().map(|()| words)?)
}

fn header(handle: IpcHandle, offset: u64) -> Vec<u8> {
    [&handle.0[..], &offset.to_ne_bytes()].concat()
}

/// Owns the memory of one job after another, so that it outlasts their ranks and can be read afterwards.
/// A line of input is `new PATH`, or `judge RANKS` for the latest job.
pub fn host(work: Work) -> Outcome {
    let ((address, handle), mut offset) = (work.export(BLOCK_BYTES)?, 0);
    say!("hosting");
    for line in io::stdin().lines() {
        match line?.split_once(' ') {
            Some(("new", path)) if offset + 2 * JOB_BYTES <= BLOCK_BYTES as u64 => {
                offset += JOB_BYTES;
                fs::write(path, header(handle, offset))?;
                say!("prepared");
            }
            Some(("judge", ranks)) => {
                let ranks = parse::<u64>(ranks)?.min(MOST_RANKS);
                let words = (0..=ranks).map(|index| work.read(address + offset + 8 * index));
                let mut rounds = words.collect::<Result<Vec<_>, _>>()?;
                let gave_up = rounds.pop() != Some(0);
                let is_level = rounds.iter().all(|&round| round == rounds[0]);
                say!("judged stranded={} rounds={rounds:?}", gave_up || !is_level);
            }
            _ => return Err("write `new PATH` or `judge RANKS`".into()),
        }
    }
    Ok(())
}
