//! `nvidia-smi`, for its two CSV queries.

use std::io::{self, Error};

use mps_shim_sim::machine::{self, GPU_NAME, Gpu, MEMORY_MIB};
use mps_shim_sim::registry::{self, User};

const USAGE: &str = "the simulated nvidia-smi takes only --query-gpu=FIELDS or \
    --query-compute-apps=FIELDS, with --format=csv[,noheader][,nounits] and -i GPUS";
const FIRST_DRIVER_WITH_RECOVERY_ACTION: u32 = 570;

enum Value {
    Text(String),
    Mebibytes(u64),
}

pub fn main(arguments: &[&str]) -> io::Result<()> {
    let line = arguments.join("\n").replace("-i\n", "--id=").replace("--id\n", "--id=");
    let option = |name| line.lines().find_map(|argument| argument.strip_prefix(name));
    let gpus = chosen(option("--id="))?;
    let known = 2 + usize::from(option("--id=").is_some());
    let format = option("--format=").filter(|_| line.lines().count() == known);
    let format = format.ok_or_else(|| Error::other(USAGE))?;
    let unit = if format.contains("nounits") { "" } else { " MiB" };
    let mut rows = Vec::new();
    let fields = if let Some(fields) = option("--query-gpu=") {
        for &gpu in &gpus {
            rows.push(row(fields, unit, |field| gpu_field(gpu, field))?);
        }
        fields
    } else {
        let fields = option("--query-compute-apps=").ok_or_else(|| Error::other(USAGE))?;
        let users =
            registry::living().flat_map(|record| [record.owner].into_iter().chain(record.clients));
        for user in users {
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

fn chosen(names: Option<&str>) -> io::Result<Vec<Gpu>> {
    let all = machine::gpus();
    let named = |name| Some(all[machine::find(&all, name)?]);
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
    let driver = machine::driver_version();
    let major = driver.split('.').next().and_then(|major| major.parse().ok());
    Some(Value::Text(match field {
        "index" => gpu.0.to_string(),
        "uuid" | "gpu_uuid" => gpu.uuid(),
        "name" | "gpu_name" => GPU_NAME.into(),
        "driver_version" => driver,
        "compute_mode" => registry::compute_mode(gpu),
        "gpu_recovery_action" if major >= Some(FIRST_DRIVER_WITH_RECOVERY_ACTION) => {
            registry::condition(gpu, "recovery-action").unwrap_or_else(|| "None".into())
        }
        "memory.total" => return Some(Value::Mebibytes(MEMORY_MIB)),
        "memory.used" => return Some(Value::Mebibytes(registry::used_mib(gpu))),
        "memory.free" => return Some(Value::Mebibytes(MEMORY_MIB - registry::used_mib(gpu))),
        _ => return None,
    }))
}

fn user_field(user: &User, gpu: Gpu, field: &str) -> Option<Value> {
    Some(Value::Text(match field {
        "gpu_uuid" => gpu.uuid(),
        "pid" => user.pid.to_string(),
        "process_name" | "name" => user.program.clone(),
        "used_memory" | "used_gpu_memory" => return Some(Value::Mebibytes(user.used_mib(gpu))),
        _ => return None,
    }))
}
