//! What `doctor` says of a tenant's share, by what its probe has measured under it.

use mps_shim_protocol::share::{InForce, Priority, mebibytes};

use crate::check::Outlook::Lasting;
use crate::check::{Check, Id};
use crate::progress::SeenGpu;

pub fn check(in_force: &InForce, gpus: &[SeenGpu]) -> [Check; 3] {
    let contexts = || gpus.iter().filter_map(|gpu| gpu.context.as_ref());
    let free = contexts().map(|it| it.free_bytes).max();
    let multiprocessors = contexts().map(|it| it.multiprocessors).max();
    [budget(in_force, free), priority(in_force), share(in_force, multiprocessors)]
}

fn budget(in_force: &InForce, free: Option<u64>) -> Check {
    let id = Id::Budget;
    let Some(bytes) = in_force.share.budget_bytes else { return id.pass("none") };
    let measured =
        free.map(|it| format!("; a process can allocate {} beyond its context", mebibytes(it)));
    let (budget, measured) = (mebibytes(bytes), measured.unwrap_or_default());
    match &in_force.why_not_reserved {
        _ if free > Some(bytes) => id.fail(
            Lasting,
            format!("the driver does not cap a process at {budget}{measured}"),
            "use a GPU from Volta on, under MPS",
        ),
        Some(why) => id.warn(
            format!("{budget} is only a cap on each process, since {why}{measured}"),
            "run the tenant with `mps-shim run`, under `mps-shim daemon`, on a whole GPU",
        ),
        None => id
            .pass(format!("{budget} for all processes together, reserved by the daemon{measured}")),
    }
}

fn priority(in_force: &InForce) -> Check {
    let id = Id::Priority;
    match (in_force.share.priority, &in_force.why_no_priority) {
        (_, Some(why)) => id.warn(
            format!("normal, though high was asked for, since {why}"),
            "remove that cause, and start the tenant again",
        ),
        (Priority::High, None) => id.pass("high, on an MPS server apart from the other tenants"),
        (priority, None) => id.pass(priority),
    }
}

fn share(in_force: &InForce, multiprocessors: Option<i32>) -> Check {
    let asked = in_force.share.share_percent.map_or("none".into(), |it| format!("{it}%"));
    let measured = multiprocessors.map(|it| format!("; a process gets {it} multiprocessors"));
    Id::Share.pass(asked + &measured.unwrap_or_default())
}
