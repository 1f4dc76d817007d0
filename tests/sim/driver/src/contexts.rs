//! A process's contexts: making, finding and ending them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use mps_shim_sim::code::{self, Result};
use mps_shim_sim::machine::{Gpu, MAX_GPUS, MEMORY_MIB};
use mps_shim_sim::registry;

use crate::context::Context;
use crate::session::Session;
use crate::state::{self, Handle};

const CREATION_TIME: Duration = Duration::from_millis(110);
const RESERVED_MIB: u64 = 595;

#[derive(Default)]
pub struct Contexts {
    live: Mutex<Vec<Arc<Context>>>,
    /// For each GPU, the references to its primary context. Held while that is made or ended.
    references: [Mutex<usize>; MAX_GPUS],
    made: AtomicUsize,
}

/// The same across resets.
fn primary_handle(gpu: Gpu) -> Handle {
    0x1000 * (gpu.0 + 1)
}

impl Contexts {
    pub fn named(&self, handle: Handle) -> Result<Arc<Context>> {
        let missing = if handle == 0 { code::INVALID_CONTEXT } else { code::CONTEXT_DESTROYED };
        self.find(|context| context.handle == handle).ok_or(missing)
    }

    /// The context in which a stream, event, module, function or graph was made.
    pub fn owner_of(&self, object: Handle) -> Result<Arc<Context>> {
        match state::context_id(object) {
            0 => Err(code::INVALID_HANDLE),
            id => self.find(|context| context.id == id).ok_or(code::CONTEXT_DESTROYED),
        }
    }

    fn find(&self, is_wanted: impl Fn(&Context) -> bool) -> Option<Arc<Context>> {
        self.live.lock().unwrap().iter().find(|context| is_wanted(context)).cloned()
    }
}

impl Session {
    pub fn is_primary_active(&self, gpu: Gpu) -> bool {
        let _settled = self.contexts.references[gpu.0].lock().unwrap();
        self.contexts.named(primary_handle(gpu)).is_ok()
    }

    pub fn retain_primary(&'static self, gpu: Gpu) -> Result<Handle> {
        let mut references = self.contexts.references[gpu.0].lock().unwrap();
        let handle = primary_handle(gpu);
        if self.contexts.named(handle).is_err() {
            self.create_context(gpu, Some(handle))?;
        }
        *references += 1;
        Ok(handle)
    }

    pub fn release_primary(&self, gpu: Gpu) -> Result {
        let mut references = self.contexts.references[gpu.0].lock().unwrap();
        *references = references.checked_sub(1).ok_or(code::INVALID_CONTEXT)?;
        if *references == 0 {
            let _ = self.destroy_context(primary_handle(gpu));
        }
        Ok(())
    }

    /// The references stay, as they do in the real driver.
    pub fn reset_primary(&self, gpu: Gpu) {
        let _references = self.contexts.references[gpu.0].lock().unwrap();
        let _ = self.destroy_context(primary_handle(gpu));
    }

    pub fn create_context(&'static self, gpu: Gpu, handle: Option<Handle>) -> Result<Handle> {
        // Under MPS the server decides, since a container does not see the simulator's directory.
        if self.link().is_none() && registry::is_lost(gpu) {
            return Err(code::UNKNOWN);
        }
        // Fits the 58, 271 and 514 MiB measured with 8, 66 and 132 multiprocessors.
        let size = 29 + self.limits.multiprocessors() * 368 / 100;
        if size > self.free_mib(gpu) {
            return Err(code::OUT_OF_MEMORY);
        }
        let id = self.contexts.made.fetch_add(1, SeqCst) + 1;
        let handle = handle.unwrap_or(state::first_handle(id));
        let context = Context::open(self, gpu, id, handle, size)?;
        thread::sleep(CREATION_TIME);
        self.change_live(|live| live.push(Arc::new(context)));
        Ok(handle)
    }

    pub fn destroy_context(&self, handle: Handle) -> Result {
        self.contexts.named(handle)?.close();
        self.change_live(|live| live.retain(|context| context.handle != handle));
        Ok(())
    }

    /// Other processes' memory is not counted.
    pub fn free_mib(&self, gpu: Gpu) -> u64 {
        let live = self.contexts.live.lock().unwrap().clone();
        let own = live.iter().filter(|context| context.gpu == gpu);
        let used = own.map(|context| context.state().used_mib()).sum();
        let limit = self.limits.memory_mib[gpu.0].unwrap_or(u64::MAX);
        limit.min(MEMORY_MIB - RESERVED_MIB).saturating_sub(used)
    }

    fn change_live(&self, change: impl FnOnce(&mut Vec<Arc<Context>>)) {
        let mut live = self.contexts.live.lock().unwrap();
        change(&mut live);
        let is_used = |gpu: &Gpu| live.iter().any(|context| context.gpu == *gpu);
        self.publish(self.gpus.iter().copied().filter(is_used).collect());
    }
}
