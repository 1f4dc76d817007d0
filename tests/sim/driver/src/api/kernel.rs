//! Modules and launches. A kernel is known by its entry's name.

use std::ffi::{CStr, c_char, c_uint, c_void};

use mps_shim_sim::code::{self, Result};
use mps_shim_sim::meeting::Meeting;

use super::{Out, destroy, owner, stream_owner};
use crate::current;
use crate::queue::{HostFunction, Task};
use crate::state::{Function, Handle, Object, State};

/// # Safety
/// `text` ends in NUL.
unsafe fn read_text(text: *const c_char) -> String {
    // SAFETY: the caller says so.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// # Safety
/// `parameters` are those that the function's PTX declares.
unsafe fn task(state: &State, function: Handle, parameters: *const *const u64) -> Result<Task> {
    Ok(match state.objects.get(&function) {
        Some(Object::Function(Function::Instant)) => Task::Kernel(0, 0),
        Some(Object::Function(Function::Assert)) => Task::Assert,
        Some(Object::Function(Function::Spin)) => {
            // SAFETY: the spin kernel takes two 64-bit numbers.
            let (target, length) = unsafe { (**parameters, **parameters.add(1)) };
            if state.is_allocated(target) {
                Task::Kernel(length, target)
            } else {
                Task::IllegalAccess
            }
        }
        Some(Object::Function(Function::Meet)) => {
            // SAFETY: the meeting kernel takes four 64-bit numbers.
            let [address, rank, ranks, round] =
                [0, 1, 2, 3].map(|it| unsafe { **parameters.add(it) });
            match state.shared_at(address) {
                Some((_, offset)) => Task::Meet(Meeting { offset, ranks, round }, address, rank),
                None => Task::IllegalAccess,
            }
        }
        _ => return Err(code::INVALID_HANDLE),
    })
}

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        // SAFETY: the driver API requires that PTX ends in NUL.
        let ptx = unsafe { read_text(image) };
        module.set(current::context()?.when_idle(|state| state.add(Object::Module(ptx.clone())))?)
    }

    fn cuModuleUnload(module: Handle) {
        destroy(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the driver API requires that the name ends in NUL.
        let name = unsafe { read_text(name) };
        let kind = match name.as_str() {
            "mps_shim_spin" => Function::Spin,
            "mps_shim_meet" => Function::Meet,
            "mps_shim_assert" => Function::Assert,
            _ => Function::Instant,
        };
        owner(module)?.locked(|state| match state.objects.get(&module) {
            Some(Object::Module(ptx)) if ptx.contains(&format!(".entry {name}(")) => {
                function.set(state.add(Object::Function(kind)))
            }
            Some(Object::Module(_)) => Err(code::NOT_FOUND),
            _ => Err(code::INVALID_HANDLE),
        })
    }

    fn cuLaunchKernel(
        function: Handle,
        _grid_x: c_uint, _grid_y: c_uint, _grid_z: c_uint,
        _block_x: c_uint, _block_y: c_uint, _block_z: c_uint,
        _shared_bytes: c_uint, stream: Handle,
        parameters: *const *const u64, _extra: *const c_void,
    ) {
        let context = stream_owner(stream)?;
        // SAFETY: the driver API requires the parameters that the function declares.
        let task = context.locked(|state| unsafe { task(state, function, parameters) })?;
        context.launch(stream, &[task])
    }

    fn cuLaunchHostFunc(stream: Handle, function: Option<HostFunction>, data: usize) {
        let task = Task::Callback(function.ok_or(code::INVALID_VALUE)?, data);
        stream_owner(stream)?.launch(stream, &[task])
    }
}
