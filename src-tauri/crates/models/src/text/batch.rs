//! A ragged batch: the tokens of several sequences, concatenated, for one forward pass.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::running::Running;
use super::{Segment, TextCosts};
use crate::layers::{Convolution, RESIDUAL_SCALE, Rotation};
use crate::ops::{ArrayExt, array_1d};
use crate::pacer::Pacer;
use crate::work;

/// On Metal, a step of this many tokens of one sequence goes to the device half a block at a time.
const LONG_CHUNK: usize = 64;

pub(super) struct Batch<'s, 'a> {
    /// The sequences with tokens among the rows being computed. The others are in `skipped`.
    pub sequences: Vec<Running<'s, 'a>>,
    skipped: Vec<Running<'s, 'a>>,
    /// One for each of the model's ropes.
    pub rotations: Rc<[Rotation]>,
    pub costs: &'s TextCosts,
    pub pacer: Pacer,
    /// The device had no work when the batch began.
    pub was_idle: bool,
}

impl<'s, 'a> Batch<'s, 'a> {
    pub fn new(segments: &'s mut [Segment<'a>], costs: &'s TextCosts) -> Self {
        let (mut sequences, mut rows) = (Vec::new(), 0);
        for segment in segments {
            let (tokens, past) = (segment.tokens.len(), segment.state.tokens);
            let costs = costs.with_kv_bits(segment.state.kv_bits);
            segment.reservation.assert_covers(
                costs.state_bytes(past + tokens, tokens) + costs.step_bytes(tokens, past),
            );
            sequences.push(Running::new(costs, segment, rows));
            rows += tokens;
        }
        let (pacer, was_idle) = (Pacer::new(costs.device), !work::is_running());
        let mut batch =
            Self { sequences, skipped: Vec::new(), rotations: Rc::new([]), costs, pacer, was_idle };
        batch.select(|segment| 0..segment.tokens.len());
        batch
    }

    /// Restricts the following layers to the `span` of each segment. Returns those tokens' rows in
    /// the whole batch.
    pub fn select(&mut self, span: impl Fn(&Segment) -> Range<usize>) -> Vec<u32> {
        self.sequences.append(&mut self.skipped);
        self.sequences.sort_by_key(|sequence| sequence.first_row);
        let (mut rows, mut positions) = (Vec::new(), Vec::new());
        for sequence in &mut self.sequences {
            sequence.span = span(sequence.segment);
            sequence.rows = rows.len() as i32..(rows.len() + sequence.span.len()) as i32;
            rows.extend(sequence.span.clone().map(|token| (sequence.first_row + token) as u32));
            positions.extend_from_slice(&sequence.positions[sequence.span.clone()]);
        }
        self.skipped = self.sequences.extract_if(.., |sequence| sequence.span.is_empty()).collect();
        if !rows.is_empty() {
            self.rotations =
                self.costs.spec().ropes.iter().map(|rope| rope.at(&positions)).collect();
        }
        rows
    }

    /// Starts a piece of work for the pacer. `bytes` maps a sequence's estimates and token count to
    /// its temporaries.
    pub fn begin(&mut self, bytes: impl Fn(&TextCosts, usize) -> u64) -> Result<()> {
        let is_long = |sequence: &Running| sequence.rows.len() >= LONG_CHUNK;
        // This keeps the host from running ahead, so a cancellation takes effect within a layer.
        if self.pacer.device.is_metal() && self.sequences.iter().any(is_long) {
            self.pacer.submit()?;
        }
        self.pacer.begin(self.sequences.iter().map(|own| bytes(&own.costs, own.rows.len())).sum())
    }

    /// Inserts image features. Depth 0 replaces the embeddings; deepstack features are added.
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
                    if self.costs.spec().scales_residual(x.dtype()) {
                        rows = rows.times(RESIDUAL_SCALE)?;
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

    /// Convolves each sequence's rows, continuing from its convolution state at index `slot`.
    pub fn convolve(&mut self, x: &Array, slot: usize, convolution: &Convolution) -> Result<Array> {
        each_sequence(&mut self.sequences, |sequence| {
            convolution.apply(&sequence.extend_conv_state(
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

    /// Advances each state's token count and position.
    pub fn finish(self) {
        self.sequences.into_iter().chain(self.skipped).for_each(Running::finish);
    }
}

/// Selects ascending `rows`. Consecutive ones are a view, which needs no launch.
pub(super) fn pick_rows(x: &Array, rows: &[u32]) -> Result<Array> {
    match (rows[0] as i32, rows[rows.len() - 1] as i32) {
        (first, last) if (last - first) as usize == rows.len() - 1 => x.narrow(0, first..last + 1),
        _ => x.take_axis(array_1d(rows), 0),
    }
}

/// Runs `mix` for each sequence, and concatenates the results. It is for the parts of a layer that
/// use a sequence's own state.
pub(super) fn each_sequence<T>(
    sequences: impl IntoIterator<Item = T>,
    mix: impl FnMut(T) -> Result<Array>,
) -> Result<Array> {
    ops::concatenate(&sequences.into_iter().map(mix).collect::<Result<Vec<_>>>()?, 0)
}
