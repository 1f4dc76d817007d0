//! A container whose first process is systemd, with the simulated driver and no network.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use mps_shim_tests::{Spawn, eventually};
use serde_json::Value;

use crate::engine::{Image, docker, repository, succeed, unique_name};

pub const NEEDS: &[&str] = &["docker info", "test -x /lib/systemd/systemd", "dpkg-deb --version"];

/// systemd needs `SYS_ADMIN` for its own and its units' mounts. `/proc/sys` and `/sys` stay
/// read-only, and the container has no device and no right to load a module or set the clock.
const RIGHTS: &str = "--network none --cgroupns private --cap-add SYS_ADMIN --cap-add SYS_PTRACE \
    --security-opt apparmor=unconfined --sysctl net.ipv4.ip_unprivileged_port_start=1024 \
    --tmpfs /run --tmpfs /tmp";

/// What `packaging/release` puts around a binary, less the manual and the completions.
const PACK: &str = r#"install -D "$1" root/usr/bin/mps-shim
    install -D -m 644 -t root/usr/lib/systemd/system "$2/mps-shim.service"
    install -D -t root/DEBIAN "$2/debian/postinst"
    printf 'Version: 0\nArchitecture: all\n' | cat "$2/debian/control" - >root/DEBIAN/control
    dpkg-deb --root-owner-group -Znone --build root mps-shim.deb"#;

pub struct Machine {
    name: String,
    directory: &'static str,
    _image: Arc<(Image, Arc<Image>)>,
}

/// With the simulator's image that it is built on. Scenarios that run at the same time share it.
fn image() -> Arc<(Image, Arc<Image>)> {
    static SHARED: Mutex<Weak<(Image, Arc<Image>)>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    shared.upgrade().unwrap_or_else(|| {
        let (base, context) = (Image::simulator(), tempfile::tempdir().unwrap());
        let mut lay_out = Command::new(repository("tests/scenarios/systemd/lay-out"));
        succeed(lay_out.arg(context.path().join("root")));
        let dockerfile = format!("FROM {}\nCOPY root /\nENV PATH=/usr/bin:/bin", base.0);
        fs::write(context.path().join("Dockerfile"), dockerfile).unwrap();
        let image = Arc::new((Image::build(context.path(), ""), base));
        *shared = Arc::downgrade(&image);
        image
    })
}

impl Machine {
    pub fn boot() -> Self {
        let (name, image) = (unique_name(), image());
        let run = format!("run --detach --tty --name {name} {RIGHTS} {} /boot-systemd", image.0.0);
        let machine = Self { name, directory: "/run/mps-shim", _image: image };
        succeed(&mut docker(&run));
        eventually("systemd has started", || {
            machine.command("systemctl is-system-running").finish().status == 0
        });
        machine.shell("systemctl start systemd-journald");
        machine
    }

    /// Where tenants and the operator look for the daemon.
    pub fn with_directory(mut self, directory: &'static str) -> Self {
        self.directory = directory;
        self
    }

    pub fn command(&self, words: &str) -> Command {
        let Self { name, directory, .. } = self;
        let variables =
            format!("-e MPS_SHIM_DIRECTORY={directory} -e CUDA_MPS_PIPE_DIRECTORY={directory}/0");
        docker(&format!("exec {variables} {name} {words}"))
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        succeed(self.command("sh -c").arg(script))
    }

    /// Makes a package of this binary and the files in `packaging`, and installs it with dpkg.
    pub fn install(&self, binary: &Path, packaging: &Path) {
        let work = tempfile::tempdir().unwrap();
        let mut pack = Command::new("sh");
        succeed(pack.args(["-ec", PACK, "sh"]).args([binary, packaging]).current_dir(&work));
        let package = work.path().join("mps-shim.deb");
        succeed(docker("cp").arg(package).arg(format!("{}:/", self.name)));
        self.shell("dpkg --install /mps-shim.deb");
    }

    pub fn set_defaults(&self, text: &str) {
        succeed(self.command("sh -c").args([r#"echo "$0" >/etc/default/mps-shim"#, text]));
    }

    pub fn unit(&self, property: &str) -> String {
        self.shell(&format!("systemctl show --value --property {property} mps-shim"))
    }

    /// Nothing while no daemon answers.
    pub fn json(&self, verb: &str) -> Option<Value> {
        serde_json::from_str(&self.command(&format!("mps-shim {verb} --json")).finish().stdout).ok()
    }

    /// The first GPU in `ps`.
    #[track_caller]
    pub fn card_once(&self, what: &str, is_true: impl Fn(&Value) -> bool) -> Value {
        let mut card = None;
        eventually(what, || {
            card = self.json("ps").map(|mut listing| listing["gpus"][0].take());
            card.as_ref().is_some_and(&is_true)
        });
        card.unwrap()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // While a scenario fails, the harness prints the output of each process that it drops.
        if std::thread::panicking() {
            docker("logs").arg(&self.name).finish();
            self.command("journalctl --no-pager").finish();
            self.command("mps-shim ps").finish();
        }
        docker("rm --force").arg(&self.name).finish();
    }
}
