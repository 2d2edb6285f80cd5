//! One sequence's part of a step, and what its layers share: masks and borrowed keys.

use std::collections::HashMap;
use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_ledger::Reservation;
use perch_prompt::Size;

use super::{DecoderSpec, SelfAttention};
use crate::backend::Mask;
use crate::layers::Heads;
use crate::pacer::Pacer;
use crate::{Features, SequenceState};

pub struct Segment<'a> {
    pub state: &'a mut SequenceState,
    /// The tokens before these, or at least the last few.
    pub earlier: &'a [u32],
    pub tokens: &'a [u32],
    pub images: Vec<ImageRows<'a>>,
    /// How many of its last tokens want logits.
    pub outputs: usize,
    /// Its tokens can be taken back, and [`SequenceState::settle`] must follow.
    pub is_tentative: bool,
    /// Covers the state and this step.
    pub reservation: &'a Reservation,
}

impl<'a> Segment<'a> {
    /// The part of `tokens` from `start` on, as text that wants no logits.
    pub fn new(
        state: &'a mut SequenceState,
        tokens: &'a [u32],
        start: usize,
        reservation: &'a Reservation,
    ) -> Self {
        let (earlier, tokens) = tokens.split_at(start);
        Self {
            state,
            earlier,
            tokens,
            images: Vec::new(),
            outputs: 0,
            is_tentative: false,
            reservation,
        }
    }

    /// Time, row and column of each token, and the position that follows. With `has_axes`, an image
    /// spreads out from where it starts, and text goes on past its longer side.
    fn positions(&self, has_axes: bool) -> (Vec<[u32; 3]>, usize) {
        let (mut positions, mut next) = (Vec::new(), self.state.position as u32);
        let mut images = self.images.iter().filter(|_| has_axes).peekable();
        while positions.len() < self.tokens.len() {
            let Some(image) = images.next_if(|image| image.at == positions.len()) else {
                positions.push([next; 3]);
                next += 1;
                continue;
            };
            let width = image.grid.width;
            positions.extend(
                image
                    .rows
                    .clone()
                    .map(|cell| [next, next + cell as u32 / width, next + cell as u32 % width]),
            );
            if image.rows.end as u64 == image.grid.area() {
                next += image.grid.longest();
            }
        }
        (positions, next as usize)
    }

    /// `[tokens, visible]`, where the last of the visible keys are the segment's own.
    fn mask(&self, visible: usize, window: Option<usize>, two_way_images: bool) -> Array {
        let length = self.tokens.len();
        let past = visible - length;
        let mut allowed = vec![false; length * visible];
        for (query, row) in allowed.chunks_mut(visible).enumerate() {
            let image = self
                .images
                .iter()
                .map(ImageRows::span)
                .find(|span| two_way_images && span.contains(&query));
            let (start, end) = (
                window.map_or(0, |window| (past + query + 1).saturating_sub(window)),
                image.map_or(query + 1, |span| span.end),
            );
            row[start..past + end].fill(true);
        }
        Array::from_slice(&allowed, &[length as i32, visible as i32])
    }
}

/// The part of one view that falls in a segment.
pub struct ImageRows<'a> {
    pub(super) features: &'a Features,
    grid: Size,
    /// Among the view's positions.
    rows: Range<usize>,
    /// From one row of the grid to the next, which is one more than its width if a token parts them.
    stride: usize,
    /// Where in the segment the first of the rows goes.
    at: usize,
}

impl<'a> ImageRows<'a> {
    /// `slots` and `segment` are positions in the sequence.
    pub fn within(
        features: &'a Features,
        (slots, grid): (&Range<usize>, Size),
        segment: &Range<usize>,
    ) -> Option<Self> {
        let (start, end) = (slots.start.max(segment.start), slots.end.min(segment.end));
        let stride = slots.len().div_ceil(grid.height as usize);
        (start < end).then(|| Self {
            features,
            grid,
            rows: start - slots.start..end - slots.start,
            stride,
            at: start - segment.start,
        })
    }

    fn span(&self) -> Range<usize> {
        self.at..self.at + self.rows.len()
    }

    /// Each unbroken run: where in the segment it goes, and which of the features it is.
    pub(super) fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (width, stride) = match self.grid.width as usize {
            width if width == self.stride => (self.rows.end, self.rows.end),
            width => (width, self.stride),
        };
        (self.rows.start / stride..self.rows.end.div_ceil(stride)).filter_map(move |row| {
            let (start, end) =
                (self.rows.start.max(row * stride), self.rows.end.min(row * stride + width));
            let skipped = row * (stride - width);
            (start < end)
                .then(|| (self.at + start - self.rows.start, start - skipped..end - skipped))
        })
    }
}

pub(super) struct Running<'s, 'a> {
    pub segment: &'s mut Segment<'a>,
    /// Its rows in the batch.
    pub rows: Range<i32>,
    pub positions: Vec<[u32; 3]>,
    next_position: usize,
    masks: HashMap<Option<usize>, Array>,
    /// The keys and values that each layer saw, for those that borrow from it.
    seen: HashMap<usize, [Array; 2]>,
}

impl<'s, 'a> Running<'s, 'a> {
    pub fn new(spec: &DecoderSpec, segment: &'s mut Segment<'a>, first_row: i32) -> Self {
        let (positions, next_position) = segment.positions(spec.has_image_axes());
        let rows = first_row..first_row + segment.tokens.len() as i32;
        Self {
            segment,
            rows,
            positions,
            next_position,
            masks: HashMap::new(),
            seen: HashMap::new(),
        }
    }

    /// Stores this layer's keys and values from `track` on, if it has its own, and gives all that it sees.
    pub fn remember(
        &mut self,
        spec: &SelfAttention,
        (layer, track): (usize, usize),
        heads: &Heads,
        pacer: &mut Pacer,
    ) -> Result<[Array; 2]> {
        if let Some([keys, values]) = &heads.keys_and_values {
            let tracks = &mut self.segment.state.tracks;
            let keys = tracks[track].append(keys, pacer)?;
            let values = if spec.tracks() == 1 {
                keys.clone()
            } else {
                tracks[track + 1].append(values, pacer)?
            };
            self.seen.insert(layer, [keys, values]);
        }
        Ok(self.seen[&spec.borrows_from.unwrap_or(layer)].clone())
    }

    pub fn mask(&mut self, spec: &SelfAttention, visible: usize) -> Mask<'_> {
        let two_way = spec.two_way_images && !self.segment.images.is_empty();
        if self.rows.len() == 1 {
            Mask::None
        } else if two_way || spec.window.is_some_and(|window| visible > window) {
            Mask::Allowed(
                self.masks
                    .entry(spec.window)
                    .or_insert_with(|| self.segment.mask(visible, spec.window, two_way)),
            )
        } else {
            Mask::Causal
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
