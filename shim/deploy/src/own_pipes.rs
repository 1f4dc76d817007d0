//! Handles a pipe directory that the user's own arguments name, as those of a script written for
//! plain MPS do.

use std::path::{Path, PathBuf};

use mps_shim_mps::greeting::is_listening;

use crate::container::{Mount, MountKind};
use crate::daemons;
use crate::environment::{Environment, PIPE_VARIABLE};
use crate::{Error, Run};

pub enum OwnPipes {
    /// The directory is the one in which `mps-shim daemon` serves these GPUs.
    Served(Vec<String>),
    /// The directory belongs to some other control daemon, whose GPUs are not known.
    Foreign,
}

impl OwnPipes {
    /// Finds the pipe directory that the arguments name. If they do not mount it, this adds a
    /// read-only mount.
    pub fn find(
        run: &mut Run,
        environment: &Environment,
        directory: &Path,
    ) -> Result<Option<Self>, Error> {
        let Some(inside) = environment.get(PIPE_VARIABLE) else { return Ok(None) };
        let mount = mounts(run)
            .filter(|mount| Path::new(inside).starts_with(&mount.target))
            .max_by_key(|mount| mount.target.len());
        let on_host = match &mount {
            // Only the engine can look into a volume. The shim will check it.
            Some(Mount { kind: MountKind::Volume, .. }) => return Ok(Some(Self::Foreign)),
            Some(Mount { source: Some(source), target, .. }) => Path::new(source)
                .join(Path::new(inside).strip_prefix(target).unwrap_or(Path::new(""))),
            _ => PathBuf::from(inside),
        };
        let real = on_host.canonicalize().ok();
        let served = daemons::served(directory).unwrap_or_default().into_iter();
        let uuids: Vec<_> = served
            .filter(|(_, pipes)| Some(pipes) == real.as_ref())
            .map(|(uuid, _)| uuid)
            .collect();
        if uuids.is_empty() && !is_listening(&on_host) {
            // Only a value given with --env is an error. A value from an --env-file is overridden.
            let is_typed = run.all("env").any(|flag| flag.pair().0 == PIPE_VARIABLE);
            return if is_typed { Err(Error::NoDaemonsPipes(on_host)) } else { Ok(None) };
        }
        if mount.is_none() {
            run.add("volume", format!("{inside}:{inside}:ro"));
        }
        Ok(Some(if uuids.is_empty() { Self::Foreign } else { Self::Served(uuids) }))
    }
}

pub fn mounts(run: &Run) -> impl Iterator<Item = Mount> {
    ["volume", "mount", "tmpfs"].into_iter().flat_map(|name| run.all(name)).flat_map(Mount::read)
}
