//! One sequence's part of a step.

use std::ops::Range;

use mlx_rs::Array;
use perch_ledger::Reservation;
use perch_prompt::{FramePosition, Size};

use super::SelfAttention;
use crate::{Features, SequenceState};

pub struct Segment<'a> {
    pub state: &'a mut SequenceState,
    /// The tokens before these, or at least the last few.
    pub earlier: &'a [u32],
    pub tokens: &'a [u32],
    /// Its one token is still on the device, at this index of the step's `sampled` tokens.
    pub sampled: Option<usize>,
    pub images: Vec<ImageRows<'a>>,
    /// In a later stage of a split model, which sees no images: where the first stage placed the tokens.
    pub placement: Option<&'a Placement>,
    /// How many of its last tokens want logits.
    pub outputs: usize,
    /// An MTP head needs the hidden states of all its tokens.
    pub wants_hidden: bool,
    /// It has draft tokens, which can be rolled back. [`SequenceState::commit`] must follow.
    pub is_speculative: bool,
    /// For a drafter that attends to its target's KV cache: the target's state.
    pub target: Option<&'a SequenceState>,
    /// Covers the state and this step.
    pub reservation: &'a Reservation,
}

/// What a segment's images mean to the layers that do not take their features.
#[derive(Debug, Clone)]
pub struct Placement {
    /// Each token's rope position, as `[time, row, column]`.
    pub positions: Vec<[u32; 3]>,
    /// The tokens of each view, within the segment.
    pub image_spans: Vec<Range<usize>>,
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
            placement: None,
            sampled: None,
            outputs: 0,
            wants_hidden: false,
            is_speculative: false,
            target: None,
            reservation,
        }
    }

    /// Each token's rope position as `[time, row, column]`, and the next position. With `has_axes`
    /// (M-RoPE), an image's rows and columns count from its start, and text resumes after its
    /// longer side.
    pub(super) fn positions(&self, has_axes: bool) -> (Vec<[u32; 3]>, usize) {
        if let Some(placement) = self.placement {
            return (placement.positions.clone(), self.state.position + self.tokens.len());
        }
        if let Some(target) = self.target {
            // Every draft token stands just after the target's cached tokens.
            let count = self.tokens.len();
            return (vec![[target.position as u32; 3]; count], self.state.position + count);
        }
        let (mut positions, mut next) = (Vec::new(), self.state.position as u32);
        let mut images = self.images.iter().filter(|_| has_axes).peekable();
        while positions.len() < self.tokens.len() {
            let Some(image) = images.next_if(|image| image.at == positions.len()) else {
                positions.push([next; 3]);
                next += 1;
                continue;
            };
            let FramePosition { time, advance } = image.position;
            let width = image.grid.width;
            positions.extend(
                image.rows.clone().map(|cell| {
                    [next + time, next + cell as u32 / width, next + cell as u32 % width]
                }),
            );
            if image.rows.end as u64 == image.grid.area() {
                next += advance;
            }
        }
        (positions, next as usize)
    }

    pub(super) fn image_spans(&self) -> impl Iterator<Item = Range<usize>> {
        let given =
            self.placement.iter().flat_map(|placement| placement.image_spans.iter().cloned());
        self.images.iter().map(ImageRows::span).chain(given)
    }

    /// The tokens that have to go through every layer. Earlier ones only add to the state.
    pub(super) fn wanted(&self) -> Range<usize> {
        let length = self.tokens.len();
        if self.wants_hidden { 0..length } else { length - self.outputs..length }
    }

    /// The attention mask, `[queries, visible]`. The last of the `visible` keys are the queries'
    /// own.
    pub(super) fn mask(
        &self,
        queries: Range<usize>,
        visible: usize,
        spec: &SelfAttention,
    ) -> Array {
        let key_after = |token: usize| visible + token.min(queries.end) - queries.end;
        let mut allowed = vec![false; queries.len() * visible];
        for (query, row) in queries.clone().zip(allowed.chunks_mut(visible)) {
            let image =
                self.image_spans().find(|span| spec.bidirectional_images && span.contains(&query));
            let reach = |window: usize| match &image {
                Some(span) if spec.images_exceed_window => window.max(query + 1 - span.start),
                _ => window,
            };
            let start =
                spec.window.map_or(0, |own| key_after(query + 1).saturating_sub(reach(own)));
            row[start..key_after(image.map_or(query + 1, |span| span.end))].fill(true);
        }
        Array::from_slice(&allowed, &[queries.len() as i32, visible as i32])
    }
}

/// The lazy results of a forward pass.
#[derive(Default)]
pub struct Output {
    /// `[rows, vocabulary]`, with a row for each token that wanted one.
    pub logits: Option<Array>,
    /// The hidden states for an MTP head: `[tokens, width]`, for each segment that wanted them.
    pub hidden: Vec<Array>,
}

/// The part of one view that falls in a segment.
pub struct ImageRows<'a> {
    pub(super) features: &'a Features,
    grid: Size,
    position: FramePosition,
    /// Which of the view's positions these are.
    rows: Range<usize>,
    /// Positions per grid row: its width, plus one if a line-break token follows each row.
    stride: usize,
    /// Where in the segment the first of the rows goes.
    at: usize,
}

impl<'a> ImageRows<'a> {
    /// `slots` and `segment` are positions in the sequence.
    pub fn within(
        features: &'a Features,
        (slots, grid, position): (&Range<usize>, Size, Option<FramePosition>),
        segment: &Range<usize>,
    ) -> Option<Self> {
        let (start, end) = (slots.start.max(segment.start), slots.end.min(segment.end));
        let stride = slots.len().div_ceil(grid.height as usize);
        (start < end).then(|| Self {
            features,
            grid,
            position: position.unwrap_or(FramePosition::of_image(grid)),
            rows: start - slots.start..end - slots.start,
            stride,
            at: start - segment.start,
        })
    }

    fn span(&self) -> Range<usize> {
        self.at..self.at + self.rows.len()
    }

    /// Each run of consecutive image tokens: its start in the segment, and its rows of the
    /// features.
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
