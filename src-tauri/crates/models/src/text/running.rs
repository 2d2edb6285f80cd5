//! A segment on its way through the blocks, and what its layers share: masks and borrowed keys.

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
    /// Those of its tokens that are being computed, and their rows among all that are.
    pub span: Range<usize>,
    pub rows: Range<i32>,
    pub positions: Vec<[u32; 3]>,
    next_position: usize,
    masks: HashMap<(Option<usize>, Range<usize>), Array>,
    /// The keys and values that each layer saw, for those that borrow from it.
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

    /// Stores this layer's keys and values in `track`, if it has its own, and gives all that it sees.
    pub fn remember(
        &mut self,
        spec: &SelfAttention,
        (layer, track): (usize, usize),
        keys_and_values: &[Array],
        pacer: &mut Pacer,
    ) -> Result<[Array; 2]> {
        let seen = match spec.borrows_from {
            None => {
                let seen = self.segment.state.tracks[track].append(keys_and_values, pacer)?;
                self.seen.insert(layer, seen.clone());
                seen
            }
            // The lender may have had more queries, whose windows reach further back.
            Some(lender) => {
                let (seen, own) = (&self.seen[&lender], self.span.len());
                let reach = spec.window.map_or(i32::MAX, |window| (window - 1 + own) as i32);
                seen.narrow(2, (seen.dim(2) - reach).max(0)..seen.dim(2))?
            }
        };
        Ok(if spec.latent.is_some() { [seen.clone(), seen] } else { seen.halves(1)?.into() })
    }

    /// The same for tokens that have no queries in this layer.
    pub fn store(
        &mut self,
        track: usize,
        keys_and_values: &[Array],
        pacer: &mut Pacer,
    ) -> Result<()> {
        self.segment.state.tracks[track].append(keys_and_values, pacer).map(drop)
    }

    pub fn attend(
        &mut self,
        spec: &SelfAttention,
        inputs: [&Array; 3],
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let visible = inputs[1].dim(2) as usize;
        let two_way = spec.two_way_images && !self.segment.images.is_empty();
        let sliding = spec.window.filter(|&window| visible > window);
        if self.span.len() == 1 {
            return spec.heads.attend(inputs, Mask::None, pacer);
        }
        if !two_way && sliding.is_none() {
            return spec.heads.attend(inputs, Mask::Causal, pacer);
        }
        let allowed = self
            .masks
            .entry((spec.window, self.span.clone()))
            .or_insert_with(|| self.segment.mask(self.span.clone(), visible, spec.window, two_way));
        match sliding.filter(|_| !two_way) {
            Some(window) => spec.heads.attend_in_window(inputs, (allowed, window as i32), pacer),
            None => spec.heads.attend(inputs, Mask::Allowed(allowed), pacer),
        }
    }

    /// Gives the rows that the layer's convolution held, followed by `rows`.
    pub fn extend_recent(&mut self, slot: usize, rows: &Array, pacer: &mut Pacer) -> Result<Array> {
        let recent = &mut self.segment.state.recents[slot];
        let window = recent.extend(rows, self.segment.is_tentative)?;
        // No output depends on the new state, which would keep its inputs alive.
        recent.rows.iter().for_each(|rows| drop(pacer.note(rows.clone())));
        Ok(window)
    }

    pub fn finish(self) {
        let (state, length) = (&mut *self.segment.state, self.segment.tokens.len());
        state.tokens += length;
        state.tentative += if self.segment.is_tentative { length } else { 0 };
        state.position = self.next_position;
    }
}
