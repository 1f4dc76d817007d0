//! A container, read once from Docker's options into typed settings. Every printer works from it.

mod mount;

use serde_json::Value;

pub use self::mount::{Mount, MountKind};
use crate::flags::{Flag, Kind, absolute, kind};
use crate::{Error, Run, fields};

pub struct Container<'a> {
    pub title: String,
    pub image: &'a str,
    pub entrypoint: &'a [String],
    pub command: &'a [String],
    /// Each setting with the option that gave it, so that an error can quote that option.
    pub settings: Vec<(&'a Flag, Setting<'a>)>,
}

pub enum Setting<'a> {
    Name(&'a str),
    Detach(bool),
    Remove(bool),
    User(&'a str),
    Variable(&'a str, Option<&'a str>),
    VariableFile(String),
    Memory(u64),
    SharedMemory(u64),
    Ulimit { name: &'a str, soft: i64, hard: i64 },
    StopSignal(&'a str),
    StopSeconds(i64),
    Restart(Restart),
    Pull(&'a str),
    HealthCommand(&'a str),
    Network(&'a str),
    NetworkAlias(&'a str),
    Port { host: Option<u16>, container: u16 },
    PortRangeOrAddress,
    Device(&'a str),
    Gpus(Vec<(String, Option<String>)>),
    Mount(Mount),
    VolumesFrom(&'a str),
    Plain(Plain<'a>),
}

/// A setting that means the same everywhere, so that a printer only has to know its key.
pub enum Plain<'a> {
    Single(Value),
    ListItem(&'a str),
    MapEntry(&'a str, &'a str),
}

#[derive(Clone, Copy)]
pub enum Restart {
    Always,
    OnFailure { attempts: Option<u32> },
}

impl<'a> Container<'a> {
    pub fn read(run: &'a Run) -> Result<Self, Error> {
        let settings = run.flags.iter().map(|flag| setting(flag).map(|setting| (flag, setting)));
        Ok(Self {
            title: run.title(),
            image: &run.image,
            entrypoint: &run.entrypoint,
            command: &run.command,
            settings: settings.collect::<Result<_, _>>()?,
        })
    }
}

fn setting(flag: &Flag) -> Result<Setting<'_>, Error> {
    let (value, (key, assigned)) = (flag.value.as_str(), flag.pair());
    Ok(match flag.name.as_str() {
        "name" => Setting::Name(value),
        "detach" => Setting::Detach(flag.is_on()),
        "rm" => Setting::Remove(flag.is_on()),
        "user" => Setting::User(value),
        "env" => Setting::Variable(key, assigned),
        "env-file" => Setting::VariableFile(absolute(value)),
        "memory" => Setting::Memory(flag.bytes(value)?),
        "shm-size" => Setting::SharedMemory(flag.bytes(value)?),
        "ulimit" => {
            let limits = assigned.unwrap_or_default();
            let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
            let number = |text: &str| text.parse().map_err(|_| flag.not_like("nofile=1024:4096"));
            Setting::Ulimit { name: key, soft: number(soft)?, hard: number(hard)? }
        }
        "stop-signal" => Setting::StopSignal(value),
        "stop-timeout" if flag.number()? < 0 => {
            return Err(flag.not_like("60, since only Docker can wait for ever"));
        }
        "stop-timeout" => Setting::StopSeconds(flag.number()?),
        "restart" => Setting::Restart(restart(flag)?),
        "pull" => Setting::Pull(value),
        "health-cmd" => Setting::HealthCommand(value),
        "network" => Setting::Network(value),
        "network-alias" => Setting::NetworkAlias(value),
        "publish" => port(value),
        "device" => Setting::Device(value),
        "gpus" => Setting::Gpus(fields::split(value)),
        "mount" | "tmpfs" | "volume" => Setting::Mount(Mount::read(flag)?),
        "volumes-from" => Setting::VolumesFrom(value),
        "memory-swap" if value == "-1" => Setting::Plain(Plain::Single((-1).into())),
        name => Setting::Plain(match kind(name) {
            Some(Kind::Switch) => Plain::Single(flag.is_on().into()),
            Some(Kind::Number) => Plain::Single(flag.number()?.into()),
            Some(Kind::List) => Plain::ListItem(value),
            Some(Kind::Map) => Plain::MapEntry(key, assigned.unwrap_or_default()),
            Some(Kind::Text) | None => Plain::Single(value.into()),
        }),
    })
}

fn port(text: &str) -> Setting<'_> {
    let numbers = text.trim_end_matches("/tcp").trim_end_matches("/udp").split(':');
    match numbers.map(str::parse).collect::<Result<Vec<u16>, _>>().as_deref() {
        Ok(&[container]) => Setting::Port { host: None, container },
        Ok(&[host, container]) => Setting::Port { host: Some(host), container },
        _ => Setting::PortRangeOrAddress,
    }
}

fn restart(flag: &Flag) -> Result<Restart, Error> {
    let (policy, count) = flag.value.split_once(':').unwrap_or((&flag.value, "0"));
    match (policy, count.parse()) {
        ("no", Ok(0)) => Ok(Restart::OnFailure { attempts: Some(0) }),
        ("always" | "unless-stopped", Ok(0)) => Ok(Restart::Always),
        ("on-failure", Ok(0)) => Ok(Restart::OnFailure { attempts: None }),
        ("on-failure", Ok(count)) => Ok(Restart::OnFailure { attempts: Some(count) }),
        _ => Err(flag.not_like("no, always, unless-stopped or on-failure:3")),
    }
}
