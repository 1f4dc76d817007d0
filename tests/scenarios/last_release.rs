//! The last release, built from git's history.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use mps_shim_tests::stage;

use crate::engine::{has, repository};

/// A directory with its `mps-shim` and its `packaging/`. Without one the scenario is skipped, or
/// fails in CI.
pub fn last_release() -> Option<&'static Path> {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        // This tree comes first, so that the release can reuse its compiled dependencies.
        stage();
        // A build may take longer than the harness waits for a process.
        let mut script = Command::new(repository(".ci/last-release"));
        let built = script.stderr(Stdio::inherit()).output().unwrap();
        assert!(built.status.success(), "the last release does not build");
        String::from_utf8(built.stdout).unwrap().trim().into()
    });
    let check = format!("{:?} --check", repository(".ci/last-release"));
    has(&[&check]).then(|| BUILT.as_path())
}
