//! The norms and the rope of all a layer's heads in two launches: one `rms_norm` over queries, keys
//! and values, and one compiled chain for the norms' weights and the rotation.
//!
//! `fast::rope` would take a launch each for queries and keys, beside their two norms, and it knows
//! one position axis only. Here keys and values also come out side by side, for one cache write.

use std::cell::OnceCell;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::{AttentionSpec, Projections};
use crate::backend::{backend, fused, rotate};
use crate::ops::ArrayExt;
use crate::weights::Param;

/// Heads that one compiled chain processes.
#[derive(Debug)]
struct Group {
    /// For the first and the second half of each run of channels: `[heads, runs, 1, pairs]`.
    weights: Option<[Array; 2]>,
    /// `[heads, 1, 1, 1]`, if any are values, which are not rotated.
    is_value: Option<Array>,
}

#[derive(Debug)]
pub(super) struct JointHeads {
    spec: AttentionSpec,
    eps: f32,
    /// The weights of the query norm, and of any key norm.
    weights: Vec<Param>,
    /// All heads, or the queries and then the rest if gates lie between the queries.
    groups: OnceCell<Vec<Group>>,
}

/// Queries, what goes into the KV cache, and any gate. Each is `[tokens, heads, head_dim]`.
pub(super) type Projected = (Array, Vec<Array>, Option<Array>);

impl JointHeads {
    pub fn new(spec: AttentionSpec, eps: f32, weights: Vec<Param>) -> Self {
        Self { spec, eps, weights, groups: OnceCell::new() }
    }

    fn groups(&self, runs: i32) -> Result<&[Group]> {
        if let Some(groups) = self.groups.get() {
            return Ok(groups);
        }
        let AttentionSpec { heads, kv_heads, head_dim, projections, gated, .. } = self.spec;
        let (keys, values) = match projections {
            Projections::QueriesOnly => (0, 0),
            Projections::KeysAreValues => (kv_heads, 0),
            Projections::Separate | Projections::Fused => (kv_heads, kv_heads),
        };
        let group = |queries: i32, keys: i32, values: i32| {
            // Value heads get the key norm's weights as filler; the chain does not use them.
            let counts = self.weights.iter().zip([queries, keys + values]);
            let rows =
                counts.map(|(weight, count)| ops::broadcast_to(&**weight, &[count, head_dim]));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            let (count, halves) = (queries + keys + values, |all: Array| all.halves(2));
            let weights = (!rows.is_empty())
                .then(|| halves(ops::concatenate(&rows, 0)?.reshape(&[count, runs, 2, -1])?));
            let is_value = (0..count).map(|head| head >= queries + keys);
            Ok(Group {
                weights: weights.transpose()?.map(Into::into),
                is_value: (values > 0).then(|| Array::from_iter(is_value, &[count, 1, 1, 1])),
            })
        };
        let groups: Result<_> = match gated {
            true => [group(heads, 0, 0), group(0, keys, values)].into_iter().collect(),
            false => group(heads, keys, values).map(|all| vec![all]),
        };
        let groups = groups?;
        Ok(self.groups.get_or_init(|| groups))
    }

    /// `projected` is `[tokens, channels]`, and `factors` are a rotation's, over whole heads.
    pub fn apply(&self, projected: &Array, factors: &[Array; 2]) -> Result<Projected> {
        let AttentionSpec { heads, head_dim, projections, gated, norms_values, .. } = self.spec;
        let (tokens, groups) = (projected.dim(0), self.groups(factors[0].dim(2))?);
        let raw = projected.reshape(&[tokens, -1, head_dim])?;
        let normed = match self.weights.is_empty() {
            true => raw.clone(),
            false => backend(&raw).norm(&raw, &[], self.eps)?,
        };
        let (values, count) = (if norms_values { &normed } else { &raw }, raw.dim(1));
        if gated {
            let pairs =
                |x: &Array| x.narrow(1, 0..2 * heads)?.reshape(&[tokens, heads, -1])?.halves(2);
            let rest = |x: &Array| x.narrow(1, 2 * heads..count);
            let (queries, gate) = (pairs(&normed)?.0, pairs(&raw)?.1);
            let kept = groups[1].apply(&rest(&normed)?, &rest(values)?, factors)?;
            return Ok((groups[0].apply(&queries, &queries, factors)?, vec![kept], Some(gate)));
        }
        let rotated = groups[0].apply(&normed, values, factors)?;
        let kept = match projections {
            Projections::QueriesOnly => vec![],
            Projections::KeysAreValues => vec![&rotated, values],
            Projections::Separate | Projections::Fused => vec![&rotated],
        };
        let kept = kept.into_iter().map(|x| x.narrow(1, heads..count)).collect::<Result<_>>()?;
        Ok((rotated.narrow(1, 0..heads)?, kept, None))
    }
}

impl Group {
    fn apply(&self, x: &Array, values: &Array, [by_a, by_b]: &[Array; 2]) -> Result<Array> {
        let in_runs = |x: &Array| x.reshape(&[x.dim(0), x.dim(1), by_a.dim(2), 2, -1]);
        let (a, b) = &in_runs(x)?.halves(3)?;
        match (&self.weights, &self.is_value) {
            (None, None) => fused((), [a, by_a, b, by_b], |(), x| rotate(x)),
            (Some([of_a, of_b]), None) => {
                fused((), [a, of_a, by_a, b, of_b, by_b], |(), x| weigh_and_rotate(x))
            }
            (None, Some(is_value)) => {
                let inputs = [is_value, &in_runs(values)?, a, by_a, b, by_b];
                fused((), inputs, |(), [is_value, values, x @ ..]| {
                    ops::select(is_value, values, rotate(x)?)
                })
            }
            (Some([of_a, of_b]), Some(is_value)) => {
                let inputs = [is_value, &in_runs(values)?, a, of_a, by_a, b, of_b, by_b];
                fused((), inputs, |(), [is_value, values, x @ ..]| {
                    ops::select(is_value, values, weigh_and_rotate(x)?)
                })
            }
        }?
        .reshape(x.shape())
    }
}

fn weigh_and_rotate([a, of_a, by_a, b, of_b, by_b]: [&Array; 6]) -> Result<Array> {
    rotate([&a.multiply(of_a)?, by_a, &b.multiply(of_b)?, by_b])
}
