//! `nvidia-smi`, for its list and its two CSV queries.

use std::io::{self, Error};
use std::process;

use mps_shim_sim::machine::{self, Card, GPU_NAME, Gpu, MEMORY_MIB};
use mps_shim_sim::registry::{self, User};

const USAGE: &str = "the simulated nvidia-smi takes only -L, or --query-gpu=FIELDS or \
    --query-compute-apps=FIELDS, with --format=csv[,noheader][,nounits] and -i GPUS";
/// Older ones give up at a lost card. Where the change came is a guess.
const FIRST_DRIVER_TO_PASS_A_LOST_CARD: u32 = 570;
const GPU_IS_LOST: i32 = 15;
const MIG_PARENT: &str = "GPU-51a0ffff-0000-4000-8000-00000000ffff";

enum Value {
    Text(String),
    Mebibytes(u64),
}

pub fn main(arguments: &[&str]) -> io::Result<()> {
    let line = arguments.join("\n").replace("-i\n", "--id=").replace("--id\n", "--id=");
    let option = |name| line.lines().find_map(|argument| argument.strip_prefix(name));
    if option("-L").is_some() && option("--id=").is_some() {
        return Err(Error::other("Option -i is not valid for this command"));
    }
    // It opens every card, whichever it is asked about.
    let _nodes: Vec<_> = machine::gpus().into_iter().map(registry::open_card).collect();
    let gpus = chosen(option("--id="))?;
    gpus.iter().copied().for_each(registry::wait_while_hanging);
    let (lost, gpus): (Vec<_>, Vec<_>) = gpus.into_iter().partition(|&gpu| registry::is_lost(gpu));
    for Gpu(index) in &lost {
        println!(
            "Unable to determine the device handle for GPU{index}: 0000:{:02X}:00.0: Unknown Error",
            index + 1
        );
    }
    let others = line.lines().count() - usize::from(option("--id=").is_some());
    match option("--format=") {
        None if others == 1 && option("-L") == Some("") => list(&gpus),
        Some(_)
            if !lost.is_empty() && machine::driver_major() < FIRST_DRIVER_TO_PASS_A_LOST_CARD => {}
        Some(format) if others == 2 => {
            query(&gpus, format, option("--query-gpu="), option("--query-compute-apps="))?
        }
        _ => return Err(Error::other(USAGE)),
    }
    if lost.is_empty() { Ok(()) } else { process::exit(GPU_IS_LOST) }
}

fn query(
    gpus: &[Gpu],
    format: &str,
    of_gpus: Option<&str>,
    of_users: Option<&str>,
) -> io::Result<()> {
    let unit = if format.contains("nounits") { "" } else { " MiB" };
    let mut rows = Vec::new();
    let fields = if let Some(fields) = of_gpus {
        for &gpu in gpus.iter().filter(|gpu| machine::card() != Card::Mig || gpu.0 == 0) {
            rows.push(row(fields, unit, |field| gpu_field(gpu, field))?);
        }
        fields
    } else {
        let fields = of_users.ok_or_else(|| Error::other(USAGE))?;
        for user in registry::users() {
            for &gpu in user.gpus.iter().filter(|gpu| gpus.contains(gpu)) {
                rows.push(row(fields, unit, |field| user_field(&user, gpu, field))?);
            }
        }
        fields
    };
    if !format.contains("noheader") {
        println!("{}", fields.replace(',', ", "));
    }
    rows.iter().for_each(|row| println!("{row}"));
    Ok(())
}

fn list(gpus: &[Gpu]) {
    for &gpu in gpus {
        if machine::card() != Card::Mig || gpu.0 == 0 {
            println!("GPU {}: {GPU_NAME} (UUID: {})", gpu.0, card_uuid(gpu));
        }
        if machine::card() == Card::Mig {
            println!("  MIG 1g.10gb     Device {:2}: (UUID: {})", gpu.0, gpu.uuid());
        }
    }
}

fn card_uuid(gpu: Gpu) -> String {
    if machine::card() == Card::Mig { MIG_PARENT.into() } else { gpu.uuid() }
}

fn chosen(names: Option<&str>) -> io::Result<Vec<Gpu>> {
    let all = machine::gpus();
    let named =
        |name| Some(all[machine::find(&all, name).filter(|_| machine::card() != Card::Mig)?]);
    // The instances of a MIG card all have its index.
    let names =
        names.filter(|&names| machine::card() != Card::Mig || ![MIG_PARENT, "0"].contains(&names));
    let gpus = names.map_or(Some(all.clone()), |names| names.split(',').map(named).collect());
    gpus.filter(|gpus| !gpus.is_empty()).ok_or_else(|| Error::other("No devices were found"))
}

fn row(fields: &str, unit: &str, value: impl Fn(&str) -> Option<Value>) -> io::Result<String> {
    let cell = |field| match value(field) {
        Some(Value::Text(text)) => Ok(text),
        Some(Value::Mebibytes(size)) => Ok(format!("{size}{unit}")),
        None => Err(Error::other(format!("Field \"{field}\" is not a valid field to query."))),
    };
    Ok(fields.split(',').map(cell).collect::<io::Result<Vec<_>>>()?.join(", "))
}

fn gpu_field(gpu: Gpu, field: &str) -> Option<Value> {
    Some(Value::Text(match field {
        "index" => gpu.0.to_string(),
        "uuid" | "gpu_uuid" => card_uuid(gpu),
        "name" | "gpu_name" => GPU_NAME.into(),
        "driver_version" => machine::driver_version(),
        _ if machine::card() == Card::Orin => "[N/A]".into(),
        "mig.mode.current" if machine::card() == Card::Mig => "Enabled".into(),
        "mig.mode.current" => "Disabled".into(),
        "compute_mode" => registry::compute_mode(gpu),
        "gpu_recovery_action" => registry::recovery_action(gpu)?,
        "memory.total" => return Some(Value::Mebibytes(MEMORY_MIB)),
        "memory.used" => return Some(Value::Mebibytes(registry::used_mib(gpu))),
        "memory.free" => return Some(Value::Mebibytes(MEMORY_MIB - registry::used_mib(gpu))),
        _ => return None,
    }))
}

fn user_field(user: &User, gpu: Gpu, field: &str) -> Option<Value> {
    Some(Value::Text(match field {
        _ if machine::card() == Card::Orin => "[N/A]".into(),
        "gpu_uuid" => card_uuid(gpu),
        "pid" => user.pid.to_string(),
        "process_name" | "name" => user.program.clone(),
        "used_memory" | "used_gpu_memory" => return Some(Value::Mebibytes(user.used_mib(gpu))),
        _ => return None,
    }))
}
