//! The plugin's `config` block.

use std::path::PathBuf;

use mps_shim_serve::operator::USUAL_DIRECTORY;
use serde::Deserialize;

use crate::messages::{BlockSpec, Schema, SettingSpec, Spec};

const DIRECTORY: &str = "directory";

#[derive(Default, Deserialize)]
struct Block {
    directory: Option<String>,
}

/// With this, Nomad itself refuses a setting that is unknown or of the wrong type.
pub fn schema() -> Schema {
    let setting = SettingSpec { name: DIRECTORY.into(), hcl_type: "string".into() };
    let parts = [(DIRECTORY.into(), Spec { setting: Some(setting), block: None })].into();
    Schema { spec: Some(Spec { block: Some(BlockSpec { parts }), setting: None }) }
}

/// The daemon's directory. It need not exist, since the daemon may start after Nomad.
pub fn directory(msgpack: &[u8]) -> Result<PathBuf, String> {
    let block: Option<Block> = match msgpack {
        [] => None,
        _ => rmp_serde::from_slice(msgpack)
            .map_err(|error| format!("the setting `{DIRECTORY}` must be a string: {error}"))?,
    };
    let given = block.unwrap_or_default().directory.unwrap_or_default();
    match given.trim() {
        "" => Ok(USUAL_DIRECTORY.into()),
        // Docker reads a colon in a mount as a separator.
        path if path.starts_with('/') && !path.contains([':', '\0']) => Ok(path.into()),
        path => Err(format!(
            "the setting `{DIRECTORY}` is {path:?}; give the --directory of `mps-shim daemon` as \
             an absolute path with no colon, such as {USUAL_DIRECTORY:?}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(block: Value) -> Result<PathBuf, String> {
        directory(&rmp_serde::to_vec(&block).unwrap())
    }

    #[test]
    fn the_directory_is_read_as_people_write_it() {
        assert_eq!(read(json!({ "directory": " /srv/gpus/ " })), Ok("/srv/gpus".into()));
        for unset in [json!(null), json!({ "directory": null }), json!({ "directory": "" })] {
            assert_eq!(read(unset), Ok(USUAL_DIRECTORY.into()));
        }
        assert_eq!(directory(&[]), Ok(USUAL_DIRECTORY.into()));
    }

    #[test]
    fn a_bad_directory_is_named() {
        for bad in [json!("run/mps-shim"), json!("~/gpus"), json!("/a:b"), json!([1])] {
            assert!(read(json!({ "directory": bad })).unwrap_err().contains("`directory`"));
        }
    }
}
