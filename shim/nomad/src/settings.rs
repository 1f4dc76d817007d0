//! The plugin's `config` block.

use std::path::PathBuf;

use mps_shim_serve::operator::USUAL_DIRECTORY;
use serde::Deserialize;

use crate::messages::{BlockSpec, Schema, SettingSpec, Spec};

/// Each setting's name, and its type in HCL.
const SETTINGS: [(&str, &str); 2] = [("directory", "string"), ("exec_tasks", "bool")];

#[derive(Debug, PartialEq)]
pub struct Settings {
    /// The daemon's. It need not exist, since the daemon may start after Nomad.
    pub directory: PathBuf,
    /// Whether to mount the pipe directory, which only the `exec` driver needs of us. It is off by
    /// default, because Nomad drops a task's own `volume_mount`s when a device brings a mount.
    pub exec_tasks: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { directory: USUAL_DIRECTORY.into(), exec_tasks: false }
    }
}

#[derive(Default, Deserialize)]
struct Block {
    directory: Option<String>,
    exec_tasks: Option<bool>,
}

/// With this, Nomad itself refuses a setting that is unknown or of the wrong type.
pub fn schema() -> Schema {
    let part = |(name, hcl_type): (&str, &str)| {
        let setting = SettingSpec { name: name.into(), hcl_type: hcl_type.into() };
        (name.into(), Spec { setting: Some(setting), block: None })
    };
    let block = BlockSpec { parts: SETTINGS.map(part).into() };
    Schema { spec: Some(Spec { block: Some(block), setting: None }) }
}

pub fn read(msgpack: &[u8]) -> Result<Settings, String> {
    let block: Option<Block> = match msgpack {
        [] => None,
        _ => rmp_serde::from_slice(msgpack).map_err(|error| {
            format!("`directory` must be a string, and `exec_tasks` true or false: {error}")
        })?,
    };
    let Block { directory, exec_tasks } = block.unwrap_or_default();
    let directory = match directory.as_deref().unwrap_or_default().trim() {
        "" => USUAL_DIRECTORY,
        // Docker reads a colon in a mount as a separator.
        path if path.starts_with('/') && !path.contains([':', '\0']) => path,
        path => {
            return Err(format!(
                "the setting `directory` is {path:?}; give the --directory of `mps-shim daemon` as \
                 an absolute path with no colon, such as {USUAL_DIRECTORY:?}"
            ));
        }
    };
    Ok(Settings { directory: directory.into(), exec_tasks: exec_tasks.unwrap_or_default() })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_block(block: Value) -> Result<Settings, String> {
        read(&rmp_serde::to_vec(&block).unwrap())
    }

    #[test]
    fn settings_are_read_as_people_write_them() {
        let given = read_block(json!({ "directory": " /srv/gpus/ ", "exec_tasks": true }));
        assert_eq!(given, Ok(Settings { directory: "/srv/gpus".into(), exec_tasks: true }));
        for unset in [json!(null), json!({ "directory": null }), json!({ "directory": "" })] {
            assert_eq!(read_block(unset), Ok(Settings::default()));
        }
        assert_eq!(read(&[]), Ok(Settings::default()));
    }

    #[test]
    fn a_bad_directory_is_named() {
        for bad in [json!("run/mps-shim"), json!("~/gpus"), json!("/a:b"), json!([1])] {
            assert!(read_block(json!({ "directory": bad })).unwrap_err().contains("`directory`"));
        }
    }
}
