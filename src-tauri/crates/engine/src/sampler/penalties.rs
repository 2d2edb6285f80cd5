//! Biases, penalties and grammars, for all rows of logits at once.

use std::collections::BTreeMap;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_models::{array_1d, fused};
use perch_prompt::Constraint;

use super::Row;

/// What happens to one token's logit: the bias is added, the penalty scales it, and the cost comes
/// off.
#[derive(Clone, Copy)]
struct Change {
    bias: f32,
    penalty: f32,
    cost: f32,
}

impl Row<'_> {
    fn changes(&self) -> BTreeMap<u32, Change> {
        let (options, mut seen) = (&self.sampler.options, self.sampler.seen.clone());
        for &token in self.draft_tokens.iter().filter(|_| options.is_penalised()) {
            *seen.entry(token).or_default() += 1;
        }
        let penalised = |(token, uses): (u32, u32)| {
            let cost = uses as f32 * options.frequency_penalty
                + uses.min(1) as f32 * options.presence_penalty;
            (token, Change { bias: 0.0, penalty: options.repetition_penalty, cost })
        };
        let mut changes: BTreeMap<_, _> = seen.into_iter().map(penalised).collect();
        for &(token, bias) in &options.logit_bias {
            changes.entry(token).or_insert(Change { bias, penalty: 1.0, cost: 0.0 }).bias = bias;
        }
        changes
    }

    /// The grammar's token mask. It is unknown for a row that follows draft tokens.
    fn allowed(&self) -> Option<&[bool]> {
        let constraint = self.sampler.constraint.as_ref().filter(|_| self.draft_tokens.is_empty());
        constraint.and_then(Constraint::allowed)
    }
}

/// `logits` is `[rows, vocabulary]`.
pub(super) fn adjust(logits: &Array, rows: &[Row]) -> Result<Array> {
    let (mut logits, vocabulary) = (logits.clone(), logits.dim(1) as usize);
    let (mut cells, mut changes) = (Vec::new(), Vec::new());
    for (first, row) in (0..).step_by(vocabulary).zip(rows) {
        for (token, change) in row.changes() {
            cells.push(first + token);
            changes.push(change);
        }
    }
    if !cells.is_empty() {
        let (flat, cells) = (logits.as_dtype(Dtype::Float32)?.reshape(&[-1])?, array_1d(&cells));
        let field =
            |field: fn(&Change) -> f32| array_1d(&changes.iter().map(field).collect::<Vec<_>>());
        let inputs = [
            &flat.take(&cells)?,
            &field(|own| own.bias),
            &field(|own| own.penalty),
            &field(|own| own.cost),
        ];
        let changed = fused((), inputs, |(), [logits, bias, penalty, cost]| {
            let biased = logits.add(bias)?;
            let is_negative = biased.lt(Array::from_f32(0.0))?;
            ops::select(is_negative, biased.multiply(penalty)?, biased.divide(penalty)?)?
                .subtract(cost)
        })?;
        logits = flat.put_along_axis(&cells, changed, 0)?.reshape(logits.shape())?;
    }
    if rows.iter().all(|row| row.allowed().is_none()) {
        return Ok(logits);
    }
    let mut allowed = vec![true; rows.len() * vocabulary];
    for (mask, own) in allowed.chunks_mut(vocabulary).zip(rows.iter().map(Row::allowed)) {
        own.into_iter().for_each(|own| mask.copy_from_slice(&own[..vocabulary]));
    }
    let inputs =
        [&Array::from_slice(&allowed, logits.shape()), &logits, &array_1d(&[f32::NEG_INFINITY])];
    fused((), inputs, |(), [allowed, logits, neg_inf]| ops::select(allowed, logits, neg_inf))
}
