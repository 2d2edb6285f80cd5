//! A sequence's state as bytes, for the prefix cache. A *block* is a range of tokens of the
//! full-attention KV caches. A *checkpoint* is all the other state, at one position.

use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::SequenceState;
use crate::bytes::bytes_of;

impl SequenceState {
    /// The bytes of a block, as slices that point into the state.
    pub fn block(&self, tokens: Range<usize>) -> Result<Vec<&[u8]>> {
        let mut pieces = Vec::new();
        for kv_cache in self.kv_caches.iter().filter(|kv_cache| kv_cache.spec.window.is_none()) {
            pieces.extend(slots_of(&kv_cache.buffer, tokens.clone())?);
        }
        Ok(pieces)
    }

    /// The bytes of a checkpoint, as slices that point into the state.
    pub fn checkpoint(&self) -> Result<Vec<&[u8]>> {
        let mut pieces = self.recurrent().map(bytes_of).collect::<Result<Vec<_>>>()?;
        for kv_cache in self.kv_caches.iter().filter(|kv_cache| kv_cache.spec.window.is_some()) {
            pieces.extend(slots_of(&kv_cache.buffer, kv_cache.visible())?);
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
