//! One directory with everything that scenarios run, readable by every user.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

/// Cargo's targets, and their places in the stage.
const CONTENTS: [(&str, &str); 7] = [
    ("mps-shim", "mps-shim"),
    ("mps-shim-nomad", "plugins/mps-shim-nomad"),
    ("tenant", "tenant"),
    ("card-reader", "card-reader"),
    ("nvidia-tools", "bin/nvidia-cuda-mps-control"),
    ("mps_shim_sim_driver", "lib/libcuda.so.1"),
    ("mps_shim_sim_nvml", "lib/libnvidia-ml.so.1"),
];

pub struct Stage(PathBuf);

/// The directory in `MPS_SHIM_TEST_STAGE`, or else a fresh build of the workspace.
pub fn stage() -> &'static Stage {
    static STAGE: LazyLock<Stage> = LazyLock::new(|| {
        Stage(match env::var_os("MPS_SHIM_TEST_STAGE").filter(|path| !path.is_empty()) {
            Some(path) => fs::canonicalize(path).expect("MPS_SHIM_TEST_STAGE names a directory"),
            None => assemble(&build()).expect("the built files can be staged"),
        })
    });
    &STAGE
}

impl Stage {
    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn shim(&self) -> PathBuf {
        self.0.join("mps-shim")
    }

    pub fn tenant(&self) -> PathBuf {
        self.0.join("tenant")
    }

    /// For Nomad's `plugin_dir`.
    pub fn plugins(&self) -> PathBuf {
        self.0.join("plugins")
    }

    /// The simulated `nvidia-cuda-mps-control` and `nvidia-smi`, for `PATH`.
    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// The simulated `libcuda.so.1` and `libnvidia-ml.so.1`, for `LD_LIBRARY_PATH`.
    pub fn lib(&self) -> PathBuf {
        self.0.join("lib")
    }

    /// Writes a `libcuda.so.1` into `directory` that exports only the calls that `keep` accepts.
    pub fn write_reduced_driver(&self, directory: &Path, keep: impl Fn(&str) -> bool) {
        let mut library = fs::read(self.lib().join("libcuda.so.1")).expect("a simulated driver");
        for text in library.split_mut(|&byte| byte == 0) {
            if matches!(text, [b'c', b'u', b'A'..=b'Z', ..])
                && text.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
                && !keep(&String::from_utf8_lossy(text))
            {
                text[0] = b'_';
            }
        }
        fs::create_dir_all(directory).expect("a directory for the driver");
        fs::write(directory.join("libcuda.so.1"), library).expect("room for the driver");
    }
}

/// Gives each target's file, by the target's name.
fn build() -> HashMap<String, PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--quiet", "--workspace", "--lib", "--bins", "--examples"])
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .expect("cargo runs; without it, set MPS_SHIM_TEST_STAGE");
    assert!(output.status.success(), "the workspace does not build");
    let artifact = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        let file = message["executable"].as_str().or(message["filenames"][0].as_str())?;
        Some((message["target"]["name"].as_str()?.into(), file.into()))
    };
    String::from_utf8_lossy(&output.stdout).lines().filter_map(artifact).collect()
}

/// Other users may be unable to enter the checkout, so `target/debug/stage` is only a link.
fn assemble(built: &HashMap<String, PathBuf>) -> io::Result<PathBuf> {
    let link = built["mps-shim"].with_file_name("stage");
    let lock = File::create(link.with_extension("lock"))?;
    lock.lock()?;
    if !link.is_dir() {
        let _ = fs::remove_file(&link);
        symlink(tempfile::Builder::new().prefix("mps-shim-stage-").tempdir()?.keep(), &link)?;
    }
    let root = fs::canonicalize(link)?;
    for directory in [root.clone(), root.join("bin"), root.join("lib"), root.join("plugins")] {
        fs::create_dir_all(&directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    for (target, place) in CONTENTS {
        refresh(&built[target], &root.join(place))?;
    }
    let smi = root.join("bin/nvidia-smi");
    if !smi.exists() {
        symlink("nvidia-cuda-mps-control", smi)?;
    }
    Ok(root)
}

/// Replaces the copy by a rename, since another test binary may be running it.
fn refresh(source: &Path, copy: &Path) -> io::Result<()> {
    let modified = fs::metadata(source)?.modified()?;
    if fs::metadata(copy).and_then(|found| found.modified()).ok() == Some(modified) {
        return Ok(());
    }
    let draft = copy.with_extension("draft");
    fs::copy(source, &draft)?;
    File::open(&draft)?.set_modified(modified)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    fs::rename(draft, copy)
}
