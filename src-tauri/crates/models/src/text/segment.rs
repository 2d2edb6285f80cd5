//! One sequence's part of a step, and what its layers share: positions, masks and borrowed keys.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_ledger::Reservation;
use perch_prompt::Size;

use super::{DecoderSpec, SelfAttention};
use crate::layers::{Attention, Mask, Rotation};
use crate::pacer::Pacer;
use crate::{Features, SequenceState};

pub struct Segment<'a> {
    pub state: &'a mut SequenceState,
    pub tokens: &'a [u32],
    pub images: Vec<ImageRows<'a>>,
    /// Of its last token.
    pub wants_logits: bool,
    /// Covers the state and this step.
    pub reservation: &'a Reservation,
}

/// The part of one view's features that falls in a segment.
pub struct ImageRows<'a> {
    pub features: &'a Features,
    pub grid: Size,
    pub rows: Range<usize>,
    /// Where in the segment the first of the rows goes.
    pub at: usize,
}

impl ImageRows<'_> {
    fn span(&self) -> Range<usize> {
        self.at..self.at + self.rows.len()
    }
}

pub(super) struct Running<'s, 'a> {
    pub segment: &'s mut Segment<'a>,
    /// Its rows in the batch.
    pub rows: Range<i32>,
    rotations: Vec<Rotation>,
    next_position: usize,
    two_way_images: bool,
    window_masks: HashMap<usize, Array>,
    /// What each layer saw, for those that borrow from it.
    seen: HashMap<usize, (Array, Array)>,
}

impl<'s, 'a> Running<'s, 'a> {
    pub fn new(spec: &DecoderSpec, segment: &'s mut Segment<'a>, first_row: i32) -> Result<Self> {
        let (start, length) = (segment.state.position, segment.tokens.len());
        let (rotations, next_position) = if spec.has_image_axes() && !segment.images.is_empty() {
            let (positions, next) = three_axis_positions(segment);
            (spec.ropes.iter().map(|rope| rope.at(&positions)).collect::<Result<_>>()?, next)
        } else {
            (spec.ropes.iter().map(|rope| rope.starting_at(start)).collect(), start + length)
        };
        Ok(Self {
            rows: first_row..first_row + length as i32,
            two_way_images: spec.two_way_images && !segment.images.is_empty(),
            segment,
            rotations,
            next_position,
            window_masks: HashMap::new(),
            seen: HashMap::new(),
        })
    }

    /// `fresh` holds this layer's keys and values, for the cache numbered `slot`.
    pub fn attend(
        &mut self,
        attention: &Attention,
        spec: &SelfAttention,
        (layer, slot): (usize, usize),
        (queries, fresh): (&Array, Option<(Array, Array)>),
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let rotation = &self.rotations[spec.rope];
        if let Some((keys, values)) = fresh {
            self.seen.insert(
                layer,
                self.segment.state.caches[slot].append(&rotation.apply(&keys)?, &values)?,
            );
        }
        let (keys, values) = &self.seen[&spec.borrows_from.unwrap_or(layer)];
        let (length, visible) = (self.segment.tokens.len(), keys.dim(2) as usize);
        let mask = match spec.window {
            _ if length == 1 => Mask::None,
            Some(window) if visible > window || self.two_way_images => {
                Mask::Allowed(match self.window_masks.entry(window) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(window_mask(self.segment, visible, window, self.two_way_images))
                    }
                })
            }
            _ => Mask::Causal,
        };
        attention.attend(&rotation.apply(queries)?, (keys, values), mask, pacer)
    }

    pub fn finish(self) {
        self.segment.state.tokens += self.segment.tokens.len();
        self.segment.state.position = self.next_position;
    }
}

/// Time, row and column. An image spreads out from where it starts, and text goes on past its
/// longer side.
fn three_axis_positions(segment: &Segment) -> (Vec<[u32; 3]>, usize) {
    let (mut positions, mut next) = (Vec::new(), segment.state.position as u32);
    let mut images = segment.images.iter().peekable();
    while positions.len() < segment.tokens.len() {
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
fn window_mask(segment: &Segment, visible: usize, window: usize, two_way_images: bool) -> Array {
    let length = segment.tokens.len();
    let past = visible - length;
    let mut allowed = vec![false; length * visible];
    for (query, row) in allowed.chunks_mut(visible).enumerate() {
        let image = segment
            .images
            .iter()
            .map(ImageRows::span)
            .find(|span| two_way_images && span.contains(&query));
        let end = image.map_or(query + 1, |span| span.end);
        row[(past + query + 1).saturating_sub(window)..past + end].fill(true);
    }
    Array::from_slice(&allowed, &[length as i32, visible as i32])
}
