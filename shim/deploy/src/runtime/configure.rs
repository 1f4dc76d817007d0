//! The setting by which each engine knows the runtime.

use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::ValueEnum;
use serde_json::{Map, Value, json};

use crate::note;

/// The name of the link to the binary.
pub const PROGRAM: &str = "mps-shim-runtime";

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    Docker,
    Podman,
    Containerd,
    Crio,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {0:?} ({1}); run as root, or name another file with --file")]
    File(PathBuf, io::Error),
    #[error("cannot make the link {0:?} ({1}); run as root")]
    Link(PathBuf, io::Error),
    #[error("{0:?} is left as it is, because {1}")]
    Content(PathBuf, String),
}

impl Engine {
    pub fn usual_file(self) -> PathBuf {
        PathBuf::from(match self {
            Self::Docker => "/etc/docker/daemon.json",
            Self::Podman => "/etc/containers/containers.conf.d/mps-shim.conf",
            Self::Containerd => "/etc/containerd/config.toml",
            Self::Crio => "/etc/crio/crio.conf.d/90-mps-shim.conf",
        })
    }

    /// The whole file, with the runtime added to what it has.
    pub fn merged(self, file: &Path) -> Result<String, Error> {
        let old = match fs::read_to_string(file) {
            Err(why) if why.kind() == ErrorKind::NotFound => String::new(),
            read => read.map_err(|why| Error::File(file.into(), why))?,
        };
        // JSON's strings are TOML's too.
        let path = json!(link()?.to_string_lossy());
        let merged = match self {
            Self::Docker => docker(&old, path),
            _ if old.contains(&path.to_string()) => Ok(old),
            _ if old.contains(PROGRAM) => {
                Err(format!("it names another {PROGRAM}; remove that entry"))
            }
            Self::Podman => Ok(podman(old, &path)),
            Self::Containerd => containerd(old, &path),
            Self::Crio => Ok(format!(
                "{old}\n[crio.runtime.runtimes.mps-shim]\nruntime_path = {path}\nruntime_type = \"oci\"\n"
            )),
        };
        merged.map_err(|why| Error::Content(file.into(), why))
    }

    pub fn write(self, file: &Path) -> Result<(), Error> {
        let (text, link) = (self.merged(file)?, link()?);
        // `cargo install` makes none.
        if !link.exists() {
            let made = env::current_exe().and_then(|binary| symlink(binary, &link));
            made.map_err(|why| Error::Link(link, why))?;
        }
        replace(file, &text).map_err(|why| Error::File(file.into(), why))?;
        let next = match self {
            Self::Docker => "; now run `systemctl reload docker`",
            Self::Podman => "",
            Self::Containerd => "; now run `systemctl restart containerd`",
            Self::Crio => "; now run `systemctl restart crio`",
        };
        note(format_args!("{file:?} has the runtime `mps-shim`{next}"));
        Ok(())
    }
}

fn link() -> Result<PathBuf, Error> {
    let binary = env::current_exe().map_err(|why| Error::Link(PROGRAM.into(), why))?;
    Ok(binary.with_file_name(PROGRAM))
}

/// By a rename, so that the engine never finds half a file.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let draft = file.with_added_extension("mps-shim-draft");
    fs::create_dir_all(file.parent().unwrap_or(&file))?;
    if file.exists() {
        // For its mode: it may hold passwords.
        fs::copy(&file, &draft)?;
    }
    fs::write(&draft, text)?;
    fs::rename(draft, file)
}

fn docker(old: &str, path: Value) -> Result<String, String> {
    let mut settings: Map<_, _> =
        serde_json::from_str(if old.trim().is_empty() { "{}" } else { old })
            .map_err(|why| format!("it is no JSON object ({why}); mend it first"))?;
    let runtimes = settings.entry("runtimes").or_insert(json!({})).as_object_mut();
    let runtimes = runtimes.ok_or("its `runtimes` is no object; mend it first")?;
    runtimes.insert("mps-shim".into(), json!({ "path": path }));
    Ok(format!("{:#}\n", Value::Object(settings)))
}

fn podman(old: String, path: &Value) -> String {
    const TABLE: &str = "[engine.runtimes]";
    let mut lines: Vec<_> = old
        .lines()
        .chain((!old.lines().any(|line| line.trim() == TABLE)).then_some(TABLE))
        .collect();
    let entry = format!("mps-shim = [{path}]");
    lines.insert(lines.iter().take_while(|line| line.trim() != TABLE).count() + 1, &entry);
    lines.join("\n") + "\n"
}

fn containerd(mut text: String, path: &Value) -> Result<String, String> {
    if text.trim().is_empty() {
        text = "version = 2\n".into();
    }
    let lines: Vec<_> = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().replace([' ', '\t'], ""))
        .collect();
    let plugin = match lines.iter().find_map(|line| line.strip_prefix("version=")) {
        None | Some("1") => {
            return Err("it is of version 1; start from `containerd config default`".into());
        }
        Some("2") => "io.containerd.grpc.v1.cri",
        Some(_) => "io.containerd.cri.v1.runtime",
    };
    let table = format!("plugins.\"{plugin}\".containerd.runtimes");
    let kind = "runtime_type = \"io.containerd.runc.v2\"";
    // A list of runtimes takes the place of the built-in one.
    if !lines.iter().any(|line| line.contains(".containerd.runtimes.")) {
        text += &format!("\n[{table}.runc]\n  {kind}\n");
    }
    let uses_systemd = lines.iter().any(|line| line == "SystemdCgroup=true");
    Ok(format!(
        "{text}\n[{table}.mps-shim]\n  {kind}\n  \
         container_annotations = [\"io.kubernetes.pod.terminationGracePeriod\"]\n\
         [{table}.mps-shim.options]\n  BinaryName = {path}\n  SystemdCgroup = {uses_systemd}\n"
    ))
}
