//! Compares a step's peak memory with its estimate and with what was reserved for it.

use mlx_rs::memory::reset_peak_memory;
use perch_models::working_bytes;

use crate::{MlxMemory, Result};

/// Levels of MLX's active memory around one step.
#[derive(Clone, Copy)]
pub(crate) struct StepMemory {
    pub before: u64,
    /// The highest that the estimate allows.
    pub predicted: u64,
    /// The highest that the reservations allow.
    pub reserved: u64,
    pub peak: u64,
}

/// Runs `work`, which should add at most `estimate` bytes. `unspent` is what the step's sequences
/// have reserved and not yet allocated. The ledger also keeps [`working_bytes`] aside for any step.
pub(crate) fn measured<T>(
    estimate: u64,
    unspent: u64,
    work: impl FnOnce() -> Result<T>,
) -> (Result<T>, StepMemory) {
    let before = MlxMemory::read().active;
    let result = reset_peak_memory().map_err(Into::into).and_then(|()| work());
    let [predicted, reserved] = [estimate, unspent].map(|bytes| before + bytes + working_bytes());
    (result, StepMemory { before, predicted, reserved, peak: MlxMemory::read().peak })
}
