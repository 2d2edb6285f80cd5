//! Fills a sequence's state from cached blocks and checkpoints.

use mlx_rs::Dtype;
use mlx_rs::error::Result;
use perch_ledger::Reservation;
use perch_prompt::{FramePosition, PromptImage};

use super::{Decoder, SequenceState};
use crate::bytes::take_array;
use crate::layers::Kv;
use crate::pacer::Pacer;
use crate::work;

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
        reservation.assert_covers(self.costs().with_kv_bits(state.kv_bits).state_bytes(used, 1));
        self.fill_kv_caches(state, &mut bytes, |window| window.is_none().then_some((stored, used)))
    }

    /// `tokens` is the position at which the checkpoint was saved.
    pub fn read_checkpoint(
        &self,
        state: &mut SequenceState,
        mut bytes: &[u8],
        tokens: usize,
        reservation: &Reservation,
    ) -> Result<()> {
        reservation.assert_covers(self.costs().with_kv_bits(state.kv_bits).state_bytes(tokens, 1));
        for recurrent_state in &mut state.recurrent_states {
            recurrent_state.matrix =
                Some(take_array(&mut bytes, &recurrent_state.shape, Dtype::Float32)?);
        }
        for conv_state in &mut state.conv_states {
            conv_state.rows = Some(take_array(&mut bytes, &conv_state.shape, self.dtype())?);
        }
        self.fill_kv_caches(state, &mut bytes, |window| {
            window.map(|window| tokens.min(window - 1)).map(|kept| (kept, kept))
        })
    }

    /// `extent` maps a KV cache's sliding window to how many tokens `bytes` holds for it, and how
    /// many of them to use.
    fn fill_kv_caches(
        &self,
        state: &mut SequenceState,
        bytes: &mut &[u8],
        extent: impl Fn(Option<usize>) -> Option<(usize, usize)>,
    ) -> Result<()> {
        let mut pacer = Pacer::new(self.costs().device);
        for kv_cache in &mut state.kv_caches {
            let Some((stored @ 1.., used)) = extent(kv_cache.spec.window) else { continue };
            let spec = kv_cache.spec;
            pacer.begin(stored as u64 * spec.bytes_per_token(pacer.device.element))?;
            // `take_array` allocates at once, so wait until older submissions have freed theirs.
            work::catch_up()?;
            let take =
                |(width, dtype)| take_array(bytes, &[1, spec.heads, stored as i32, width], dtype);
            let parts = spec.parts(self.dtype()).into_iter().map(take).collect::<Result<_>>()?;
            let rows = Kv { parts, scheme: spec.scheme }.narrow(0..used as i32)?;
            kv_cache.append_stored(&[rows], &mut pacer)?;
            pacer.add_results(kv_cache.arrays());
        }
        pacer.finish(state.arrays())
    }

    /// Completes a restore of the first `tokens` of a prompt with these images.
    pub fn resume(&self, state: &mut SequenceState, tokens: usize, images: &[PromptImage]) {
        (state.tokens, state.position) = (tokens, tokens);
        for image in images.iter().filter(|_| self.spec().has_image_axes()) {
            for (slots, grid) in image.slots.iter().filter(|(slots, _)| slots.start < tokens) {
                let position = image.frame_position.unwrap_or(FramePosition::of_image(*grid));
                state.position += if slots.end <= tokens { position.advance as usize } else { 0 };
                state.position -= slots.end.min(tokens) - slots.start;
            }
        }
    }
}
