//! Parsers for option values as people type them.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use nix::sys::signal::Signal;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// `500ms`, `9s`, `1m 30s`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    match parsed {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err("it is longer than a year; give a shorter time".into()),
        None => Err("it is not a duration; write it like 500ms, 9s or 2m".into()),
    }
}

/// A duration, or `None` for `forever`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit(pub Option<Duration>);

pub fn duration_or_forever(text: &str) -> Result<Limit, String> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(Limit(None));
    }
    duration(text).map(|limit| Limit(Some(limit))).map_err(|why| format!("{why}, or as `forever`"))
}

/// Shows a duration to the millisecond, as [`duration`] reads it.
pub struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_millis() {
            millis @ 1..1000 => f.pad(&format!("{millis}ms")),
            millis => f.pad(&format!("{}s", millis as f64 / 1000.0)),
        }
    }
}

/// `TERM`, `sigterm`, `15` or `RTMIN+3`.
pub fn signal(text: &str) -> Result<i32, String> {
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let realtime = libc::SIGRTMIN()..=libc::SIGRTMAX();
    let offset = |base: i32, rest: &str| match rest {
        "" => Some(base),
        _ if rest.starts_with(['+', '-']) => base.checked_add(rest.parse().ok()?),
        _ => None,
    };
    let number = if let Some(rest) = name.strip_prefix("RTMIN") {
        offset(*realtime.start(), rest).filter(|number| realtime.contains(number))
    } else if let Some(rest) = name.strip_prefix("RTMAX") {
        offset(*realtime.end(), rest).filter(|number| realtime.contains(number))
    } else {
        name.parse().ok().or_else(|| format!("SIG{name}").parse::<Signal>().ok().map(|s| s as i32))
    };
    number
        .filter(|number| Signal::try_from(*number).is_ok() || realtime.contains(number))
        .ok_or_else(|| {
            format!("{:?} is not a signal; write it like TERM, SIGTERM or 15", text.trim())
        })
}

pub fn signal_name(signal: i32) -> String {
    match Signal::try_from(signal) {
        Ok(known) => known.to_string(),
        Err(_) => format!("SIGRTMIN{:+}", signal - libc::SIGRTMIN()),
    }
}

/// Escapes control and invisible characters, so that untrusted text stays on one line and cannot
/// act on the terminal.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

/// A boolean, as it is written in an environment variable.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

/// One of an enum's names, in any case and with any spaces around it.
pub fn choice<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = T> {
    Choice(EnumValueParser::<T>::new())
}

#[derive(Clone)]
struct Choice<P>(P);

impl<P: TypedValueParser> TypedValueParser for Choice<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &clap::Command,
        option: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<Self::Value, clap::Error> {
        self.0.parse_ref(command, option, value.to_string_lossy().trim().to_lowercase().as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_as_people_type_them() {
        for (text, millis) in [
            ("9", 9000),
            (" 1.5 ", 1500),
            ("500MS", 500),
            ("9 s", 9000),
            ("1m30s", 90_000),
            ("0.5s", 500),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1", "soon", "nan", "inf", "1e30", "400days", "5 parsecs"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!(duration_or_forever(" Forever"), Ok(Limit(None)));
    }

    #[test]
    fn signals_as_people_type_them() {
        for text in ["TERM", "SIGTERM", " sigterm ", "15"] {
            assert_eq!(signal(text), Ok(libc::SIGTERM), "{text}");
        }
        assert_eq!(signal("SIGRTMIN+3"), Ok(libc::SIGRTMIN() + 3));
        for text in ["", "0", "-15", "99", "TERMINATE", "RTMIN-20", "RTMIN3", "RTMAX+2147483647"] {
            assert!(signal(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_duration_reads_back_as_it_is_shown(millis in 0..100_000_000u64) {
            let value = Duration::from_millis(millis);
            prop_assert_eq!(duration(&Brief(value).to_string()), Ok(value));
        }

        #[test]
        fn an_accepted_signal_reads_back_by_its_name(text in "(SIG|sig)?(RTM(IN|AX))?[-+]?[0-9A-Z]{0,11}") {
            if let Ok(number) = signal(&text) {
                prop_assert_eq!(signal(&signal_name(number)), Ok(number));
            }
        }
    }
}
