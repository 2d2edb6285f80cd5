//! Something that a layer keeps for each token, such as its keys, in a buffer that grows in steps
//! and is written in place.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use crate::ops::ArrayExt;
use crate::pacer::Pacer;

const STEP: usize = 256;
const TOKEN_AXIS: i32 = 2;

#[derive(Debug, Clone, Copy)]
pub(crate) struct TrackSpec {
    pub heads: i32,
    pub width: i32,
    pub window: Option<usize>,
}

impl TrackSpec {
    pub fn elements_per_token(&self) -> u64 {
        self.heads as u64 * self.width as u64
    }

    /// The most slots that the buffer has once `length` tokens came, at most `chunk` at a time.
    pub fn capacity(&self, length: usize, chunk: usize) -> usize {
        match self.window {
            // The spare half step keeps a full window from being moved on every token.
            Some(window) => (length.min(window - 1 + chunk) + STEP / 2).next_multiple_of(STEP),
            None => length.next_multiple_of(STEP),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Track {
    pub spec: TrackSpec,
    /// `[1, heads, capacity, width]`
    pub buffer: Option<Array>,
    filled: usize,
    /// The length that the sequence is known to reach, so that prefill allocates once.
    expected: usize,
}

impl Track {
    pub fn new(spec: TrackSpec, expected: usize) -> Self {
        Self { spec, buffer: None, filled: 0, expected }
    }

    /// The slots that the next token may see.
    pub fn visible(&self) -> Range<usize> {
        self.spec.window.map_or(0, |window| self.filled.saturating_sub(window - 1))..self.filled
    }

    /// Stores `[1, heads, tokens, width]`, and gives all that any of those tokens may see.
    pub fn append(&mut self, rows: &Array, pacer: &mut Pacer) -> Result<Array> {
        let (added, visible) = (rows.dim(TOKEN_AXIS) as usize, self.visible());
        let needed = visible.len() + added;
        let capacity = self.spec.capacity(
            if self.spec.window.is_some() { needed } else { needed.max(self.expected) },
            added,
        );
        let shape = |slots: usize| [1, self.spec.heads, slots as i32, self.spec.width];
        let buffer = match self.buffer.take() {
            None => {
                ops::zeros_dtype(&shape(capacity), rows.dtype())?.overwrite(TOKEN_AXIS, 0, rows)?
            }
            Some(buffer) if self.filled + added <= buffer.dim(TOKEN_AXIS) as usize => {
                buffer.overwrite(TOKEN_AXIS, self.filled as i32, rows)?
            }
            Some(outgrown) => {
                pacer.spend(outgrown.nbytes() as u64)?;
                let kept = outgrown.narrow(TOKEN_AXIS, visible.start as i32..visible.end as i32)?;
                let room = ops::broadcast_to(
                    ops::zeros_dtype(&[], rows.dtype())?,
                    &shape(capacity - needed),
                )?;
                self.filled = visible.len();
                pacer.note(ops::concatenate(&[&kept, rows, &room], TOKEN_AXIS)?)
            }
        };
        self.filled += added;
        self.buffer
            .insert(buffer)
            .narrow(TOKEN_AXIS, (self.filled - needed) as i32..self.filled as i32)
    }

    /// Forgets the last tokens, and copies nothing.
    pub fn retract(&mut self, tokens: usize) {
        self.filled = self.filled.saturating_sub(tokens);
    }
}
