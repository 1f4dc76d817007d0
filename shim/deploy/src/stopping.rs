//! Makes Docker and the shim agree on the signal that starts a stop and on the time that it has.

use std::time::Duration;

use mps_shim_console::values::{Brief, duration, signal, signal_name};

use super::dockerd::Dockerd;
use super::environment::Environment;
use super::{Image, Run};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(9);
/// The longest stop timeout that the shim accepts.
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long before Docker's SIGKILL the shim sends its own.
pub const MARGIN: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--stop-timeout {0} gives the shim no time to work with; give 2 seconds or more")]
    NoGrace(i64),
    #[error(
        "Docker would kill the container after {grace}s, but the shim may take {} and needs 1s \
         more; give either --stop-timeout or the shim's timeouts, and the other follows",
        Brief(*.longest)
    )]
    Disagreement { grace: u64, longest: Duration },
    #[error(
        "the shim cannot catch the stop signal {0}, so it could not drain; pass --stop-signal TERM"
    )]
    Uncatchable(String),
}

pub fn agree(run: &mut Run, image: &Image, environment: &Environment) -> Result<(), super::Error> {
    agree_on_time(run, environment)?;
    agree_on_signal(run, image, environment)
}

fn agree_on_time(run: &mut Run, environment: &Environment) -> Result<(), super::Error> {
    let timeout = environment.parse("MPS_SHIM_STOP_TIMEOUT", duration)?;
    let extended = environment.parse("MPS_SHIM_MAX_STOP_TIMEOUT", duration)?;
    let typed = run.take("stop-timeout").pop().map(|flag| flag.number()).transpose()?;
    let of_engine = || {
        Dockerd::find()
            .default_stop_seconds()
            .filter(|&it| it >= 2 && timeout.or(extended).is_none())
    };
    let seconds = typed.or_else(of_engine);
    let grace = match seconds {
        Some(seconds @ 0..2) => return Err(Error::NoGrace(seconds).into()),
        // To Docker, a negative timeout is one that never ends.
        seconds => seconds.map(|seconds| seconds.try_into().unwrap_or(u64::MAX)),
    };
    let timeout = match (timeout, extended, grace) {
        (Some(timeout), _, _) => timeout,
        (None, Some(extended), _) => extended.min(DEFAULT_TIMEOUT),
        (None, None, Some(grace)) => (Duration::from_secs(grace) - MARGIN).min(LONGEST_TIMEOUT),
        (None, None, None) => DEFAULT_TIMEOUT,
    };
    let longest = timeout.max(extended.unwrap_or_default());
    let needed = (longest + MARGIN).as_secs_f64().ceil() as u64;
    let grace = grace.unwrap_or(needed);
    if grace < needed {
        return Err(Error::Disagreement { grace, longest }.into());
    }
    run.add("stop-timeout", seconds.unwrap_or(needed as i64));
    run.set_variable("MPS_SHIM_STOP_TIMEOUT", Brief(timeout));
    Ok(())
}

/// The shim passes on the signal that it got, so it only has to know that this one means "stop".
fn agree_on_signal(
    run: &mut Run,
    image: &Image,
    environment: &Environment,
) -> Result<(), super::Error> {
    if let (None, Some(name)) = (run.last("stop-signal"), &image.stop_signal) {
        run.add("stop-signal", name);
    }
    let mut number = libc::SIGTERM;
    if let Some(flag) = run.take("stop-signal").pop().filter(|flag| !flag.value.is_empty()) {
        number = signal(&flag.value).map_err(|_| flag.not_like("SIGTERM"))?;
        run.add("stop-signal", signal_name(number));
    }
    let name = signal_name(number);
    if [libc::SIGKILL, libc::SIGSTOP].contains(&number) {
        return Err(Error::Uncatchable(name).into());
    }
    stop_on(environment, number).iter().for_each(|list| run.set_variable("MPS_SHIM_STOP_ON", list));
    Ok(())
}

/// A new value for `MPS_SHIM_STOP_ON`, if that lacks this signal.
pub fn stop_on(environment: &Environment, number: i32) -> Option<String> {
    let list = environment.get("MPS_SHIM_STOP_ON").unwrap_or("TERM,INT");
    let is_known = list.split(',').any(|known| signal(known) == Ok(number));
    (!is_known).then(|| format!("{list},{}", signal_name(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreed(options: &str, image: &Image) -> Result<(Run, Environment), crate::Error> {
        let mut run = Run::from_line(&format!("{options} img"))?;
        let given = Environment::of(&run, image)?;
        agree(&mut run, image, &given)?;
        Environment::of(&run, image).map(|environment| (run, environment))
    }

    #[test]
    fn either_timeout_gives_the_other() {
        for (options, docker, shim) in [
            ("", "10", "9s"),
            ("--stop-timeout 60", "60", "59s"),
            ("--stop-timeout -1", "-1", "31536000s"),
            ("--stop-timeout -1 -e MPS_SHIM_STOP_TIMEOUT=1m", "-1", "60s"),
            ("-e MPS_SHIM_STOP_TIMEOUT=2500ms", "4", "2.5s"),
            ("-e MPS_SHIM_STOP_TIMEOUT=", "10", "9s"),
            ("-e MPS_SHIM_MAX_STOP_TIMEOUT=2m", "121", "9s"),
            ("-e MPS_SHIM_MAX_STOP_TIMEOUT=5", "6", "5s"),
            ("--stop-timeout 30 -e MPS_SHIM_STOP_TIMEOUT=5", "30", "5s"),
        ] {
            let (run, environment) = agreed(options, &Image::default()).unwrap();
            assert_eq!(run.last("stop-timeout").unwrap().value, docker, "{options}");
            assert_eq!(environment.get("MPS_SHIM_STOP_TIMEOUT"), Some(shim), "{options}");
        }
    }

    #[test]
    fn a_stop_that_docker_would_cut_short_is_refused() {
        for (options, complaint) in [
            ("--stop-timeout 1", "no time"),
            ("--stop-timeout 10 -e MPS_SHIM_STOP_TIMEOUT=9.5", "after 10s"),
            ("--stop-timeout 10 -e MPS_SHIM_MAX_STOP_TIMEOUT=1m", "may take 60s"),
            ("-e MPS_SHIM_STOP_TIMEOUT=soon", "MPS_SHIM_STOP_TIMEOUT is wrong"),
            ("--stop-signal 9", "cannot catch"),
        ] {
            let error = agreed(options, &Image::default()).err().unwrap().to_string();
            assert!(error.contains(complaint), "{options}: {error}");
        }
    }

    #[test]
    fn the_containers_stop_signal_starts_a_stop() {
        let image = Image { stop_signal: Some("QUIT".into()), ..Image::default() };
        for (options, stop_on) in [
            ("", Some("TERM,INT,SIGQUIT")),
            ("--stop-signal 2", None),
            ("--stop-signal term -e MPS_SHIM_STOP_ON=HUP", Some("HUP,SIGTERM")),
        ] {
            assert_eq!(agreed(options, &image).unwrap().1.get("MPS_SHIM_STOP_ON"), stop_on);
        }
    }
}
