//! Owned children beside a reaper. This is a program of its own, since a reaper takes any test's children.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use mps_shim_linux::child::{Child, reap_orphans};
use mps_shim_linux::process::Process;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tokio::process::Command;
use tokio::sync::Mutex;

static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

fn shell(script: &str) -> Child {
    let mut command = Command::new("sh");
    command.args(["-c", script]).stdin(Stdio::piped());
    Child::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped())).unwrap()
}

fn reaped(pid: i32) -> Option<std::process::ExitStatus> {
    reap_orphans().into_iter().find(|(orphan, _)| orphan.as_raw() == pid).map(|(_, status)| status)
}

#[tokio::test]
async fn an_owner_gets_the_status_though_the_reaper_ran_first() {
    let _alone = ONE_AT_A_TIME.lock().await;
    let child = shell("exit 7");
    child.process().ended().await;
    assert_eq!(reaped(child.process().pid), None);
    // A signal sent to the pid would fail, or reach a stranger.
    child.kill().unwrap();
    assert_eq!(child.wait().await.unwrap().code(), Some(7));
}

#[tokio::test]
async fn a_reaper_on_another_thread_takes_no_status() {
    let _alone = ONE_AT_A_TIME.lock().await;
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let reaper = thread::spawn(|| {
        while !IS_DONE.load(Relaxed) {
            assert_eq!(reap_orphans(), []);
            thread::yield_now();
        }
    });
    for code in 0..50 {
        let output = shell(&format!("echo out; echo err >&2; exit {code}")).output().await.unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"out\n"[..], &b"err\n"[..]));
        assert!(Child::spawn(&mut Command::new("/no/such/program")).is_err());
    }
    IS_DONE.store(true, Relaxed);
    reaper.join().unwrap();
}

#[tokio::test]
async fn a_stopped_child_is_still_owned() {
    let _alone = ONE_AT_A_TIME.lock().await;
    let child = shell("read line");
    let pid = child.process().pid;
    child.signal(Signal::SIGSTOP).unwrap();
    waitid(Id::Pid(Pid::from_raw(pid)), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT).unwrap();
    assert_eq!((reaped(pid), child.try_wait().unwrap()), (None, None));
    child.kill().unwrap();
    assert_eq!(child.wait().await.unwrap().signal(), Some(libc::SIGKILL));
}

#[tokio::test]
async fn a_dropped_child_is_killed_and_leaves_no_zombie() {
    let _alone = ONE_AT_A_TIME.lock().await;
    let mut child = shell("read line");
    let (_input, process) = (child.stdin.take(), Process::open(child.process().pid));
    drop(child);
    process.ended().await;
    reap_orphans();
    assert!(process.kill().is_err());
}

#[tokio::test]
async fn a_child_that_survives_its_owner_is_an_orphan() {
    let _alone = ONE_AT_A_TIME.lock().await;
    let mut child = shell("read line; exit 3").surviving_drop();
    let (input, process) = (child.stdin.take(), Process::open(child.process().pid));
    drop(child);
    drop(input);
    process.ended().await;
    assert_eq!(reaped(process.pid).unwrap().code(), Some(3));
}
