//! Saves and restores a sequence's state. A *block* has some tokens of the tracks that have no
//! window. A *checkpoint* has all the rest, at one position.

use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::SequenceState;
use crate::bytes::bytes_of;

impl SequenceState {
    /// The bytes of a block, in pieces that point into the state.
    pub fn block(&self, tokens: Range<usize>) -> Result<Vec<&[u8]>> {
        let mut pieces = Vec::new();
        for track in self.tracks.iter().filter(|track| track.spec.window.is_none()) {
            pieces.extend(slots_of(&track.buffer, tokens.clone())?);
        }
        Ok(pieces)
    }

    /// The same for a checkpoint.
    pub fn checkpoint(&self) -> Result<Vec<&[u8]>> {
        let mut pieces = self.recurrent().map(bytes_of).collect::<Result<Vec<_>>>()?;
        for track in self.tracks.iter().filter(|track| track.spec.window.is_some()) {
            pieces.extend(slots_of(&track.buffer, track.visible())?);
        }
        Ok(pieces)
    }
}

/// A piece for each head of a `[1, heads, slots, width]` buffer.
fn slots_of(buffer: &Option<Array>, slots: Range<usize>) -> Result<Vec<&[u8]>> {
    let Some(buffer) = buffer else { return Ok(Vec::new()) };
    let slot = buffer.dim(3) as usize * buffer.item_size();
    let heads = bytes_of(buffer)?.chunks(buffer.dim(2) as usize * slot);
    Ok(heads.map(|head| &head[slots.start * slot..slots.end * slot]).collect())
}
