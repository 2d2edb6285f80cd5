//! MLX allocates as it schedules, far ahead of the device, so left alone its peak depends on a
//! race. Waiting at known points makes the peak something that can be priced.

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::device::Device;
use crate::work;

/// Keeps what is alive within the current piece of work plus [`Device::run_ahead_bytes`].
pub(crate) struct Pacer {
    pub device: Device,
    /// The temporaries of earlier pieces, and the attention scores, that have not been waited for.
    behind: u64,
    current: u64,
    results: Vec<Array>,
    /// How many of those the device has been started on.
    submitted: usize,
}

impl Pacer {
    pub fn new(device: Device) -> Self {
        Self { device, behind: 0, current: 0, results: Vec::new(), submitted: 0 }
    }

    /// Starts a piece, such as half a block, whose temporaries take `bytes`.
    pub fn begin(&mut self, bytes: u64) -> Result<()> {
        self.behind += std::mem::replace(&mut self.current, bytes);
        self.spend(0)
    }

    /// Comes before work that takes `bytes` beside the piece's own.
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        if self.behind + bytes > self.device.run_ahead_bytes() {
            work::wait(&std::mem::take(&mut self.results))?;
            (self.behind, self.submitted) = (0, 0);
        }
        self.behind += bytes;
        Ok(())
    }

    /// Starts the device on what has been noted, and does not wait.
    pub fn submit(&mut self) -> Result<()> {
        work::submit(&self.results[std::mem::replace(&mut self.submitted, self.results.len())..])
    }

    /// A result whose evaluation frees the temporaries behind it.
    pub fn note(&mut self, result: Array) -> Array {
        self.results.push(result.clone());
        result
    }
}
