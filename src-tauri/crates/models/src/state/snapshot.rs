//! Saves and restores a sequence's state. A *block* has the keys and values of the full-attention
//! layers for some tokens. A *checkpoint* has all the rest, at one position.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};
use perch_ledger::Reservation;
use perch_prompt::Size;

use super::bytes::{take_array, with_bytes};
use super::{KvCache, Recurrent, SequenceState};
use crate::Decoder;
use crate::ops::ArrayExt;

impl SequenceState {
    pub fn write_block(&self, tokens: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let caches = self.caches.iter().filter(|cache| !cache.is_windowed());
        with_bytes(caches.flat_map(KvCache::arrays), |buffer, bytes| {
            copy_slots(buffer, bytes, tokens.clone(), out)
        })
    }

    pub fn write_checkpoint(&self, out: &mut Vec<u8>) -> Result<()> {
        let recurrent = || self.recurrent.iter().flatten();
        // Float32 first, which keeps every array aligned.
        let arrays =
            recurrent().map(|state| &state.memory).chain(recurrent().map(|state| &state.recent));
        with_bytes(arrays, |_, bytes| out.extend_from_slice(bytes))?;
        for cache in self.caches.iter().filter(|cache| cache.is_windowed()) {
            with_bytes(cache.arrays(), |buffer, bytes| {
                copy_slots(buffer, bytes, cache.visible(), out)
            })?;
        }
        Ok(())
    }
}

/// From the bytes of a `[1, heads, slots, head_dim]` buffer.
fn copy_slots(buffer: &Array, bytes: &[u8], slots: Range<usize>, out: &mut Vec<u8>) {
    let slot = buffer.dim(3) as usize * buffer.item_size();
    for head in bytes.chunks(buffer.dim(2) as usize * slot) {
        out.extend_from_slice(&head[slots.start * slot..slots.end * slot]);
    }
}

impl Decoder {
    /// Appends the first `used` of a block's `stored` tokens.
    pub fn read_block(
        &self,
        state: &mut SequenceState,
        mut bytes: &[u8],
        stored: usize,
        used: usize,
        reservation: &Reservation,
    ) -> Result<()> {
        reservation.assert_covers(self.costs().state_bytes(stored, 1));
        self.fill_caches(state, &mut bytes, |window| window.is_none().then_some((stored, used)))
    }

    /// `tokens` is the position at which it was taken.
    pub fn read_checkpoint(
        &self,
        state: &mut SequenceState,
        mut bytes: &[u8],
        tokens: usize,
        reservation: &Reservation,
    ) -> Result<()> {
        reservation.assert_covers(self.costs().state_bytes(tokens, 1));
        let layers = || self.spec().delta_layers();
        let memories = layers().map(|layer| {
            take_array(
                &mut bytes,
                &[layer.value_heads, layer.value_dim, layer.key_dim],
                Dtype::Float32,
            )
        });
        let memories = memories.collect::<Result<Vec<_>>>()?;
        for ((layer, memory), slot) in layers().zip(memories).zip(&mut state.recurrent) {
            *slot = Some(Recurrent {
                recent: take_array(
                    &mut bytes,
                    &[layer.kernel - 1, layer.channels()],
                    self.dtype(),
                )?,
                memory,
            });
        }
        self.fill_caches(state, &mut bytes, |window| {
            window.map(|window| tokens.min(window - 1)).map(|kept| (kept, kept))
        })
    }

    /// `extent` says, by a layer's window, how many tokens the bytes hold for it and how many to use.
    fn fill_caches(
        &self,
        state: &mut SequenceState,
        bytes: &mut &[u8],
        extent: impl Fn(Option<usize>) -> Option<(usize, usize)>,
    ) -> Result<()> {
        let mut pacer = self.pacer();
        for (layer, cache) in self.spec().cached_layers().zip(&mut state.caches) {
            let Some((stored @ 1.., used)) = extent(layer.window) else { continue };
            let shape = [1, layer.heads.kv_heads, stored as i32, layer.heads.head_dim];
            pacer.begin(stored as u64 * layer.elements_per_token() * pacer.device.element)?;
            let mut next = || take_array(bytes, &shape, self.dtype())?.narrow(2, 0..used as i32);
            cache.append(&next()?, &next()?)?;
            cache.arrays().for_each(|buffer| drop(pacer.note(buffer.clone())));
        }
        mlx_rs::transforms::eval(state.arrays())
    }

    /// Completes a restore. `images` gives the positions and the grid of each view of the prompt.
    pub fn resume<'a>(
        &self,
        state: &mut SequenceState,
        tokens: usize,
        images: impl Iterator<Item = &'a (Range<usize>, Size)>,
    ) {
        (state.tokens, state.position) = (tokens, tokens);
        for (slots, grid) in
            images.filter(|(slots, _)| self.spec().has_image_axes() && slots.start < tokens)
        {
            state.position -= slots.end.min(tokens) - slots.start;
            state.position += if slots.end <= tokens { grid.longest() as usize } else { 0 };
        }
    }
}
