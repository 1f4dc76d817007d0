//! Who uses the machine's GPUs. Each server, and each process outside MPS, keeps a locked directory
//! with a record in it, which can be read while its owner is stopped.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::machine::{self, Gpu, MAX_GPUS, MEMORY_MIB};

const PREFIX: &str = "user-";
const RECORD: &str = "record.json";
pub const SERVER: &str = "nvidia-cuda-mps-server";
pub const SERVER_MIB: u64 = 70;
const CONTEXT_MIB: u64 = 514;
const FIRST_DRIVER_WITH_RECOVERY_ACTION: u32 = 570;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub owner: User,
    pub clients: Vec<User>,
    /// Dead clients, whose memory stays while any process holds their UVM files.
    pub lingering: Vec<User>,
    pub faulted: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct User {
    pub pid: i32,
    pub program: String,
    pub gpus: Vec<Gpu>,
    /// By the GPU's index. Only large allocations under MPS are counted.
    pub allocated_mib: [u64; MAX_GPUS],
}

impl User {
    pub fn used_mib(&self, gpu: Gpu) -> u64 {
        let size = if self.program == SERVER { SERVER_MIB } else { CONTEXT_MIB };
        if self.gpus.contains(&gpu) { size + self.allocated_mib[gpu.0] } else { 0 }
    }
}

/// What a scenario has written to the file `NAME`, to change the machine while programs run.
pub fn machine_condition(name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(root().join(name)).ok()?).trim().into())
}

/// The same for one GPU, whose file is `NAME-INDEX`.
pub fn condition(gpu: Gpu, name: &str) -> Option<String> {
    machine_condition(&format!("{name}-{}", gpu.0))
}

pub fn is_lost(gpu: Gpu) -> bool {
    condition(gpu, "lost").is_some()
}

pub fn wait_while_hanging(gpu: Gpu) {
    while condition(gpu, "hang").is_some() {
        thread::sleep(Duration::from_millis(20));
    }
}

/// None if the driver is too old to say.
pub fn recovery_action(gpu: Gpu) -> Option<String> {
    (machine::driver_major() >= FIRST_DRIVER_WITH_RECOVERY_ACTION)
        .then(|| condition(gpu, "recovery-action").unwrap_or_else(|| "None".into()))
}

pub fn minor(gpu: Gpu) -> u32 {
    condition(gpu, "minor").and_then(|number| number.parse().ok()).unwrap_or(gpu.0 as u32)
}

/// Opens the file that stands for `/dev/nvidiaN`, for writing as the driver's libraries do. None if
/// there is no such file, because this process cannot write to the simulator's directory.
pub fn open_card(gpu: Gpu) -> Option<io::Result<File>> {
    let path = make_root().ok()?.join(format!("nvidia{}", minor(gpu)));
    if let Ok(new) = File::create_new(&path) {
        return Some(new.set_permissions(Permissions::from_mode(0o666)).map(|()| new));
    }
    path.exists().then(|| File::options().read(true).write(true).open(&path))
}

pub fn compute_mode(gpu: Gpu) -> String {
    condition(gpu, "compute-mode").unwrap_or_else(|| "Default".into())
}

pub fn used_mib(gpu: Gpu) -> u64 {
    let taken = condition(gpu, "taken-mib").and_then(|size| size.parse().ok()).unwrap_or(0);
    let users =
        living().flat_map(|it| it.clients.into_iter().chain(it.lingering).chain([it.owner]));
    MEMORY_MIB.min(taken + users.map(|user| user.used_mib(gpu)).sum::<u64>())
}

/// The default is writable in a container with a read-only root.
fn root() -> PathBuf {
    machine::setting("MPS_SIM_DIRECTORY").unwrap_or_else(|| "/dev/shm/mps-sim".into())
}

fn make_root() -> io::Result<PathBuf> {
    let root = root();
    if fs::create_dir(&root).is_ok() {
        fs::set_permissions(&root, Permissions::from_mode(0o1777))?;
    }
    Ok(root)
}

pub struct Entry {
    directory: TempDir,
    _lock: File,
}

impl Entry {
    pub fn claim() -> io::Result<Self> {
        let root = make_root()?;
        for abandoned in published().filter(|directory| !is_held(directory)) {
            let _ = fs::remove_dir_all(abandoned);
        }
        let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(root)?;
        let lock = File::open(directory.path())?;
        lock.lock()?;
        let entry = Self { directory, _lock: lock };
        entry.publish(&Record::default()).map(|()| entry)
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn publish(&self, record: &Record) -> io::Result<()> {
        let draft = self.path().join("draft");
        fs::write(&draft, serde_json::to_vec(record)?)?;
        fs::rename(draft, self.path().join(RECORD))
    }
}

pub fn read(directory: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(directory.join(RECORD)).ok()?).ok()
}

pub fn living() -> impl Iterator<Item = Record> {
    published().filter(|directory| is_held(directory)).filter_map(|directory| read(&directory))
}

/// The servers, their clients and the processes outside MPS.
pub fn users() -> impl Iterator<Item = User> {
    living().flat_map(|record| [record.owner].into_iter().chain(record.clients))
}

/// A directory gets its record only once it is locked, so a new one never looks abandoned.
fn published() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(root()).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
        .map(|entry| entry.path())
        .filter(|directory| directory.join(RECORD).exists())
}

fn is_held(directory: &Path) -> bool {
    File::open(directory).is_ok_and(|directory| directory.try_lock_shared().is_err())
}
