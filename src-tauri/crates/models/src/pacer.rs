//! MLX allocates as it schedules, far ahead of the device, so left alone its peak depends on a
//! race. Handing work over at known points makes the peak something that can be estimated.
//!
//! A CPU is simply waited for. A GPU always keeps one submission to work on, while the one before
//! it is waited for, so two are alive at once.

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::device::Device;
use crate::work;

/// Keeps what is alive within [`Device::peak_of`] the pieces, plus [`Device::working_room`].
pub(crate) struct Pacer {
    pub device: Device,
    /// The temporaries that have been built since the last hand-over. On a CPU, `current` is not
    /// yet among them.
    behind: u64,
    current: u64,
    results: Vec<Array>,
    /// How many of those a CPU has been started on.
    started: usize,
}

impl Pacer {
    pub fn new(device: Device) -> Self {
        Self { device, behind: 0, current: 0, results: Vec::new(), started: 0 }
    }

    /// Starts a piece, such as half a block, whose temporaries take `bytes`.
    pub fn begin(&mut self, bytes: u64) -> Result<()> {
        if self.device.is_metal() {
            return self.spend(bytes);
        }
        self.behind += std::mem::replace(&mut self.current, bytes);
        self.spend(0)
    }

    /// Comes before work that takes `bytes` beside the piece's own.
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        if self.behind + bytes > self.device.submission_bytes() {
            self.hand_over()?;
        }
        self.behind += bytes;
        Ok(())
    }

    fn hand_over(&mut self) -> Result<()> {
        let results = std::mem::take(&mut self.results);
        (self.behind, self.started) = (0, 0);
        if self.device.is_metal() { work::submit(&results) } else { work::wait(&results) }
    }

    /// Starts the device on what has been noted, and leaves it running.
    pub fn submit(&mut self) -> Result<()> {
        if self.device.is_metal() {
            return self.hand_over();
        }
        work::start(&self.results[std::mem::replace(&mut self.started, self.results.len())..])
    }

    /// Evaluates the copy of a large buffer by itself, so that one old buffer is alive at a time.
    /// MLX would keep the old ones for reuse, though nothing asks for their size again.
    pub fn copy_alone(&mut self, copy: &Array) -> Result<()> {
        self.hand_over()?;
        work::catch_up()?;
        mlx_rs::memory::clear_cache()?;
        self.note(copy.clone());
        self.hand_over()
    }

    /// Ends the work with `last`. A GPU is left running.
    pub fn finish<'a>(mut self, last: impl Iterator<Item = &'a Array>) -> Result<()> {
        self.results.extend(last.cloned());
        if self.results.is_empty() { Ok(()) } else { self.hand_over() }
    }

    /// A result whose evaluation frees the temporaries behind it.
    pub fn note(&mut self, result: Array) -> Array {
        self.results.push(result.clone());
        result
    }
}
