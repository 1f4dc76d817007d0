//! Uses what mps-shim-probe made in a context, after that context has been reset.

use std::time::Duration;

use mps_shim_probe::{Context, Device, DeviceMemory, Result, SpinKernel, Stream};

use crate::cuda::Work;
use crate::{Outcome, say};

fn make(context: &Context) -> Result<(Stream, SpinKernel, DeviceMemory)> {
    Ok((context.stream()?, SpinKernel::load(context)?, DeviceMemory::allocate(context)?))
}

pub fn run(device: Device, work: Work) -> Outcome {
    let before = device.open_context()?;
    let old = make(&before)?;
    work.reset()?;
    let context = device.open_context()?;
    let new = make(&context)?;
    for (name, stream, kernel, memory, word) in [
        ("old stream", &old.0, &new.1, &new.2, 0),
        ("old kernel", &new.0, &old.1, &new.2, 0),
        ("old memory", &new.0, &new.1, &old.2, 0),
        ("past the end", &new.0, &new.1, &new.2, 1 << 18),
        ("all new", &new.0, &new.1, &new.2, 0),
    ] {
        match kernel.launch(&context, stream, memory, word, Duration::ZERO) {
            Ok(()) => say!("{name}: launched"),
            Err(error) => say!("{name}: {error}"),
        }
    }
    Ok(context.synchronize()?)
}
