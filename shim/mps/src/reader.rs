//! Reads one card by itself, so that a card that is lost or hangs affects no other.

use mps_shim_protocol::Gpu;

use super::card::is_mig;
use super::smi;
use super::usage::{ReadError, Usage};

pub struct Reader {
    gpu: Gpu,
}

impl Reader {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu }
    }

    pub async fn read(&mut self) -> Result<Usage, ReadError> {
        if is_mig(&self.gpu) {
            return Ok(Usage::without_figures(self.gpu.clone()));
        }
        smi::usage(&self.gpu).await
    }
}
