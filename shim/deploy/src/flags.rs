//! The options of `docker run`. Only by knowing which take a value can one find the image's name.

use super::Error;

const SWITCHES: &str = "detach disable-content-trust help init interactive no-healthcheck \
    oom-kill-disable privileged publish-all quiet read-only rm sig-proxy tty use-api-socket";
const NUMBERS: &str = "cpu-period cpu-quota cpu-rt-period cpu-rt-runtime cpu-shares health-retries \
    memory-swappiness oom-score-adj pids-limit";
const LISTS: &str = "add-host cap-add cap-drop device-cgroup-rule dns dns-option dns-search expose \
    group-add link security-opt";
const MAPS: &str = "annotation label log-opt storage-opt sysctl";
const TEXTS: &str = "attach blkio-weight blkio-weight-device cgroup-parent cgroupns cidfile \
    cpu-count cpu-percent cpus cpuset-cpus cpuset-mems detach-keys device device-read-bps \
    device-read-iops device-write-bps device-write-iops domainname entrypoint env env-file gpus \
    health-cmd health-interval health-start-interval health-start-period health-timeout hostname \
    io-maxbandwidth io-maxiops ip ip6 ipc isolation kernel-memory label-file link-local-ip \
    log-driver mac-address memory memory-reservation memory-swap mount name network network-alias \
    pid platform publish pull restart runtime shm-size stop-signal stop-timeout tmpfs ulimit user \
    userns uts volume volume-driver volumes-from workdir";
const OTHER_NAMES: &str = "a=attach c=cpu-shares d=detach e=env h=hostname i=interactive l=label \
    m=memory p=publish P=publish-all q=quiet t=tty u=user v=volume w=workdir net=network \
    net-alias=network-alias dns-opt=dns-option";

/// One option, under its long name. A switch has the value `true` or `false`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

impl Flag {
    pub fn is_on(&self) -> bool {
        self.value == "true"
    }

    /// As words of a command line.
    pub fn words(&self) -> Vec<String> {
        let option = format!("--{}", self.name);
        match kind(&self.name) {
            Some(Kind::Switch) if self.is_on() => vec![option],
            Some(Kind::Switch) | None => vec![format!("{option}={}", self.value)],
            Some(_) => vec![option, self.value.clone()],
        }
    }

    pub fn not_like(&self, example: &'static str) -> Error {
        Error::BadValue { flag: self.clone(), example }
    }

    pub fn number(&self) -> Result<i64, Error> {
        self.value.trim().parse().map_err(|_| self.not_like("10"))
    }

    /// A size as Docker reads it: `512m`, `1.5GB`, `2GiB`, or a number of bytes.
    pub fn bytes(&self, size: &str) -> Result<u64, Error> {
        let size = size.to_lowercase();
        let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
        let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
        let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit);
        match (number.trim().parse::<f64>(), power) {
            (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024f64.powi(power as i32)) as u64),
            _ => Err(self.not_like("512m or 2g")),
        }
    }

    /// `NAME=VALUE`, or a name alone.
    pub fn pair(&self) -> (&str, Option<&str>) {
        self.value.split_once('=').map_or((&self.value, None), |(name, value)| (name, Some(value)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Number,
    List,
    Map,
    Text,
}

pub fn kind(name: &str) -> Option<Kind> {
    use Kind::*;
    let tables = [(SWITCHES, Switch), (NUMBERS, Number), (LISTS, List), (MAPS, Map), (TEXTS, Text)];
    tables.into_iter().find_map(|(names, kind)| look_up(names, name).and(Some(kind)))
}

/// Paths are made absolute because a printed file will be used from some other directory.
pub fn absolute(path: &str) -> String {
    std::path::absolute(path).map_or(path.into(), |path| path.to_string_lossy().into())
}

/// The long name for a letter or an older name.
pub fn usual_name(name: &str) -> Option<&'static str> {
    look_up(OTHER_NAMES, name)
}

/// Looks `name` up in a table of words, each of which is `NAME=MEANING`, or a `NAME` that means
/// itself.
pub fn look_up<'a>(table: &'a str, name: &str) -> Option<&'a str> {
    let mut entries = table.split(' ').map(|word| word.split_once('=').unwrap_or((word, word)));
    entries.find_map(|(known, meaning)| (known == name).then_some(meaning))
}
