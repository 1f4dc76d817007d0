//! Ends a run on a real GPU once the driver logs an Xid. Where faults are allowed, theirs pass.

use std::collections::HashSet;
use std::process::Command;
use std::sync::OnceLock;

use crate::safety::may_fault;
use crate::{is_real_gpu, publish};

const OUR_XIDS: [u32; 4] = [13, 31, 43, 45];

static BEFORE_THE_RUN: OnceLock<HashSet<String>> = OnceLock::new();
static ALARM: OnceLock<String> = OnceLock::new();

/// Reads the log, and fails if the run must end.
#[track_caller]
pub fn check() {
    if is_real_gpu() {
        let log = read();
        let old = BEFORE_THE_RUN.get_or_init(|| {
            publish(format_args!(
                "Xids logged before this run: {}",
                log.matches("NVRM: Xid").count()
            ));
            log.lines().map(Into::into).collect()
        });
        if let Some(line) = first_strange_xid(&log, old, if may_fault() { &OUR_XIDS } else { &[] })
        {
            ALARM.get_or_init(|| line.into());
        }
    }
    assert_no_alarm();
}

/// Cheap enough for every new process, so that a benchmark that goes on past failures starts none.
#[track_caller]
pub fn assert_no_alarm() {
    if let Some(line) = ALARM.get() {
        panic!("the GPU may be in trouble, so nothing more is run on it; the kernel logged {line}");
    }
}

fn read() -> String {
    let output = Command::new("dmesg").output().expect("a run on a real GPU needs dmesg");
    assert!(output.status.success(), "cannot read the kernel log; run as root, with CAP_SYSLOG");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn first_strange_xid<'a>(log: &'a str, old: &HashSet<String>, ours: &[u32]) -> Option<&'a str> {
    let is_ours = |report: &str| {
        let number = report.split_once("): ").and_then(|(_, rest)| rest.split(',').next());
        number.and_then(|number| number.parse().ok()).is_some_and(|xid| ours.contains(&xid))
    };
    let mut new = log.lines().filter(|line| !old.contains(*line));
    new.find(|line| line.split_once("NVRM: Xid").is_some_and(|(_, report)| !is_ours(report)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAULT: &str = "[7.1] NVRM: Xid (PCI:0000:53:00): 31, pid=9, name=tenant, MMU Fault";
    const TIMEOUT: &str = "[9.4] NVRM: Xid (PCI:0000:53:00): 109, pid=8, CTX SWITCH TIMEOUT";

    #[test]
    fn only_a_new_xid_of_another_kind_is_strange() {
        let log = format!("[1.0] eth0: up\n{FAULT}\n{TIMEOUT}\n");
        assert_eq!(first_strange_xid(&log, &HashSet::new(), &OUR_XIDS), Some(TIMEOUT));
        assert_eq!(first_strange_xid(&log, &HashSet::new(), &[]), Some(FAULT));
        assert_eq!(first_strange_xid(&log, &HashSet::from([TIMEOUT.into()]), &OUR_XIDS), None);
    }

    #[test]
    fn an_xid_that_cannot_be_read_is_strange() {
        let line = "[2.0] NVRM: Xid in a new form";
        assert_eq!(first_strange_xid(line, &HashSet::new(), &OUR_XIDS), Some(line));
    }
}
