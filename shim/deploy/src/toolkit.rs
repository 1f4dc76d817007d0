//! How NVIDIA's container toolkit is set up on this host.

use std::path::{Path, PathBuf};
use std::{env, fs};

use toml_edit::DocumentMut;

use crate::tool;

pub const RUNTIME: &str = "nvidia-container-runtime";
const USUAL_KIND: &str = "nvidia.com/gpu";
/// The toolkit makes the CDI entries of this kind as they are asked for.
const GENERATED_KIND: &str = "runtime.nvidia.com/gpu";

#[derive(Default)]
pub struct Toolkit(DocumentMut);

impl Toolkit {
    pub fn installed() -> Self {
        tool::find(RUNTIME).map(|runtime| Self::behind(&runtime)).unwrap_or_default()
    }

    /// The GPU Operator keeps the settings beside its own copy of NVIDIA's runtime.
    pub fn behind(runtime: &Path) -> Self {
        let homes = [
            Some(runtime.with_file_name(".config")),
            env::var_os("XDG_CONFIG_HOME").map(PathBuf::from),
        ];
        let mut files = homes
            .into_iter()
            .flatten()
            .chain(["/etc".into()])
            .map(|it| it.join(RUNTIME).join("config.toml"));
        let text = files.find_map(|file| fs::read_to_string(file).ok());
        Self(text.and_then(|text| text.parse().ok()).unwrap_or_default())
    }

    fn setting(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().try_fold(self.0.get(RUNTIME)?, |item, key| item.get(key))?.as_str()
    }

    /// Whether the toolkit is in legacy mode. In its other modes, a container gets CUDA whatever
    /// `NVIDIA_DRIVER_CAPABILITIES` says.
    pub fn obeys_capabilities(&self) -> bool {
        self.setting(&["mode"]) == Some("legacy")
    }

    /// The value of `NVIDIA_VISIBLE_DEVICES` for these GPUs. In CDI mode a bare name is looked up in
    /// the default kind, and the GPU Operator's has no device but `all`.
    pub fn device_list(&self, names: &str) -> String {
        let kind = self.setting(&["modes", "cdi", "default-kind"]).unwrap_or(USUAL_KIND);
        if self.setting(&["mode"]) != Some("cdi") || kind == USUAL_KIND {
            return names.into();
        }
        names
            .split(',')
            .map(|name| format!("{GENERATED_KIND}={name}"))
            .collect::<Vec<_>>()
            .join(",")
    }
}
