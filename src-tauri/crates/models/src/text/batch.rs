//! One step of several sequences, on its way through the blocks.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::running::Running;
use super::{Segment, TextCosts};
use crate::layers::{Convolution, RESIDUAL_SHRINKAGE, Rotation};
use crate::ops::{ArrayExt, list};
use crate::pacer::Pacer;

/// On Metal, a step of this many tokens of one sequence goes to the device half a block at a time.
const LONG_CHUNK: usize = 64;

pub(super) struct Batch<'s, 'a> {
    /// Those that have tokens among the rows being computed, and the others.
    pub sequences: Vec<Running<'s, 'a>>,
    resting: Vec<Running<'s, 'a>>,
    /// One for each of the model's ropes.
    pub rotations: Rc<[Rotation]>,
    pub costs: &'s TextCosts,
    pub pacer: Pacer,
}

impl<'s, 'a> Batch<'s, 'a> {
    pub fn new(segments: &'s mut [Segment<'a>], costs: &'s TextCosts) -> Self {
        let (mut sequences, mut rows) = (Vec::new(), 0);
        for segment in segments {
            let (tokens, past) = (segment.tokens.len(), segment.state.tokens);
            segment.reservation.assert_covers(
                costs.state_bytes(past + tokens, tokens) + costs.step_bytes(tokens, past),
            );
            sequences.push(Running::new(costs.spec(), segment, rows));
            rows += tokens;
        }
        let pacer = Pacer::new(costs.device);
        let mut batch =
            Self { sequences, resting: Vec::new(), rotations: Rc::new([]), costs, pacer };
        batch.select(|segment| 0..segment.tokens.len());
        batch
    }

    /// From here on, computes only the `span` of each segment. Gives those rows of the whole batch.
    pub fn select(&mut self, span: impl Fn(&Segment) -> Range<usize>) -> Vec<u32> {
        self.sequences.append(&mut self.resting);
        self.sequences.sort_by_key(|sequence| sequence.first_row);
        let (mut rows, mut positions) = (Vec::new(), Vec::new());
        for sequence in &mut self.sequences {
            sequence.span = span(sequence.segment);
            sequence.rows = rows.len() as i32..(rows.len() + sequence.span.len()) as i32;
            rows.extend(sequence.span.clone().map(|token| (sequence.first_row + token) as u32));
            positions.extend_from_slice(&sequence.positions[sequence.span.clone()]);
        }
        self.resting = self.sequences.extract_if(.., |sequence| sequence.span.is_empty()).collect();
        if !rows.is_empty() {
            self.rotations =
                self.costs.spec().ropes.iter().map(|rope| rope.at(&positions)).collect();
        }
        rows
    }

    /// Starts a piece of work that takes `bytes` for a sequence's count of tokens.
    pub fn begin(&mut self, bytes: impl Fn(usize) -> u64) -> Result<()> {
        let counts = || self.sequences.iter().map(|sequence| sequence.rows.len());
        // So the host keeps pace with the device, and sees a cancel within a layer.
        if self.pacer.device.is_metal() && counts().any(|count| count >= LONG_CHUNK) {
            self.pacer.submit()?;
        }
        self.pacer.begin(counts().map(bytes).sum())
    }

    /// The features at depth 0 take the place of embeddings. Deeper ones are added after a layer.
    pub fn insert_features(&self, mut x: Array, depth: usize) -> Result<Array> {
        for sequence in &self.sequences {
            for image in &sequence.segment.images {
                let Some(features) = image.features.depths.get(depth) else { continue };
                for (at, run) in image.runs() {
                    let span = &sequence.span;
                    let (from, to) = (at.max(span.start), (at + run.len()).min(span.end));
                    if from >= to {
                        continue;
                    }
                    let own = (run.start + from - at) as i32..(run.start + to - at) as i32;
                    let mut rows = features.narrow(0, own)?;
                    if self.costs.spec().shrinks_residual(x.dtype()) {
                        rows = rows.times(RESIDUAL_SHRINKAGE)?;
                    }
                    let start = sequence.rows.start + (from - span.start) as i32;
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

    /// The rows of `x` that want logits, if any do.
    pub fn outputs(&self, x: &Array) -> Result<Option<Array>> {
        let wanted = |sequence: &Running| {
            (sequence.rows.end as usize - sequence.segment.outputs) as u32..sequence.rows.end as u32
        };
        let rows: Vec<u32> = self.sequences.iter().flat_map(wanted).collect();
        (!rows.is_empty()).then(|| pick_rows(x, &rows)).transpose()
    }

    /// Moves the states on.
    pub fn finish(self) {
        self.sequences.into_iter().chain(self.resting).for_each(Running::finish);
    }
}

/// `rows` ascend. Neighbouring ones need no launch.
pub(super) fn pick_rows(x: &Array, rows: &[u32]) -> Result<Array> {
    match (rows[0] as i32, rows[rows.len() - 1] as i32) {
        (first, last) if (last - first) as usize == rows.len() - 1 => x.narrow(0, first..last + 1),
        _ => x.take_axis(list(rows), 0),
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
