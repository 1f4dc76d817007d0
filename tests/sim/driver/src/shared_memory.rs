//! Device memory that processes share, which is the only kind with contents.
//!
//! A spin kernel keeps writing the GPU's clock until it ends. So its word of the file holds when
//! the last one ends, and a reader works out the rest, even after the writer's death.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::process;

use mps_shim_sim::clock::{self, Nanos};

/// A GPU's clock is not the host's, and moves in steps.
const CLOCK_AHEAD: Nanos = 1_700_000_000_000_000_000;
const CLOCK_STEP: Nanos = 1024;
/// Tells a spin kernel's word from one that holds a plain number.
const IS_TIME: u64 = 1 << 63;

/// The file's name, padded with NULs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle([u8; 64]);

impl IpcHandle {
    fn path(self) -> PathBuf {
        format!("/dev/shm/mps-sim-{}", String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
            .into()
    }
}

pub struct SharedMemory {
    pub handle: IpcHandle,
    pub bytes: u64,
    pub file: File,
    is_exported: bool,
}

impl SharedMemory {
    pub fn export(bytes: u64) -> io::Result<Self> {
        let (mut handle, name) =
            (IpcHandle([0; 64]), format!("{}-{}", process::id(), clock::now()));
        handle.0[..name.len()].copy_from_slice(name.as_bytes());
        let file = File::create_new(handle.path())?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.set_len(bytes)?;
        Ok(Self { handle, bytes, file, is_exported: true })
    }

    pub fn import(handle: IpcHandle) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(handle.path())?;
        Ok(Self { handle, bytes: file.metadata()?.len(), file, is_exported: false })
    }

    pub fn stamp_until(&self, offset: u64, end: Nanos) {
        let _ = self.file.write_all_at(&(end | IS_TIME).to_ne_bytes(), offset);
    }

    pub fn read(&self, offset: u64) -> io::Result<u64> {
        let mut word = [0; 8];
        self.file.read_exact_at(&mut word, offset)?;
        let word = u64::from_ne_bytes(word);
        let time = (word & !IS_TIME).min(clock::now());
        Ok(if word & IS_TIME == 0 { word } else { CLOCK_AHEAD + time - time % CLOCK_STEP })
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if self.is_exported {
            let _ = fs::remove_file(self.handle.path());
        }
    }
}
