//! Everything that must be in place before the workload starts.

use std::cell::RefCell;
use std::ffi::OsString;
use std::rc::Rc;

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_linux::Terminal;
use mps_shim_policy::Machine;
use mps_shim_preflight::agent_library::AgentLibrary;
use mps_shim_preflight::gate::Gate;
use mps_shim_protocol::LINK_VARIABLE;
use mps_shim_serve::{http, socket};
use nix::sys::prctl;
use nix::unistd::getpid;
use tokio::sync::mpsc::unbounded_channel;

use super::agents::Agents;
use super::routes::Routes;
use super::supervisor::{Supervisor, accept_unprotected};
use super::tenant::Tenant;
use super::{identity, messages, metrics, notify, signals};
use crate::processes::Processes;
use crate::settings::Settings;
use crate::spawn::Launcher;

pub async fn run(settings: Settings, command: Vec<OsString>) -> Outcome {
    let (rules, timing) = settings.resolve()?;
    let share = settings.share.resolve()?;
    let (inputs, receiver) = unbounded_channel();
    signals::catch(&rules.stop_on, inputs.clone()).map_err(cannot("catch signals"))?;
    prctl::set_child_subreaper(true).map_err(cannot("become a subreaper"))?;
    messages::timeline(&rules);
    settings.user.inspect(|user| user.take_over_standard_streams());
    if std::env::var_os(LINK_VARIABLE).is_some() {
        tracing::warn!(
            "this shim runs below another, which will freeze its clients on a stop; use only one"
        );
    }

    let library = match AgentLibrary::place() {
        Ok(library) => Some(library),
        Err(error) => {
            accept_unprotected(rules.on_unprotected, &error.to_string()).map(|()| None)?
        }
    };
    let agent_variables = library.iter().flat_map(AgentLibrary::variables).collect::<Vec<_>>();
    let (agents, link) =
        Agents::listen(timing, inputs.clone()).map_err(cannot("listen for agents"))?;
    let notify_socket = notify::listen(inputs.clone()).map_err(cannot("listen for sd_notify"))?;
    let own_variables = [
        (LINK_VARIABLE, link),
        ("NOTIFY_SOCKET", notify_socket),
        ("MPS_SHIM_PID", getpid().to_string()),
    ];
    let variables = agent_variables
        .iter()
        .cloned()
        .chain(own_variables.map(|(name, value)| (name.into(), value.into())))
        .collect();

    let hello = identity::hello(&settings, share, timing.stop);
    let routes = Routes::new(hello, settings.start_timeout, inputs.clone());
    let on_unprotected = rules.on_unprotected;
    let tenant = Rc::new(Tenant {
        machine: RefCell::new(Machine::new(rules)),
        processes: RefCell::new(Processes::new()),
        inputs,
        beat_seconds: metrics::beat_histogram(),
        waits: RefCell::default(),
        share: RefCell::default(),
        name: settings.name,
        user: settings.user,
        waits_for_ready: settings.wait_for_ready,
        command: command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
        launcher: RefCell::new(Launcher { user: settings.user, variables }),
        routes,
    });
    if let Err(failure) = socket::serve(tenant.clone(), tenant.name.as_deref(), settings.user) {
        tracing::warn!(
            "status, health, stop and exec will not find this shim: {}",
            failure.message
        );
    }
    if let Some(address) = settings.listen {
        http::serve(tenant.clone(), address)?;
    }

    let supervisor = Supervisor {
        tenant,
        command,
        gate: Gate {
            mode: settings.mps,
            timeout: settings.start_timeout,
            cell: settings.cell,
            user: settings.user,
            agent_variables,
        },
        at_gate: None,
        on_unprotected,
        wants_resident_probe: settings.resident_probe,
        agents,
        terminal: Terminal::controlling(),
        gpu_opens: None,
        _library: library,
    };
    supervisor.run(receiver).await
}

fn cannot<E: std::error::Error>(what: &'static str) -> impl Fn(E) -> Failure {
    move |error| {
        Failure::new(
            Exit::Shim,
            format!("cannot {what}: {error}; check the container's limits and seccomp profile"),
        )
    }
}
