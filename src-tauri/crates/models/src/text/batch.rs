//! One step of several sequences, on its way through the blocks.

use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::segment::Running;
use super::{Segment, TextCosts};
use crate::layers::{Convolution, Rotation};
use crate::ops::{ArrayExt, list};
use crate::pacer::Pacer;

pub(super) struct Batch<'s, 'a> {
    pub sequences: Vec<Running<'s, 'a>>,
    /// One for each of the model's ropes.
    pub rotations: Rc<[Rotation]>,
    pub costs: &'s TextCosts,
    pub pacer: Pacer,
}

impl<'s, 'a> Batch<'s, 'a> {
    pub fn new(segments: &'s mut [Segment<'a>], costs: &'s TextCosts) -> Self {
        let mut sequences: Vec<Running> = Vec::new();
        for segment in segments {
            let (tokens, past) = (segment.tokens.len(), segment.state.tokens);
            segment.reservation.assert_covers(
                costs.state_bytes(past + tokens, tokens) + costs.step_bytes(tokens, past),
            );
            let first_row = sequences.last().map_or(0, |previous| previous.rows.end);
            sequences.push(Running::new(costs.spec(), segment, first_row));
        }
        let positions: Vec<_> =
            sequences.iter().flat_map(|sequence| &sequence.positions).copied().collect();
        let rotations = costs.spec().ropes.iter().map(|rope| rope.at(&positions)).collect();
        Self { sequences, rotations, costs, pacer: Pacer::new(costs.device) }
    }

    /// Starts a piece of work that takes `bytes` for a sequence's count of tokens.
    pub fn begin(&mut self, bytes: impl Fn(usize) -> u64) -> Result<()> {
        self.pacer.begin(self.sequences.iter().map(|sequence| bytes(sequence.rows.len())).sum())
    }

    /// The features at depth 0 take the place of embeddings. Deeper ones are added after a layer.
    pub fn insert_features(&self, mut x: Array, depth: usize) -> Result<Array> {
        for sequence in &self.sequences {
            for image in &sequence.segment.images {
                let Some(features) = image.features.depths.get(depth) else { continue };
                for (at, run) in image.runs() {
                    let mut rows = features.narrow(0, run.start as i32..run.end as i32)?;
                    let start = sequence.rows.start + at as i32;
                    if depth > 0 {
                        rows = rows.add(x.narrow(0, start..start + rows.dim(0))?)?;
                    }
                    x = x.overwrite(0, start, &rows)?;
                }
            }
        }
        Ok(x)
    }

    /// Each sequence's rows follow those that it holds in `slot`.
    pub fn convolve(&mut self, x: &Array, slot: usize, convolution: &Convolution) -> Result<Array> {
        each_sequence(&mut self.sequences, |sequence| {
            convolution.apply(&sequence.extend_recent(
                slot,
                &x.narrow(0, sequence.rows.clone())?,
                &mut self.pacer,
            )?)
        })
    }

    /// Moves the states on, and gives the rows of `x` that want logits, if any do.
    pub fn finish(self, x: &Array) -> Result<Option<Array>> {
        let wanted = |sequence: &Running| {
            sequence.rows.end - sequence.segment.outputs as i32..sequence.rows.end
        };
        let rows: Vec<i32> = self.sequences.iter().flat_map(wanted).collect();
        self.sequences.into_iter().for_each(Running::finish);
        match rows.len() {
            0 => Ok(None),
            count if count == x.dim(0) as usize => Ok(Some(x.clone())),
            _ => x.take_axis(list(&rows), 0).map(Some),
        }
    }
}

/// Projections see the whole batch; each sequence then mixes over its own state. Joins the rows
/// that `mix` gives for each.
pub(super) fn each_sequence<T>(
    sequences: impl IntoIterator<Item = T>,
    mix: impl FnMut(T) -> Result<Array>,
) -> Result<Array> {
    ops::concatenate(&sequences.into_iter().map(mix).collect::<Result<Vec<_>>>()?, 0)
}
