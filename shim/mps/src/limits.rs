//! The limits that a daemon gives each of its client processes, and those that a tenant asks for.

use mps_shim_protocol::share::Priority;

/// A little more than an empty context takes on an H100 or an H200.
pub const CONTEXT_BYTES: u64 = 640 << 20;
/// A little more than an MPS server takes on an H100 or an H200.
pub const SERVER_BYTES: u64 = 128 << 20;

#[derive(clap::Args, Clone, Copy, Debug, Default)]
#[group(skip)]
pub struct Defaults {
    /// The most memory that one client process may take on each GPU, such as 8G
    #[arg(long, env = "MPS_SHIM_MEMORY_LIMIT", value_name = "SIZE", value_parser = mebibytes)]
    pub memory_limit: Option<u64>,
    /// The share of a GPU's threads that one client process may use
    #[arg(long, env = "MPS_SHIM_THREAD_PERCENTAGE", value_name = "PERCENT", value_parser = percentage)]
    pub thread_percentage: Option<f64>,
}

/// What a command to a control daemon does to the limits of later clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitChange {
    /// The command gives another value to a limit that our options set.
    Replaced,
    /// The command sets a limit that our options leave unset.
    Added,
}

impl Defaults {
    pub fn memory_limit_bytes(&self) -> Option<u64> {
        self.memory_limit.map(|mebibytes| mebibytes << 20)
    }

    pub fn change_by(&self, command: &str) -> Option<LimitChange> {
        let mut words = command.split_whitespace();
        let (verb, value) = (words.next()?.strip_prefix("set_")?, words.last()?);
        let is_ours = if verb.ends_with("_mem_limit") {
            self.memory_limit.map(|ours| mebibytes(value) == Ok(ours))
        } else if verb.ends_with("_percentage") {
            self.thread_percentage.map(|ours| thread_percentage(value) == Ok(ours))
        } else {
            return None;
        };
        is_ours.map_or(Some(LimitChange::Added), |it| (!it).then_some(LimitChange::Replaced))
    }
}

fn mebibytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit {
        "m" | "mb" | "mi" | "mib" => Some(1 << 0),
        "g" | "gb" | "gi" | "gib" => Some(1 << 10),
        "t" | "tb" | "ti" | "tib" => Some(1 << 20),
        _ => None,
    };
    (number.trim().parse::<f64>().ok().zip(factor))
        .map(|(number, factor)| number * f64::from(factor))
        .filter(|size| (1.0..=f64::from(1 << 24)).contains(size))
        .map(|size| size as u64)
        .ok_or_else(|| "write one size from 1M to 16T with its unit, like 8G or 1536M".into())
}

/// Parses a size such as `8G` into bytes.
pub fn budget(text: &str) -> Result<u64, String> {
    Ok(mebibytes(text)? << 20)
}

/// Why a budget can't work at all, with the remedy.
pub fn why_too_small(budget: u64) -> Option<String> {
    (budget < CONTEXT_BYTES).then(|| {
        format!(
            "a budget of {} MiB is too small, since each CUDA context counts against it; the least \
             that works is {}M",
            budget >> 20,
            CONTEXT_BYTES >> 20
        )
    })
}

pub fn priority(text: &str) -> Result<Priority, String> {
    let mut all = [Priority::High, Priority::Normal, Priority::Low].into_iter();
    let found = all.find(|it| it.to_string().eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| "write high, normal or low".into())
}

pub fn share(text: &str) -> Result<f64, String> {
    match thread_percentage(text) {
        Ok(share) if share >= 1.0 => Ok(share),
        Ok(_) => Err("it is below 1%, so it may be meant as a fraction; write 50 for half".into()),
        Err(_) => Err("write a percentage from 1 to 100, like 25 or 25%".into()),
    }
}

/// The percentage that the driver will apply, or why it would not do as the text says.
pub fn thread_percentage(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let number = text.strip_suffix('%').unwrap_or(text).trim_end();
    let is_plain = !number.contains(char::is_alphabetic);
    match number.parse::<f64>() {
        Ok(share) if is_plain && share > 0.0 && share <= 100.0 => Ok(share),
        Ok(_) if is_plain => Err("is out of range, so the driver would silently ignore it"),
        _ => Err("is not a plain number, so the driver would silently ignore or misread it"),
    }
}

fn percentage(text: &str) -> Result<f64, String> {
    thread_percentage(text)
        .map_err(|why| format!("it {why}; write a number above 0 and at most 100"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_as_people_type_them() {
        for text in ["1536M", " 1.5 GiB ", "1.5g", "1536mb"] {
            assert_eq!(mebibytes(text), Ok(1536), "{text}");
        }
        for text in ["", "2048", "0G", "-1G", "0=2G", "2K", "infG", "99T", "2G\nquit"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn any_limit_but_our_own_is_a_change() {
        let limits = Defaults { memory_limit: Some(2048), thread_percentage: None };
        for (command, change) in [
            ("set_device_pinned_mem_limit 77 0 40G", Some(LimitChange::Replaced)),
            ("set_default_device_pinned_mem_limit 0 2048M", None),
            ("get_device_pinned_mem_limit 77 0", None),
            ("set_default_active_thread_percentage 50", Some(LimitChange::Added)),
        ] {
            assert_eq!(limits.change_by(command), change, "{command}");
        }
    }

    #[test]
    fn only_what_the_driver_applies_is_accepted() {
        for (text, share) in [("50", 50.0), ("50.5", 50.5), ("50%", 50.0), (" 100 ", 100.0)] {
            assert_eq!(thread_percentage(text), Ok(share), "{text}");
        }
        for text in ["0", "-5", "150", "abc", "nan", "inf", "1e1", "50,5", "'50'", "%", "5 0"] {
            assert!(thread_percentage(text).is_err(), "{text}");
        }
    }
}
