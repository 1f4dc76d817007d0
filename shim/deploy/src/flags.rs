//! The options of `docker run`. Only by knowing which take a value can one find the image's name.

use super::Error;

const SWITCHES: &str = "detach disable-content-trust help init interactive no-healthcheck \
    oom-kill-disable privileged publish-all quiet read-only rm sig-proxy tty use-api-socket";

const WITH_VALUE: &str = "add-host annotation attach blkio-weight blkio-weight-device cap-add \
    cap-drop cgroup-parent cgroupns cidfile cpu-count cpu-percent cpu-period cpu-quota \
    cpu-rt-period cpu-rt-runtime cpu-shares cpus cpuset-cpus cpuset-mems detach-keys device \
    device-cgroup-rule device-read-bps device-read-iops device-write-bps device-write-iops dns \
    dns-option dns-search domainname entrypoint env env-file expose gpus group-add health-cmd \
    health-interval health-retries health-start-interval health-start-period health-timeout \
    hostname io-maxbandwidth io-maxiops ip ip6 ipc isolation kernel-memory label label-file link \
    link-local-ip log-driver log-opt mac-address memory memory-reservation memory-swap \
    memory-swappiness mount name network network-alias oom-score-adj pid pids-limit platform \
    publish pull restart runtime security-opt shm-size stop-signal stop-timeout storage-opt sysctl \
    tmpfs ulimit user userns uts volume volume-driver volumes-from workdir";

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
            Some(Kind::WithValue) => vec![option, self.value.clone()],
            _ => vec![format!("{option}={}", self.value)],
        }
    }

    pub fn not_like(&self, example: &'static str) -> Error {
        Error::BadValue { flag: self.name.clone(), value: self.value.clone(), example }
    }

    pub fn number(&self) -> Result<i64, Error> {
        self.value.trim().parse().map_err(|_| self.not_like("10"))
    }

    /// `NAME=VALUE`, or a name alone.
    pub fn pair(&self) -> (&str, Option<&str>) {
        self.value.split_once('=').map_or((&self.value, None), |(name, value)| (name, Some(value)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Switch,
    WithValue,
}

pub fn kind(name: &str) -> Option<Kind> {
    [(SWITCHES, Kind::Switch), (WITH_VALUE, Kind::WithValue)]
        .into_iter()
        .find_map(|(names, kind)| names.split(' ').any(|known| known == name).then_some(kind))
}

pub fn usual_name(name: &str) -> &str {
    match name {
        "net" => "network",
        "net-alias" => "network-alias",
        "dns-opt" => "dns-option",
        name => name,
    }
}

pub fn long_name(letter: char) -> Option<&'static str> {
    Some(match letter {
        'a' => "attach",
        'c' => "cpu-shares",
        'd' => "detach",
        'e' => "env",
        'h' => "hostname",
        'i' => "interactive",
        'l' => "label",
        'm' => "memory",
        'p' => "publish",
        'P' => "publish-all",
        'q' => "quiet",
        't' => "tty",
        'u' => "user",
        'v' => "volume",
        'w' => "workdir",
        _ => return None,
    })
}
