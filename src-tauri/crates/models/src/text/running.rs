//! One segment during a forward pass, with what its layers share: masks, and shared keys and
//! values.

use std::collections::HashMap;
use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::{DecoderSpec, Segment, SelfAttention};
use crate::backend::Mask;
use crate::ops::ArrayExt;
use crate::pacer::Pacer;

pub(super) struct Running<'s, 'a> {
    pub segment: &'s mut Segment<'a>,
    /// The row of its first token, in the whole batch.
    pub first_row: usize,
    /// The tokens of the segment that are being computed. `rows` is their place in the current
    /// batch.
    pub span: Range<usize>,
    pub rows: Range<i32>,
    pub positions: Vec<[u32; 3]>,
    next_position: usize,
    masks: HashMap<(Option<usize>, Range<usize>), Array>,
    /// The keys and values that each layer attended to, for later layers that share its KV cache.
    seen: HashMap<usize, Array>,
}

impl<'s, 'a> Running<'s, 'a> {
    pub fn new(spec: &DecoderSpec, segment: &'s mut Segment<'a>, first_row: usize) -> Self {
        let (positions, next_position) = segment.positions(spec.has_image_axes());
        Self {
            segment,
            first_row,
            span: 0..0,
            rows: 0..0,
            positions,
            next_position,
            masks: HashMap::new(),
            seen: HashMap::new(),
        }
    }

    /// Appends to the KV cache at index `kv_cache`, unless the layer shares another's. Returns all
    /// the keys and values that its queries can see.
    pub fn update_and_fetch(
        &mut self,
        spec: &SelfAttention,
        (layer, kv_cache): (usize, usize),
        keys_and_values: &[Array],
        pacer: &mut Pacer,
    ) -> Result<[Array; 2]> {
        let seen = match spec.shares_kv_with {
            None => {
                let seen = self.segment.state.kv_caches[kv_cache].append(keys_and_values, pacer)?;
                self.seen.insert(layer, seen.clone());
                seen
            }
            // The source layer may have had more queries, whose windows reach further back.
            Some(kv_source) => {
                let (seen, own) = (&self.seen[&kv_source], self.span.len());
                let reach = spec.window.map_or(i32::MAX, |window| (window - 1 + own) as i32);
                seen.narrow(2, (seen.dim(2) - reach).max(0)..seen.dim(2))?
            }
        };
        Ok(if spec.latent.is_some() { [seen.clone(), seen] } else { seen.halves(1)?.into() })
    }

    /// Appends to the KV cache, for tokens that have no queries in this layer.
    pub fn store(
        &mut self,
        kv_cache: usize,
        keys_and_values: &[Array],
        pacer: &mut Pacer,
    ) -> Result<()> {
        self.segment.state.kv_caches[kv_cache].append(keys_and_values, pacer).map(drop)
    }

    pub fn attend(
        &mut self,
        spec: &SelfAttention,
        inputs: [&Array; 3],
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let visible = inputs[1].dim(2) as usize;
        let bidirectional = spec.bidirectional_images && !self.segment.images.is_empty();
        let sliding = spec.window.filter(|&window| visible > window);
        if self.span.len() == 1 {
            return spec.heads.attend(inputs, Mask::None, pacer);
        }
        if !bidirectional && sliding.is_none() {
            return spec.heads.attend(inputs, Mask::Causal, pacer);
        }
        let allowed = self.masks.entry((spec.window, self.span.clone())).or_insert_with(|| {
            self.segment.mask(self.span.clone(), visible, spec.window, bidirectional)
        });
        match sliding.filter(|_| !bidirectional) {
            Some(window) => spec.heads.attend_in_window(inputs, (allowed, window as i32), pacer),
            None => spec.heads.attend(inputs, Mask::Allowed(allowed), pacer),
        }
    }

    /// Updates a convolution state. Returns the old state followed by `rows`.
    pub fn extend_conv_state(
        &mut self,
        slot: usize,
        rows: &Array,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let conv_state = &mut self.segment.state.conv_states[slot];
        let window = conv_state.extend(rows, self.segment.is_speculative)?;
        // No output depends on the new state, so left lazy it would keep its inputs alive.
        conv_state.rows.iter().for_each(|rows| drop(pacer.add_result(rows.clone())));
        Ok(window)
    }

    pub fn finish(self) {
        let (state, length) = (&mut *self.segment.state, self.segment.tokens.len());
        state.tokens += length;
        state.speculative_tokens += if self.segment.is_speculative { length } else { 0 };
        state.position = self.next_position;
    }
}
