//! `nvidia-cuda-mps-control`: starts the daemon, or sends it the commands on standard input.
#![allow(unsafe_code)]

use std::fs::{self, File, Permissions};
use std::io::{self, Error, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process;

use mps_shim_sim::channel::Channel;
use mps_shim_sim::machine;
use mps_shim_sim::protocol::Caller;
use nix::sys::stat::Mode;
use nix::unistd::{self, ForkResult};

use crate::daemon::Daemon;
use crate::dialect;
use crate::log::{self, control_log};
use crate::protocol3::COMPLAINT;

const PID_FILE: &str = "nvidia-cuda-mps-control.pid";
const LOCK: &str = "control_lock";
const FILES: [(&str, u32); 5] = [
    ("control", 0o666),
    (LOCK, 0o666),
    ("control_privileged", 0o755),
    ("log", 0o777),
    (PID_FILE, 0o666),
];

pub fn main(arguments: &[&str]) -> io::Result<()> {
    let (flag, arguments) = match arguments {
        ["-p" | "--protocol", number, rest @ ..] if dialect::has_protocol_3() => (*number, rest),
        all => ("2", all),
    };
    let protocol = machine::setting::<String>("CUDA_MPS_PROTOCOL_VERSION").unwrap_or(flag.into());
    let is_v3 = dialect::has_protocol_3() && protocol == "3";
    if dialect::has_protocol_3() && arguments.first().is_some_and(|it| !it.starts_with('-')) {
        return send_commands([Ok(arguments.join(" "))]);
    }
    let (mut background, mut multi_user) = (None, false);
    for &argument in arguments {
        match argument {
            "-d" | "--daemon" => background = Some(true),
            // The real program spells it so.
            "-f" | "--forground" => background = Some(false),
            "-m" | "--multiuser" if is_v3 => multi_user = true,
            "-M" | "--multiuser-server" | "-multiuser-server"
                if !is_v3 && dialect::has_multi_user() =>
            {
                multi_user = true
            }
            "-v" | "-h" | "--help" => {
                help(is_v3);
                return Ok(());
            }
            _ => return Err(Error::other(format!("Unknown option {argument}"))),
        }
    }
    match background {
        Some(background) => run_daemon(background, multi_user, is_v3),
        None => send_commands(io::stdin().lines()),
    }
}

fn help(is_v3: bool) {
    println!("Simulated CUDA MPS Control. Binary version: {}", machine::cuda_version());
    if is_v3 {
        println!("OPTIONS: -d,--daemon  -f,--foreground  -m,--multiuser  -p,--protocol");
        println!("MODULES: server  namespace  client");
    } else if dialect::has_multi_user() {
        println!("OPTIONS: -d,--daemon  -f,--forground  -M,--multiuser-server");
    }
}

fn send_commands(commands: impl IntoIterator<Item = io::Result<String>>) -> io::Result<()> {
    let daemon = Channel::call_daemon(&machine::pipe_directory(), &Caller::Tool)
        .map_err(|_| Error::other("Cannot find MPS control daemon process"))?;
    for command in commands {
        let (lines, _): (Vec<String>, _) = daemon
            .send(&command?, &[])
            .and_then(|()| daemon.receive())
            .map_err(|_| Error::other("Cannot send command to MPS control daemon process"))?;
        if let Some(complaint) = lines.iter().find(|line| line.starts_with(COMPLAINT)) {
            return Err(Error::other(complaint.clone()));
        }
        lines.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
    }
    Ok(())
}

fn run_daemon(background: bool, multi_user: bool, is_v3: bool) -> io::Result<()> {
    let directory = machine::pipe_directory();
    let (mut pid_file, listener, _kept_open) = occupy(&directory)?;
    let mut server_log = None;
    if background {
        // SAFETY: this process has one thread.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            return write!(pid_file, "{child}");
        }
        unistd::setsid()?;
        unistd::dup2_stdin(File::open("/dev/null")?)?;
        let control_log = log::open("control.log")?;
        unistd::dup2_stdout(&control_log)?;
        unistd::dup2_stderr(&control_log)?;
        server_log = Some(log::open("server.log")?);
    } else {
        write!(pid_file, "{}", process::id())?;
    }
    let shown = directory.display();
    control_log!("Starting control daemon using socket {shown}/control");
    control_log!(
        "To connect CUDA applications to this daemon, set env CUDA_MPS_PIPE_DIRECTORY={shown}"
    );
    control_log!("CUDA MPS Control binary version: {}", machine::cuda_version());
    Daemon::new(multi_user, is_v3, server_log).serve(&listener)?;
    // Like the real one, it leaves its sockets behind.
    ["log", PID_FILE].iter().try_for_each(|name| fs::remove_file(directory.join(name)))
}

/// Makes the pipe directory's files, in place of any that a dead daemon left.
fn occupy(directory: &Path) -> io::Result<(File, Channel, (File, Channel))> {
    fs::create_dir_all(directory)?;
    let lock = File::options().create(true).append(true).open(directory.join(LOCK))?;
    lock.try_lock().map_err(|_| Error::other("An instance of this daemon is already running"))?;
    for (name, _) in FILES.iter().filter(|(name, _)| *name != LOCK) {
        let _ = fs::remove_file(directory.join(name));
    }
    let pid_file = File::create(directory.join(PID_FILE))?;
    unistd::mkfifo(&directory.join("log"), Mode::S_IRWXU)?;
    // A path can have room for `control` and none for this name, which nothing here connects to.
    let privileged = Channel::listen(&directory.join("p"))?;
    fs::rename(directory.join("p"), directory.join("control_privileged"))?;
    let listener = Channel::listen(&directory.join("control"))?;
    for (name, mode) in FILES {
        fs::set_permissions(directory.join(name), Permissions::from_mode(mode))?;
    }
    Ok((pid_file, listener, (lock, privileged)))
}
