//! `runtime configure`, judged by each engine's own parser where that can be had.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::Command;

use mps_shim_tests::{Finished, Spawn, needs_root, stage};
use tempfile::TempDir;

use super::node::Engines;
use crate::engine::{has, succeed};

const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri".containerd"#;

/// A host's `/etc`, with a copy of the binary so that its link goes there.
struct Etc(TempDir, Engines);

impl Etc {
    fn new(engines: Engines) -> Self {
        let etc = Self(TempDir::new().unwrap(), engines);
        succeed(Command::new("cp").arg(stage().shim()).arg(etc.0.path()));
        etc
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, text: &str) {
        fs::create_dir_all(self.file(name).parent().unwrap()).unwrap();
        fs::write(self.file(name), text).unwrap();
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new("env");
        command.args(words.split(' ')).env("PATH", self.1.path()).current_dir(self.0.path());
        command
    }

    fn configure(&self, words: &str) -> Finished {
        self.command(&format!("./mps-shim runtime configure {words}")).finish()
    }

    /// Gives the new text, which is what it prints without `--write`, and which a second run leaves alone.
    #[track_caller]
    fn write(&self, engine: &str, name: &str) -> String {
        let read = || fs::read_to_string(self.file(name)).unwrap_or_default();
        let printed = self.configure(&format!("{engine} --file {name}")).stdout;
        for _ in 0..2 {
            let done = self.configure(&format!("{engine} --file {name} --write"));
            assert!(
                done.status == 0 && read().trim_end() == printed.trim_end(),
                "{done:?}\n{}",
                read()
            );
        }
        printed
    }

    #[track_caller]
    fn assert_refused(&self, engine: &str, name: &str, cause: &str) {
        let old = fs::read(self.file(name)).ok();
        let refused = self.configure(&format!("{engine} --file {name} --write"));
        assert!(refused.status == 125 && refused.stderr.contains(cause), "{refused:?}");
        assert_eq!(fs::read(self.file(name)).ok(), old);
    }

    /// What containerd would use for the runtime.
    fn handler_in_force(&self) -> String {
        let dump = succeed(&mut self.command("containerd --config config.toml config dump"));
        assert!(dump.contains("runtimes.runc]"), "{dump}");
        let options = dump.split_once("runtimes.mps-shim.options]").map_or("", |it| it.1);
        options.split('[').next().unwrap().into()
    }
}

#[test]
fn docker_s_file_keeps_every_other_byte() {
    if !Engines::Current.are_here() {
        return;
    }
    let etc = Etc::new(Engines::Current);
    for (old, kept) in [
        ("", ""),
        ("{}", ""),
        (r#"{"runtimes": null}"#, r#"{"runtimes": "#),
        (
            "\u{feff}{\r\n\t\"mtu\": 1400,\r\n\t\"debug\": true\r\n}\r\n",
            "\r\n\t\"mtu\": 1400,\r\n\t\"debug\": true\r\n}\r\n",
        ),
        (
            r#"{"runtimes": {"nvidia": {"path": "/n"}}, "debug":true}"#,
            r#""nvidia": {"path": "/n"}}, "debug":true}"#,
        ),
        (
            r#"{"runtimes": {"mps-shim": {"runtimeArgs": ["--debug"], "path": "/old"}}}"#,
            r#"["--debug"]"#,
        ),
    ] {
        etc.put("daemon.json", old);
        let new = etc.write("docker", "daemon.json");
        assert!(
            new.contains(kept) && new.contains("/mps-shim-runtime\"") && !new.contains("/old"),
            "{new}"
        );
        succeed(&mut etc.command("dockerd --validate --config-file daemon.json"));
    }
    for old in ["{,}", "[]", r#"{"runtimes": []}"#, "{} // comment"] {
        etc.put("daemon.json", old);
        etc.assert_refused("docker", "daemon.json", "no JSON object");
    }
}

#[test]
fn a_file_keeps_its_owner_and_mode_and_a_link_stays_a_link() {
    needs_root!();
    let etc = Etc::new(Engines::Installed);
    etc.put("real/daemon.json", "{}");
    chown(etc.file("real/daemon.json"), Some(12), Some(34)).unwrap();
    fs::set_permissions(etc.file("real/daemon.json"), Permissions::from_mode(0o640)).unwrap();
    symlink("real/daemon.json", etc.file("daemon.json")).unwrap();
    etc.write("docker", "daemon.json");
    let found = fs::metadata(etc.file("daemon.json")).unwrap();
    assert_eq!((found.uid(), found.gid(), found.mode() & 0o777), (12, 34, 0o640));
    assert!(etc.file("daemon.json").is_symlink());
    assert_eq!(fs::read_dir(etc.file("real")).unwrap().count(), 1);
}

#[test]
fn podman_reads_its_file_however_the_table_was_written() {
    if !has(&["podman --version"]) {
        return;
    }
    let etc = Etc::new(Engines::Installed);
    for old in [
        "# mps-shim-runtime goes here\n",
        "[engine.runtimes] # ours\ncrun = ['/c']\n",
        "[ engine . \"runtimes\" ]\r\ncrun = ['/c'] # ours\r\n",
        "[engine]\nruntimes.crun = ['/c']\n",
        "[engine]\nruntimes = { crun = ['/c'] }\n",
        "\u{feff}[engine]\n#[engine.runtimes]\n[network]",
    ] {
        etc.put("containers.conf", old);
        let new = etc.write("podman", "containers.conf");
        let comments = old.lines().filter_map(|line| Some(line.split_once('#')?.1));
        assert!(comments.chain(["mps-shim = [\"/"]).all(|it| new.contains(it)), "{new}");
        assert_eq!(new.contains("\r\n"), old.contains("\r\n"));
        succeed(etc.command("podman --version").env("CONTAINERS_CONF", "containers.conf"));
    }
    etc.assert_refused("podman", "containers.conf.d/ours.toml", "end in .conf");
    etc.put("containers.conf.d/z.conf", "engine.runtimes.mps-shim = ['/other']");
    etc.assert_refused("podman", "containers.conf.d/ours.conf", "another program");
    etc.put("broken", "[engine]\n[engine]");
    etc.assert_refused("podman", "broken", "no valid TOML");
}

#[test]
fn containerd_has_the_runtime_in_force_beside_the_toolkit_s_drop_in() {
    let all = [Engines::Installed, Engines::Trixie, Engines::Current];
    for engines in all.into_iter().filter(|it| it.are_here()) {
        let etc = Etc::new(engines);
        etc.write("containerd", "config.toml");
        assert!(etc.handler_in_force().contains("SystemdCgroup = false"));

        let default = succeed(&mut etc.command("containerd config default"));
        etc.put("config.toml", &default);
        let new = etc.write("containerd", "config.toml");
        assert!(etc.handler_in_force().contains("mps-shim-runtime"));
        let mut lines = new.lines();
        assert!(default.lines().all(|old| lines.any(|new| new == old)), "{new}");

        let imports =
            format!("imports = [{:?}, {:?}]", etc.file("conf.d/*.toml"), etc.file("extra/*.toml"));
        etc.put("config.toml", &format!("version = 3\n{imports}"));
        let runc = format!(
            "[{CRI}.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\noptions.SystemdCgroup = true"
        );
        etc.put("conf.d/99-nvidia.toml", &format!("version = 2\n{runc}"));
        etc.assert_refused("containerd", "config.toml", "99-nvidia.toml");
        etc.put("config.toml", &format!("version = 2 # ours\n{imports}"));
        if succeed(&mut etc.command("containerd --version")).contains("containerd/v2") {
            etc.write("containerd", "config.toml");
        } else {
            etc.assert_refused("containerd", "config.toml", "99-nvidia.toml");
            etc.assert_refused("containerd", "conf.d/50-ours.toml", "99-nvidia.toml");
            etc.assert_refused("containerd", "extra/ours.toml", "99-nvidia.toml");
            etc.write("containerd", "conf.d/99-nvidia.toml");
        }
        let handler = etc.handler_in_force();
        assert!(
            handler.contains("mps-shim-runtime") && handler.contains("SystemdCgroup = true"),
            "{engines:?}"
        );
        etc.assert_refused("containerd", "conf.d/ours.conf", "does not import it");
    }
}

#[test]
fn a_file_that_containerd_would_not_go_by_is_left_alone() {
    let etc = Etc::new(Engines::Installed);
    let generated =
        "# File generated by k3s. DO NOT EDIT. Use config.toml.tmpl instead.\nversion = 2\n";
    for (name, old, cause) in [
        ("config.toml", "debug = true", "version 1"),
        (
            "config.toml",
            "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']",
            "disables the CRI",
        ),
        ("config.toml", "version = 2\nplugins = 1", "is no table"),
        ("config.toml", generated, "config.toml.tmpl"),
        ("config.toml.tmpl", "{{ template \"base\" . }}\n", "template of k3s's"),
    ] {
        etc.put(name, old);
        etc.assert_refused("containerd", name, cause);
    }
    assert!(!etc.file("mps-shim-runtime").exists());
    let template = etc.configure("containerd --file config-v3.toml.tmpl").stdout;
    assert!(
        template.starts_with("{{ template")
            && template.contains("cri.v1.runtime\".containerd.runtimes.mps-shim]")
    );
}

/// CRI-O cannot be had here.
#[test]
fn cri_o_s_handler_gets_the_monitor_of_the_default_one() {
    let etc = Etc::new(Engines::Installed);
    let handlers = "[crio.runtime]\ndefault_runtime = 'crun'\n\
        runtimes.kata.monitor_path = '/kata'\nruntimes.crun.monitor_path = '/usr/libexec/crio/conmon'";
    etc.put("crio.conf.d/10-crio.conf", handlers);
    let new = etc.write("crio", "crio.conf.d/90-mps-shim.conf");
    assert!(new.contains("monitor_path = \"/usr/libexec/crio/conmon\""), "{new}");

    let without_monitor = new.lines().filter(|it| !it.contains("monitor_path")).collect::<Vec<_>>();
    etc.put("crio.conf.d/90-mps-shim.conf", &without_monitor.join("\n"));
    assert_eq!(etc.write("crio", "crio.conf.d/90-mps-shim.conf"), new);
    etc.put("crio.conf.d/99-other", "crio.runtime.runtimes.mps-shim.runtime_path = '/other'");
    etc.assert_refused("crio", "crio.conf.d/90-mps-shim.conf", "another program");
}
