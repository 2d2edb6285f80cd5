//! Convolution and recurrent state, whose size does not depend on the length. It cannot be trimmed,
//! so a speculative step keeps its inputs, and the accepted tokens are run again.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};

use crate::backend::{DeltaInputs, backend};
use crate::ops::ArrayExt;

/// The last few inputs of a convolution or a pooling.
#[derive(Debug)]
pub(crate) struct ConvState {
    /// `[rows, channels]`
    pub shape: [i32; 2],
    /// `None` before the first token.
    pub rows: Option<Array>,
    undo: Option<Array>,
}

impl ConvState {
    pub fn new(shape: [i32; 2]) -> Self {
        Self { shape, rows: None, undo: None }
    }

    pub fn take(&mut self, dtype: Dtype) -> Result<Array> {
        self.rows.take().map_or_else(|| ops::zeros_dtype(&self.shape, dtype), Ok)
    }

    /// Keeps the old state followed by the speculative rows, for [`Self::commit`].
    pub fn keep_for_undo(&mut self, window: Array) {
        self.undo.get_or_insert(window);
    }

    /// Advances the state by `rows`. Returns the old state followed by `rows`.
    pub fn extend(&mut self, rows: &Array, is_speculative: bool) -> Result<Array> {
        let window = ops::concatenate(&[&self.take(rows.dtype())?, rows], 0)?;
        self.keep(&window, rows.dim(0))?;
        if is_speculative {
            self.keep_for_undo(window.clone());
        }
        Ok(window)
    }

    fn keep(&mut self, window: &Array, tokens: i32) -> Result<()> {
        self.rows = Some(window.narrow(0, tokens..tokens + self.shape[0])?.contiguous()?);
        Ok(())
    }

    /// Keeps the first `kept` speculative tokens, or with `None` all of them.
    pub fn commit(&mut self, kept: Option<i32>) -> Result<()> {
        self.undo.take().zip(kept).map_or(Ok(()), |(window, kept)| self.keep(&window, kept))
    }
}

/// The gated delta rule's recurrent state.
#[derive(Debug)]
pub(crate) struct RecurrentState {
    /// `[heads, value_dim, key_dim]`
    pub shape: [i32; 3],
    /// In float32. `None` before the first token.
    pub matrix: Option<Array>,
    undo: Option<(Array, DeltaInputs)>,
}

impl RecurrentState {
    pub fn new(shape: [i32; 3]) -> Self {
        Self { shape, matrix: None, undo: None }
    }

    pub fn take(&mut self) -> Result<Array> {
        self.matrix.take().map_or_else(|| ops::zeros_dtype(&self.shape, Dtype::Float32), Ok)
    }

    pub fn keep_for_undo(&mut self, before: Array, inputs: DeltaInputs) {
        self.undo.get_or_insert((before, inputs));
    }

    /// Runs the delta rule. Returns its output, `[tokens, heads, value_dim]`.
    pub fn run(&mut self, inputs: DeltaInputs, is_speculative: bool) -> Result<Array> {
        let before = self.take()?;
        let (read, after) = backend(&before).delta_rule(&inputs, &before)?;
        self.matrix = Some(after);
        if is_speculative {
            self.keep_for_undo(before, inputs);
        }
        Ok(read)
    }

    /// Keeps the first `kept` speculative tokens, or with `None` all of them.
    pub fn commit(&mut self, kept: Option<i32>) -> Result<()> {
        let Some(((before, inputs), kept)) = self.undo.take().zip(kept) else { return Ok(()) };
        self.matrix = Some(before);
        if kept > 0 {
            self.run(inputs.rows(0..kept)?, false)?;
        }
        Ok(())
    }
}
