//! A mixture of experts, in every layout that it is published in.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Gating, Matrix};
use crate::DeviceKind;
use crate::ops::ArrayExt;
use crate::weights::Scope;

/// From this many rows on, grouping them by expert saves more reading than the sort costs.
const SORT_FROM: i32 = 64;
/// Metal's kernel for sorted rows needs several for each expert, which a decode step never has.
const METAL_SORTS_FROM_TOKENS: i32 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExpertsSpec {
    pub count: i32,
    /// How many each token goes to.
    pub active: i32,
    pub inner: i32,
}

impl ExpertsSpec {
    pub fn new(count: i32, active: i32, inner: i32) -> Declared<Self> {
        if active > count {
            return Err(Error::Broken(format!(
                "the config picks {active} of only {count} experts"
            )));
        }
        Ok(Self { count, active, inner })
    }
}

/// How a router's scores become weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Scoring {
    pub sum_to_one: bool,
    /// Each is scored by itself, and the weights are multiplied by this. Otherwise it is a softmax.
    pub sigmoid_gain: Option<f32>,
}

impl Scoring {
    pub fn softmax(sum_to_one: bool) -> Self {
        Self { sum_to_one, sigmoid_gain: None }
    }

    /// The best `active` experts for each token, and their weights: `[tokens, active]`.
    /// `favour` counts in the choice, and not in the weights.
    pub fn route(
        self,
        scores: &Array,
        active: i32,
        favour: Option<&Array>,
    ) -> Result<(Array, Array)> {
        let count = scores.dim(-1);
        let best = |ranked: &Array| {
            ops::argpartition_axis(ranked, count - active, -1)?.narrow(-1, count - active..count)
        };
        // A softmax that is scaled to sum to one over the chosen is the softmax of those alone.
        if self.sum_to_one && self.sigmoid_gain.is_none() && favour.is_none() {
            let chosen = best(scores)?;
            let weights = ops::softmax_axis(scores.take_along_axis(&chosen, -1)?, -1, true)?;
            return Ok((chosen, weights));
        }
        let scores = scores.as_dtype(Dtype::Float32)?;
        let shares = if self.sigmoid_gain.is_some() {
            ops::sigmoid(scores)?
        } else {
            ops::softmax_axis(scores, -1, true)?
        };
        let ranked = favour.map_or(Ok(shares.clone()), |favour| shares.add(favour))?;
        let chosen = best(&ranked)?;
        let mut weights = shares.take_along_axis(&chosen, -1)?;
        if self.sum_to_one {
            weights = weights.divide(weights.sum_axis(-1, true)?)?;
        }
        Ok((chosen, self.sigmoid_gain.map_or(Ok(weights.clone()), |gain| weights.times(gain))?))
    }
}

#[derive(Debug)]
enum Inward {
    /// The gate's outputs, then the up projection's.
    Fused(Matrix),
    Apart {
        gate: Matrix,
        up: Matrix,
    },
}

#[derive(Debug)]
pub(crate) struct Experts {
    inward: Inward,
    down: Matrix,
    gating: Gating,
}

impl Experts {
    pub fn declare(
        parent: &Scope,
        spec: ExpertsSpec,
        hidden: i32,
        gating: Gating,
    ) -> Declared<Self> {
        let ExpertsSpec { count, inner, .. } = spec;
        let (fused_shape, down_shape) = ([count, 2 * inner, hidden], [count, hidden, inner]);
        let experts = parent.at("experts");
        let (inward, down) = if experts.has("gate_up_proj") || experts.has("down_proj") {
            // Qwen3-VL stores both transposed. At most one of them is square.
            let transposed = match inner == hidden {
                true => experts.shape("gate_up_proj")? == [count, hidden, 2 * inner],
                false => experts.shape("down_proj")? == [count, inner, hidden],
            };
            let stack = |name, [count, outputs, inputs]: [i32; 3]| match transposed {
                true => experts.prepared(name, &[count, inputs, outputs], |stack| {
                    stack.swap_axes(1, 2)?.contiguous()
                }),
                false => experts.float(name, &[count, outputs, inputs]),
            };
            (
                Inward::Fused(Matrix::Dense(stack("gate_up_proj", fused_shape)?)),
                Matrix::Dense(stack("down_proj", down_shape)?),
            )
        } else {
            let converted = ["switch_mlp", "experts.switch_glu"]
                .into_iter()
                .find(|name| parent.has_under(name));
            let scope = match converted {
                Some(name) => parent.at(name),
                None if experts.has_under("down_proj") => experts,
                None => experts.stacked(count),
            };
            let apart = |name| Matrix::declare(&scope.at(name), &[count, inner, hidden]);
            let inward = match scope.has("gate_up_proj.weight") {
                true => Inward::Fused(Matrix::declare(&scope.at("gate_up_proj"), &fused_shape)?),
                false => match (apart("gate_proj")?, apart("up_proj")?) {
                    (gate, up) if Matrix::join_stacks(&scope, &gate, &up) => Inward::Fused(gate),
                    (gate, up) => Inward::Apart { gate, up },
                },
            };
            (inward, Matrix::declare(&scope.at("down_proj"), &down_shape)?)
        };
        Ok(Self { inward, down, gating })
    }

    /// `chosen` and `weights` are `[tokens, active]`.
    pub fn apply(&self, x: &Array, chosen: &Array, weights: &Array) -> Result<Array> {
        let (tokens, active) = (chosen.dim(0), chosen.dim(1));
        let is_few = DeviceKind::current().is_metal() && tokens < METAL_SORTS_FROM_TOKENS;
        let outputs = if is_few || tokens * active < SORT_FROM {
            self.through(x, chosen, false)?
        } else {
            let chosen = chosen.reshape(&[-1])?;
            let order = ops::argsort(&chosen)?;
            let owners = order.floor_divide(Array::from_slice(&[active as u32], &[]))?;
            let sorted = chosen.take(&order)?.reshape(&[-1, 1])?;
            self.through(&x.take_axis(owners, 0)?, &sorted, true)?
                .take_axis(ops::argsort(&order)?, 0)?
        };
        let weights = weights.as_dtype(x.dtype())?.expand_dims(-1)?;
        outputs.reshape(&[tokens, active, -1])?.multiply(weights)?.sum_axis(1, false)
    }

    fn through(&self, rows: &Array, chosen: &Array, sorted: bool) -> Result<Array> {
        let (gate, up) = match &self.inward {
            Inward::Fused(both) => both.apply_chosen(rows, chosen, sorted)?.halves(-1)?,
            Inward::Apart { gate, up } => {
                (gate.apply_chosen(rows, chosen, sorted)?, up.apply_chosen(rows, chosen, sorted)?)
            }
        };
        self.down.apply_chosen(
            &self.gating.apply(&gate, Some(&up))?,
            &chosen.reshape(&[-1, 1])?,
            sorted,
        )
    }
}
