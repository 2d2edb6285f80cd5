//! One segment during a forward pass, with what its layers share: masks, and shared keys and
//! values.

use std::collections::HashMap;
use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::mixers::Place;
use super::{Segment, SelfAttention, TextCosts};
use crate::backend::Mask;
use crate::layers::{Kv, KvView};
use crate::pacer::Pacer;

pub(super) struct Running<'s, 'a> {
    pub segment: &'s mut Segment<'a>,
    /// The model's estimates, at the width of its own KV cache.
    pub costs: TextCosts,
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
    pub seen: HashMap<usize, Kv>,
}

impl<'s, 'a> Running<'s, 'a> {
    pub fn new(costs: TextCosts, segment: &'s mut Segment<'a>, first_row: usize) -> Self {
        let (positions, next_position) = segment.positions(costs.spec().has_image_axes());
        Self {
            segment,
            costs,
            first_row,
            span: 0..0,
            rows: 0..0,
            positions,
            next_position,
            masks: HashMap::new(),
            seen: HashMap::new(),
        }
    }

    /// Appends to the layer's KV cache, unless it shares another's. Returns all the keys and values
    /// that its queries can see.
    pub fn update_and_fetch(
        &mut self,
        spec: &SelfAttention,
        Place { layer, slots }: Place,
        keys_and_values: &[Array],
        pacer: &mut Pacer,
    ) -> Result<Kv> {
        let Some(kv_source) = spec.shares_kv_with else {
            let seen =
                self.segment.state.kv_caches[slots.kv_cache].append(keys_and_values, pacer)?;
            self.seen.insert(layer, seen.clone());
            return Ok(seen);
        };
        // The source layer may have had more queries, whose windows reach further back.
        let reach = spec.window.map_or(i32::MAX, |window| (window - 1 + self.span.len()) as i32);
        self.seen[&kv_source].last(reach)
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
        queries: &Array,
        kv: &KvView,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let visible = kv.tokens() as usize;
        let bidirectional =
            spec.bidirectional_images && self.segment.image_spans().next().is_some();
        let sliding = spec.window.filter(|&window| visible > window);
        if self.span.len() == 1 {
            return spec.heads.attend_to(queries, kv, Mask::None, pacer);
        }
        if !bidirectional && sliding.is_none() {
            return spec.heads.attend_to(queries, kv, Mask::Causal, pacer);
        }
        let allowed = self
            .masks
            .entry((spec.window, self.span.clone()))
            .or_insert_with(|| self.segment.mask(self.span.clone(), visible, spec));
        match sliding.filter(|_| !bidirectional) {
            Some(window) => {
                spec.heads.attend_in_window(queries, kv, (allowed, window as i32), pacer)
            }
            None => spec.heads.attend_to(queries, kv, Mask::Allowed(allowed), pacer),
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
        pacer.add_results(&conv_state.rows);
        Ok(window)
    }

    pub fn finish(self) {
        let (state, length) = (&mut *self.segment.state, self.segment.tokens.len());
        state.tokens += length;
        state.speculative_tokens += if self.segment.is_speculative { length } else { 0 };
        state.position = self.next_position;
    }
}
