//! What lives in one context.

use std::collections::BTreeMap;

use mps_shim_sim::clock::Nanos;
use mps_shim_sim::code::{self, Code, Result};

use crate::capture::Capture;
use crate::queue::{Queue, Task};
use crate::shared_memory::SharedMemory;

/// An object's handle has its context's id in the upper bits, so a stale one is recognised.
pub type Handle = usize;

const ID_SHIFT: u32 = 40;
pub const DEFAULT_STREAM: Handle = 0;
pub const MODULE_MIB: u64 = 2;

pub fn first_handle(context_id: usize) -> Handle {
    context_id << ID_SHIFT
}

pub fn context_id(object: Handle) -> usize {
    object >> ID_SHIFT
}

/// For some streams, how many of their tasks must have finished.
pub type Mark = Vec<(Handle, u64)>;

#[derive(Clone, Copy)]
pub enum Function {
    Spin,
    Meet,
    Assert,
    Instant,
}

pub enum Object {
    Event(Mark),
    Module(String),
    Function(Function),
    Graph(Vec<Task>),
}

#[derive(Default)]
pub struct Stream {
    pub queue: Queue,
    pub capture: Option<Capture>,
}

#[derive(Default)]
pub struct State {
    pub streams: BTreeMap<Handle, Stream>,
    pub objects: BTreeMap<Handle, Object>,
    /// Sizes in bytes, by address.
    pub allocations: BTreeMap<u64, u64>,
    /// Exported allocations and imported ones, by address.
    pub shared: BTreeMap<u64, SharedMemory>,
    /// A fault that stays in this context, and when it strikes.
    pub own_fault: Option<(Nanos, Code)>,
    pub has_callback_thread: bool,
    pub has_meeting_thread: bool,
    pub closed: bool,
    own_mib: u64,
    last_handle: Handle,
}

impl State {
    pub fn new(context_id: usize, own_mib: u64) -> Self {
        let streams = [(DEFAULT_STREAM, Stream::default())].into();
        Self { streams, own_mib, last_handle: first_handle(context_id), ..Self::default() }
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn add(&mut self, object: Object) -> Handle {
        let handle = self.new_handle();
        self.objects.insert(handle, object);
        handle
    }

    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).ok_or(code::INVALID_HANDLE)
    }

    pub fn event(&mut self, handle: Handle) -> Result<&mut Mark> {
        match self.objects.get_mut(&handle) {
            Some(Object::Event(mark)) => Ok(mark),
            _ => Err(code::INVALID_HANDLE),
        }
    }

    pub fn graph(&self, handle: Handle) -> Result<Vec<Task>> {
        match self.objects.get(&handle) {
            Some(Object::Graph(tasks)) => Ok(tasks.clone()),
            _ => Err(code::INVALID_HANDLE),
        }
    }

    pub fn mark_all(&self) -> Mark {
        self.streams.iter().map(|(&handle, stream)| (handle, stream.queue.issued())).collect()
    }

    pub fn mark_stream(&mut self, handle: Handle) -> Result<Mark> {
        let stream = self.stream(handle)?;
        stream.capture.as_mut().map_or(Ok(()), Capture::ruin)?;
        Ok(vec![(handle, stream.queue.issued())])
    }

    pub fn has_reached(&self, mark: &Mark) -> bool {
        mark.iter().all(|(handle, count)| self.streams[handle].queue.finished() >= *count)
    }

    pub fn queued(&self) -> usize {
        self.streams.values().map(|stream| stream.queue.len()).sum()
    }

    /// When time alone next changes something.
    pub fn next_change(&self) -> Option<Nanos> {
        let ends = self.streams.values().filter_map(|stream| stream.queue.next_end());
        ends.chain(self.own_fault.map(|(time, _)| time)).min()
    }

    pub fn is_allocated(&self, address: u64) -> bool {
        let below = self.allocations.range(..=address).next_back();
        below.is_some_and(|(start, size)| address - start < *size)
            || self.shared_at(address).is_some()
    }

    /// With the address's offset in it.
    pub fn shared_at(&self, address: u64) -> Option<(&SharedMemory, u64)> {
        let (start, memory) = self.shared.range(..=address).next_back()?;
        (address - start < memory.bytes).then_some((memory, address - start))
    }

    pub fn used_mib(&self) -> u64 {
        let modules = self.objects.values().filter(|object| matches!(object, Object::Module(_)));
        let allocated: u64 = self.allocations.values().map(|&size| rounded_mib(size)).sum();
        self.own_mib + MODULE_MIB * modules.count() as u64 + allocated
    }
}

/// Device memory comes in pages of 2 MiB.
pub fn rounded_mib(bytes: u64) -> u64 {
    bytes.div_ceil(2 << 20) * 2
}
