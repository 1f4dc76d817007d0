//! The expendable child that loads CUDA, so that the shim itself never has to.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_probe::{BeatKernel, Context, Device, Driver, Error, is_loaded};
use mps_shim_protocol::{Code, DISMISSAL, DeviceNode, INJECTION_VARIABLE, PROBE_NAME};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, raise};

use crate::PipeDirectory;
use crate::probe::STEP_GRACE;
use crate::progress::{DriverError, Library, Progress, SeenContext, SeenGpu, Step};

/// The PTX compiler is missing, or switched off. A workload with compiled kernels needs none.
const NO_COMPILER: [Code; 2] = [Code(221), Code(223)];
/// How long a probe whose parent was killed has to finish its step, after which it leaves by
/// itself.
const ORPHAN_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Hold a small context on each GPU until dismissed
    #[arg(long, conflicts_with = "init_only")]
    resident: bool,
    /// Create no context, and so take no client slot
    #[arg(long)]
    init_only: bool,
}

pub fn run(args: Args) -> Outcome {
    prctl::set_name(PROBE_NAME)?;
    let attaching = end_when_dismissed(if args.resident { STEP_GRACE } else { ORPHAN_GRACE })?;
    if args.resident {
        return stay_resident(attaching);
    }

    let mut seen = Progress { denied: PipeDirectory::locate().is_denied(), ..Progress::default() };
    match attach(&mut seen, args.init_only) {
        Ok(()) => announce(&mut seen, Step::Done),
        Err(error) => {
            seen.error = Some(DriverError { code: error.code(), text: error.to_string() });
            let step = seen.step;
            announce(&mut seen, step);
        }
    }
    Ok(if seen.error.is_none() { Exit::SUCCESS } else { Exit::MpsUnavailable })
}

/// Kills the probe when it gets the dismissal signal, which its parent's death also sends. A death
/// in the handshake would leave the server closed to new clients, so the kill first waits, for at
/// most `grace`, until the returned sender is dropped.
fn end_when_dismissed(grace: Duration) -> io::Result<mpsc::Sender<()>> {
    let dismissal = Signal::try_from(DISMISSAL)?;
    SigSet::from(dismissal).thread_block()?;
    // A parent that died before this call is noticed by the first write to it.
    prctl::set_pdeathsig(dismissal)?;
    let (attaching, attached) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let _ = SigSet::from(dismissal).wait();
        let _ = attached.recv_timeout(grace);
        raise(Signal::SIGKILL)
    })?;
    Ok(attaching)
}

fn stay_resident(attaching: mpsc::Sender<()>) -> Outcome {
    let _contexts = small_contexts().map_err(|error| {
        let advice = "run `mps-shim doctor` here to find the cause";
        Failure::new(Exit::MpsUnavailable, format!("resident probe: {error}; {advice}"))
    })?;
    drop(attaching);
    loop {
        thread::park();
    }
}

fn small_contexts() -> Result<Vec<Context>, Error> {
    let driver = Driver::load()?;
    driver.init()?;
    let open = |device: Device| {
        let context = device.open_context()?;
        context.shrink().map(|()| context)
    };
    driver.devices()?.into_iter().map(open).collect()
}

fn attach(seen: &mut Progress, init_only: bool) -> Result<(), Error> {
    announce(seen, Step::Load);
    let driver = Driver::load()?;
    seen.library = Some(Library {
        path: driver_file(),
        cuda_version: driver.cuda_version().ok(),
        records_contexts: driver.can_record_contexts(),
    });

    announce(seen, Step::Init);
    driver.init()?;
    seen.agent_loaded =
        env::var_os(INJECTION_VARIABLE).is_some_and(|path| !path.is_empty() && is_loaded(&path));
    seen.uvm_descriptors = uvm_descriptors();

    announce(seen, Step::Devices);
    let devices = driver.devices()?;
    if devices.is_empty() {
        return Err(Error::Call { call: "cuDeviceGetCount", code: Code::NO_DEVICE });
    }
    seen.gpus = devices.iter().copied().map(describe).collect::<Result<_, _>>()?;
    // A context outside MPS would take time and memory from the tenants, and prove nothing.
    if init_only || seen.under_mps() == Some(false) {
        return Ok(());
    }

    for (index, device) in devices.into_iter().enumerate() {
        announce(seen, Step::Context);
        let context = device.open_context()?;
        let memory = context.memory()?;
        announce(seen, Step::Kernel);
        let no_compiler = match beat(&context) {
            Err(Error::Call { code, .. }) if NO_COMPILER.contains(&code) => Some(code),
            other => other.map(|()| None)?,
        };
        seen.gpus[index].context = Some(SeenContext {
            free_bytes: memory.free,
            total_bytes: memory.total,
            multiprocessors: device.multiprocessors()?,
            no_compiler,
        });
    }
    Ok(())
}

fn describe(device: Device) -> Result<SeenGpu, Error> {
    let under_mps = match device.is_under_mps() {
        // "Invalid value": this driver does not know the attribute.
        Err(Error::Call { code: Code(1), .. }) => None,
        other => Some(other?),
    };
    Ok(SeenGpu { uuid: device.uuid()?, name: device.name()?, under_mps, context: None })
}

fn beat(context: &Context) -> Result<(), Error> {
    BeatKernel::load(context)?.launch(context, &context.stream()?)?;
    context.synchronize()
}

fn announce(seen: &mut Progress, step: Step) {
    seen.step = step;
    // The first newline ends whatever an injected library has left unfinished on this stream.
    let written = serde_json::to_string(seen)
        .map_err(io::Error::from)
        .and_then(|line| io::stdout().write_all(format!("\n{line}\n").as_bytes()));
    if written.is_err() {
        std::process::exit(Exit::Shim.code().into());
    }
}

fn uvm_descriptors() -> Vec<PathBuf> {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .filter(|target| DeviceNode::of(target.as_os_str().as_bytes()) == Some(DeviceNode::Uvm))
        .collect()
}

/// Which of the machine's copies the loader chose.
fn driver_file() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libcuda.so"))?;
    Some(line[line.find('/')?..].to_owned())
}
