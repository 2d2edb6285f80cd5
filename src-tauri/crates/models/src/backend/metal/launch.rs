//! Runs a kernel's source on the CPU.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};

use super::Source;

pub(super) struct Kernel(perch_emulator::Kernel);

impl Kernel {
    pub fn new(source: Source) -> Result<Self> {
        let Source { inputs, outputs, header, body, dtype, constants, .. } = source;
        let arguments = [inputs, outputs].concat();
        Ok(Self(perch_emulator::Kernel { arguments, header, body, dtype, constants }))
    }

    /// `threads` is the size of the grid, and of a threadgroup.
    ///
    /// # Safety
    ///
    /// The kernel must stay within its arrays.
    pub unsafe fn launch(
        &self,
        inputs: &[&Array],
        outputs: &[(Vec<i32>, Dtype)],
        threads: [[i32; 3]; 2],
    ) -> Result<Vec<Array>> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(inputs, outputs, threads) }
    }
}
