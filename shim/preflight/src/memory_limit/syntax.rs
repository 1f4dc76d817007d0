//! Reads a memory limit as the driver does, and refuses what it would ignore or misread.

pub const MIB: u64 = 1 << 20;
/// More MiB than any GPU has, so the number was meant as bytes.
const IMPLAUSIBLE_MIB: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub device: Device,
    pub bytes: u64,
    pub has_unit: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Index(usize),
    /// A UUID, or the start of one.
    Uuid(String),
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Index(index) => write!(f, "device {index}"),
            Self::Uuid(uuid) => f.write_str(uuid),
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misread {
    #[error("has an entry that names no device, so the driver would silently ignore all of it")]
    NoDevice,
    #[error("has quotes in it, so the driver would silently ignore all of it")]
    Quoted,
    #[error("does not separate its entries by commas, so the driver would read only the first")]
    Separator,
    #[error("names {0} twice, and the driver would silently ignore the second")]
    Repeated(Device),
    #[error("has a size that is not a whole number, which the driver would ignore or misread")]
    NotWhole,
    #[error("has a size of zero, which the driver takes as no limit at all")]
    Zero,
    #[error("has the unit {0:?}; the driver knows only G and M, and would misread it as MiB")]
    Unit(String),
    #[error("is more than any GPU has (a bare number is MiB, not bytes), so it would be ignored")]
    Huge,
}

pub fn parse(text: &str) -> Result<Vec<Limit>, Misread> {
    if text.contains(['"', '\'']) {
        return Err(Misread::Quoted);
    }
    let mut limits: Vec<Limit> = Vec::new();
    for entry in text.trim().split_terminator(',') {
        let limit = parse_entry(entry)?;
        if limits.iter().any(|other| other.device == limit.device && other.bytes != limit.bytes) {
            return Err(Misread::Repeated(limit.device));
        }
        limits.push(limit);
    }
    Ok(limits)
}

fn parse_entry(entry: &str) -> Result<Limit, Misread> {
    let (device, size) = entry.split_once('=').ok_or(Misread::NoDevice)?;
    if size.contains('=') {
        return Err(Misread::Separator);
    }
    let (device, size) = (parse_device(device.trim()).ok_or(Misread::NoDevice)?, size.trim());
    let (digits, unit) = size.split_at(size.bytes().take_while(u8::is_ascii_digit).count());
    if digits.is_empty() || unit.starts_with('.') {
        return Err(Misread::NotWhole);
    }
    let scale = match unit.to_ascii_uppercase().as_str() {
        "G" | "GB" | "GI" | "GIB" => 1024,
        "" | "M" | "MB" | "MI" | "MIB" => 1,
        // Read as MiB whether or not the driver skips the space.
        spaced if ["M", "MB", "MI", "MIB"].contains(&spaced.trim_start()) => 1,
        _ => return Err(Misread::Unit(unit.into())),
    };
    match digits.parse::<u64>().unwrap_or(u64::MAX).saturating_mul(scale) {
        0 => Err(Misread::Zero),
        IMPLAUSIBLE_MIB.. => Err(Misread::Huge),
        mebibytes => Ok(Limit { device, bytes: mebibytes * MIB, has_unit: !unit.is_empty() }),
    }
}

fn parse_device(text: &str) -> Option<Device> {
    match text.strip_prefix("GPU-").or_else(|| text.strip_prefix("MIG-")) {
        Some(rest) => (!rest.is_empty()
            && rest.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-'))
        .then(|| Device::Uuid(text.into())),
        None => text.parse().ok().map(Device::Index),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_that_the_driver_applies_is_accepted() {
        for text in
            ["0=2G", "0=2GB", "0=2048M", "0=2GiB", "0=2g", "0 = 2G", "0=2Gi", "0=2048", "GPU-7f=2G"]
        {
            assert_eq!(parse(text).map(|limits| limits[0].bytes), Ok(2048 * MIB), "{text}");
        }
        assert_eq!(parse("0=1G, 1=512MB").map(|limits| limits.len()), Ok(2));
    }

    #[test]
    fn what_the_driver_ignores_or_misreads_is_refused_for_its_own_reason() {
        for (text, why) in [
            ("2G", Misread::NoDevice),
            ("0=2G,x", Misread::NoDevice),
            ("all=2G", Misread::NoDevice),
            ("'0=2G'", Misread::Quoted),
            ("0=2G;1=1G", Misread::Separator),
            ("0=2G,0=3G", Misread::Repeated(Device::Index(0))),
            ("0=1.5G", Misread::NotWhole),
            ("0=-1G", Misread::NotWhole),
            ("0=", Misread::NotWhole),
            ("0=0G", Misread::Zero),
            ("0=1T", Misread::Unit("T".into())),
            ("0=2097152K", Misread::Unit("K".into())),
            ("0=2147483648", Misread::Huge),
            ("0=99999999999999999999999G", Misread::Huge),
        ] {
            assert_eq!(parse(text), Err(why), "{text}");
        }
    }

    proptest! {
        #[test]
        fn whatever_is_accepted_is_a_real_limit(text in r"([0-9]{0,2}=?[0-9]{0,22}\PC{0,2},?){0,3}") {
            for limit in parse(&text).unwrap_or_default() {
                prop_assert!((MIB..IMPLAUSIBLE_MIB * MIB).contains(&limit.bytes));
            }
        }
    }
}
