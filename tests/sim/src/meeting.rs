//! Kernels that wait for their peers'. The real kernel gives up after a while, so that it is harmless
//! on a GPU. Here it waits for ever, as a collective does.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// The ranks' words in a block of shared memory. Each holds the last round that its rank has launched.
#[derive(Clone, Copy, Default)]
pub struct Meeting {
    pub offset: u64,
    pub ranks: u64,
    pub round: u64,
}

impl Meeting {
    pub fn arrive(self, memory: &File, rank: u64) {
        let _ = memory.write_all_at(&self.round.to_ne_bytes(), self.offset + 8 * rank);
    }

    pub fn have_all_come(self, memory: &File) -> bool {
        (0..self.ranks).all(|rank| {
            let mut word = [0; 8];
            let _ = memory.read_exact_at(&mut word, self.offset + 8 * rank);
            u64::from_ne_bytes(word) >= self.round
        })
    }
}
