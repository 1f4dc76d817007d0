//! The steps that call CUDA. Each initializes it and opens GPU 0, if it needs to.

use std::str::FromStr;
use std::time::Duration;

use mps_shim_probe::{Device, Driver};

use crate::cuda::Work;
use crate::{Outcome, loops, measures, parse, ranks, say};

/// `40x5`: forty kernels of five milliseconds.
#[derive(Clone, Copy)]
pub struct Batch {
    pub count: usize,
    pub length: Duration,
}

impl FromStr for Batch {
    type Err = Box<dyn std::error::Error>;

    fn from_str(text: &str) -> Outcome<Self> {
        let (count, milliseconds) = text.split_once('x').ok_or("no x")?;
        let length = Duration::try_from_secs_f64(milliseconds.parse::<f64>()? / 1000.0)?;
        Ok(Self { count: count.parse()?, length })
    }
}

#[derive(Clone, Default)]
pub struct Tenant {
    devices: Vec<Device>,
    /// The contexts that steps act on.
    works: Vec<Work>,
}

impl Tenant {
    pub fn run(&mut self, name: &str, value: &str) -> Outcome {
        let rounds = || if value.is_empty() { Ok(usize::MAX) } else { parse(value) };
        let window = || parse(value).map(Duration::from_millis);
        match name {
            "init" => {
                let devices = self.devices()?;
                let mps = devices[0].is_under_mps().map_or("unknown".into(), |on| on.to_string());
                say!("initialized mps={mps} gpus={}", devices.len());
            }
            "open" if value == "all" => {
                (0..self.devices()?.len()).try_for_each(|ordinal| self.open(ordinal as i32))?;
            }
            "open" => self.open(if value.is_empty() { 0 } else { parse(value)? })?,
            "create-context" => {
                self.devices()?;
                self.works = vec![Work::in_new_context(0)?];
                say!("created");
            }
            "pop-context" => self.each("popped", Work::pop)?,
            "queue" => {
                let Batch { count, length } = parse(value)?;
                self.each("queued", |work| (0..count).try_for_each(|_| work.spin(length)))?;
            }
            "allocate" => {
                let bytes = parse::<usize>(value)? << 20;
                self.each("allocated", |work| work.allocate(bytes))?
            }
            "callback" => self.each("callback queued", Work::call_back)?,
            "block-callback" => {
                let _held = crate::cuda::CALLBACK_LOCK.lock();
                self.each("callback blocked", Work::call_back)?;
                nix::unistd::pause();
            }
            "sync" => self.each("synchronized", Work::synchronize)?,
            "illegal" => self.provoke(Work::access_illegally)?,
            "assert" => self.provoke(Work::fail_assertion)?,
            "mid-capture" => self.each("capturing", |work| {
                work.begin_capture().and_then(|()| work.spin(Duration::ZERO))
            })?,
            "end-capture" => say!("captured nodes={}", self.works()?[0].run_capture()?),
            "reset" => self.end_contexts("reset", Work::reset)?,
            "release" => self.end_contexts("released", Work::release)?,
            "active" => say!("active={}", self.devices()?[0].existing_context()?.is_some()),
            "look" => match self.devices()?[0].open_context().and_then(|context| context.check()) {
                Ok(()) => say!("looked: healthy"),
                Err(error) => say!("looked: {error}"),
            },
            "memory" => {
                let ordinal = self.works()?[0].device as usize;
                let device = self.devices[ordinal];
                let (memory, multiprocessors) =
                    (device.open_context()?.memory()?, device.multiprocessors()?);
                let (free, total) = (memory.free >> 20, memory.total >> 20);
                say!("memory free={free} total={total} multiprocessors={multiprocessors}");
            }
            "stand" => loops::stand(&self.works()?, parse(value)?, false)?,
            "stand-with-callbacks" => loops::stand(&self.works()?, parse(value)?, true)?,
            "rank" => ranks::run(self.works()?[0], value, true)?,
            "rank-without-sync" => ranks::run(self.works()?[0], value, false)?,
            "host-ranks" => ranks::host(self.works()?[0])?,
            "launch-loop" => loops::launch(self.works()?[0])?,
            "neighbour" => loops::neighbour(&self.works()?, value == "until-eof")?,
            "swallow" => loops::swallow(self.works()?[0]),
            "capture-loop" => loops::capture(self.works()?[0], rounds()?)?,
            "reset-loop" => self.works[0] = loops::reset(self.works()?[0], rounds()?)?,
            "backlog" => measures::backlog(self.works()?[0], parse(value)?)?,
            "time-launches" => measures::time_launches(self.works()?[0], window()?)?,
            "time-pauses" => measures::time_pauses(self.works()?[0], window()?)?,
            "time-compute" => measures::time_compute(self.works()?[0], window()?)?,
            "stale-handles" => crate::stale_handles::run(self.devices()?[0], self.works()?[0])?,
            "poll" => measures::poll(self.devices()?[0])?,
            _ => return Err("no such step; see tests/README.md".into()),
        }
        Ok(())
    }

    fn devices(&mut self) -> Outcome<&[Device]> {
        if self.devices.is_empty() {
            let driver = Driver::load()?;
            driver.init()?;
            self.devices = driver.devices()?;
        }
        Ok(&self.devices)
    }

    fn open(&mut self, ordinal: i32) -> Outcome {
        self.devices()?;
        self.works.push(Work::in_primary_context(ordinal)?);
        say!("opened {}", self.devices[ordinal as usize].uuid()?);
        Ok(())
    }

    fn works(&mut self) -> Outcome<Vec<Work>> {
        if self.works.is_empty() {
            self.devices()?;
            self.works.push(Work::in_primary_context(0)?);
        }
        Ok(self.works.clone())
    }

    fn each(&mut self, done: &str, action: impl Fn(Work) -> mps_shim_probe::Result<()>) -> Outcome {
        self.works()?.into_iter().try_for_each(|work| action(work.enter()?))?;
        say!("{done}");
        Ok(())
    }

    fn end_contexts(&mut self, done: &str, end: fn(Work) -> mps_shim_probe::Result<()>) -> Outcome {
        self.each(done, end).map(|()| self.works.clear())
    }

    /// Carries on after the fault, as a workload that swallows errors does.
    fn provoke(&mut self, launch: fn(Work) -> mps_shim_probe::Result<()>) -> Outcome {
        let work = self.works()?[0];
        launch(work)?;
        say!("faulted: {}", work.synchronize().err().ok_or("the kernel did not fault")?);
        Ok(())
    }
}
