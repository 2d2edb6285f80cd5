//! The engine's options, and the guards that confine a panic to one step.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::{Error, Result};

/// The kinds of step that the engine takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Load,
    Restore,
    Encode,
    Prefill,
    Decode,
    Draft,
    Save,
    /// Embedding or reranking.
    Embed,
    Transcribe,
    /// Each round of the worker's loop that has a running sequence. It is outside any guard, so a
    /// panic in the probe restarts the engine. An error from the probe is ignored.
    Schedule,
}

/// Called after each step, so that tests can fail or pause it.
pub type Probe = Arc<dyn Fn(Stage) -> Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub struct EngineOptions {
    /// Overrides the prefill chunk size, which otherwise follows from a model's shapes.
    pub chunk_tokens: Option<usize>,
    /// Proposes this many draft tokens at each step, even if that slows decoding down.
    pub draft_depth: Option<usize>,
    /// Metal's recommended working set. MLX may keep that much out of swap.
    pub working_set: Option<u64>,
    pub probe: Option<Probe>,
}

impl EngineOptions {
    /// Runs one step, so that a panic in it fails that step alone.
    pub(crate) fn guarded<T>(&self, stage: Stage, work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_panic(|| {
            let done = work()?;
            self.probe.as_ref().map_or(Ok(()), |probe| probe(stage)).map(|()| done)
        })
        .flatten()
    }

    /// Guards a write to the prefix cache. A failure costs a later cache miss, and not the request.
    pub(crate) fn saving(&self, save: impl FnOnce()) {
        let outcome = self.guarded(Stage::Save, || {
            save();
            Ok(())
        });
        outcome.unwrap_or_else(|error| tracing::warn!("a prefix was not cached: {error}"));
    }
}

/// Turns a panic into a device error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Error::Device(format!("internal error: {}", message.unwrap_or("unknown")))
    })
}
