//! What each of the drill's CUDA processes needs in order to run kernels.

use std::thread;
use std::time::Duration;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_probe::{Context, DeviceMemory, Driver, Result, SpinKernel, Stream};

const SHORT_KERNEL: Duration = Duration::from_millis(1);

/// Dropping it waits for its work, however the drop came about, and only then ends the context.
pub struct Worker {
    pub context: Context,
    pub stream: Stream,
    pub memory: DeviceMemory,
    kernel: SpinKernel,
}

impl Worker {
    /// Attaches to MPS and loads the kernel, but launches nothing.
    pub fn attach(
        memory: impl FnOnce(&Context) -> Result<DeviceMemory>,
    ) -> std::result::Result<Self, Failure> {
        let unavailable = |why| Failure::new(Exit::MpsUnavailable, why);
        let driver = Driver::load()?;
        driver.init()?;
        let device = *driver.devices()?.first().ok_or_else(|| unavailable("no GPU is visible"))?;
        // Older drivers cannot tell; the drill also looks for its neighbours among the server's clients.
        if device.is_under_mps() == Ok(false) {
            return Err(unavailable("the driver runs this process outside MPS"));
        }
        let context = device.open_context()?;
        let (kernel, stream) = (SpinKernel::load(&context)?, context.stream()?);
        Ok(Self { memory: memory(&context)?, kernel, stream, context })
    }

    pub fn launch(&self, word: usize, length: Duration) -> Result<()> {
        self.kernel.launch(&self.context, &self.stream, &self.memory, word, length)
    }

    pub fn run_one(&self, word: usize) -> Result<()> {
        self.launch(word, SHORT_KERNEL)?;
        self.finish()
    }

    fn finish(&self) -> Result<()> {
        while !self.context.is_idle(&self.stream)? {
            thread::sleep(SHORT_KERNEL);
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
