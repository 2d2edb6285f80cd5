//! Keys and values in buffers that grow in steps and are written in place.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use crate::ops::ArrayExt;

const STEP: usize = 256;
const TOKEN_AXIS: i32 = 2;

#[derive(Debug)]
pub(crate) struct KvCache {
    /// Keys and values, each `[1, kv_heads, capacity, head_dim]`.
    buffers: Option<[Array; 2]>,
    filled: usize,
    window: Option<usize>,
    /// The length that the sequence is known to reach, so that prefill allocates once.
    expected: usize,
}

impl KvCache {
    pub fn new(window: Option<usize>, expected: usize) -> Self {
        Self { buffers: None, filled: 0, window, expected }
    }

    /// The most slots that the buffers have once `length` tokens came, at most `chunk` at a time.
    pub fn capacity(window: Option<usize>, length: usize, chunk: usize) -> usize {
        match window {
            // The spare half step keeps a full window from being moved on every token.
            Some(window) => (length.min(window - 1 + chunk) + STEP / 2).next_multiple_of(STEP),
            None => length.next_multiple_of(STEP),
        }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.buffers.iter().flatten()
    }

    pub fn is_windowed(&self) -> bool {
        self.window.is_some()
    }

    /// The slots that the next token may see.
    pub fn visible(&self) -> std::ops::Range<usize> {
        self.window.map_or(0, |window| self.filled.saturating_sub(window - 1))..self.filled
    }

    /// Stores the new tokens, and gives the keys and values that any of them may see.
    pub fn append(&mut self, keys: &Array, values: &Array) -> Result<(Array, Array)> {
        let added = keys.dim(TOKEN_AXIS) as usize;
        let visible = self.visible().len();
        let [old_keys, old_values] = match self.buffers.take() {
            Some(buffers) if self.filled + added <= buffers[0].dim(TOKEN_AXIS) as usize => buffers,
            outgrown => {
                let length = if self.window.is_some() {
                    visible + added
                } else {
                    self.expected.max(visible + added)
                };
                let spare = (Self::capacity(self.window, length, added) - visible) as i32;
                let kept = (self.filled - visible) as i32..self.filled as i32;
                let grow = |index: usize, like: &Array| {
                    let room =
                        ops::zeros_dtype(&[1, like.dim(1), spare, like.dim(3)], like.dtype())?;
                    let Some(old) = &outgrown else { return Ok(room) };
                    let grown = ops::concatenate(
                        &[old[index].narrow(TOKEN_AXIS, kept.clone())?, room],
                        TOKEN_AXIS,
                    )?;
                    // At once, so that only one layer at a time is held twice.
                    grown.eval().map(|()| grown)
                };
                self.filled = visible;
                [grow(0, keys)?, grow(1, values)?]
            }
        };
        let start = self.filled as i32;
        self.filled += added;
        let [keys, values] = self.buffers.insert([
            old_keys.overwrite(TOKEN_AXIS, start, keys)?,
            old_values.overwrite(TOKEN_AXIS, start, values)?,
        ]);
        let seen = start - visible as i32..self.filled as i32;
        Ok((keys.narrow(TOKEN_AXIS, seen.clone())?, values.narrow(TOKEN_AXIS, seen)?))
    }
}
