//! A mixture of experts, in every layout that it is published in.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Gating, Matrix};
use crate::DeviceKind;
use crate::ops::ArrayExt;
use crate::weights::Scope;

/// From this many rows on, sorting them by expert saves more weight reads than the sort costs.
const SORT_FROM: i32 = 64;
/// Metal's kernel for sorted rows needs several for each expert, which a decode step never has.
const METAL_SORTS_FROM_TOKENS: i32 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExpertsSpec {
    pub count: i32,
    /// How many experts each token is routed to.
    pub top_k: i32,
    pub intermediate: i32,
}

impl ExpertsSpec {
    pub fn new(count: i32, top_k: i32, intermediate: i32) -> Declared<Self> {
        if top_k > count {
            return Err(Error::Broken(format!("the config picks {top_k} of only {count} experts")));
        }
        Ok(Self { count, top_k, intermediate })
    }
}

/// How a router's scores become weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Scoring {
    pub norm_topk_prob: bool,
    /// If set, the scores go through a sigmoid and the weights are scaled by this. Otherwise, a
    /// softmax.
    pub routed_scaling_factor: Option<f32>,
}

impl Scoring {
    pub fn softmax(norm_topk_prob: bool) -> Self {
        Self { norm_topk_prob, routed_scaling_factor: None }
    }

    /// The best `top_k` experts for each token, and their weights: `[tokens, top_k]` each.
    /// `correction_bias` affects which are chosen, and not their weights.
    pub fn route(
        self,
        scores: &Array,
        top_k: i32,
        correction_bias: Option<&Array>,
    ) -> Result<(Array, Array)> {
        let count = scores.dim(-1);
        let best = |ranked: &Array| {
            ops::argpartition_axis(ranked, count - top_k, -1)?.narrow(-1, count - top_k..count)
        };
        // A softmax renormalised over the chosen experts equals the softmax of their scores alone.
        if self.norm_topk_prob && self.routed_scaling_factor.is_none() && correction_bias.is_none()
        {
            let chosen = best(scores)?;
            let weights = ops::softmax_axis(scores.take_along_axis(&chosen, -1)?, -1, true)?;
            return Ok((chosen, weights));
        }
        let scores = scores.as_dtype(Dtype::Float32)?;
        let shares = if self.routed_scaling_factor.is_some() {
            ops::sigmoid(scores)?
        } else {
            ops::softmax_axis(scores, -1, true)?
        };
        let ranked = correction_bias
            .map_or(Ok(shares.clone()), |correction_bias| shares.add(correction_bias))?;
        let chosen = best(&ranked)?;
        let mut weights = shares.take_along_axis(&chosen, -1)?;
        if self.norm_topk_prob {
            weights = weights.divide(weights.sum_axis(-1, true)?)?;
        }
        Ok((
            chosen,
            self.routed_scaling_factor.map_or(Ok(weights.clone()), |gain| weights.times(gain))?,
        ))
    }
}

#[derive(Debug)]
enum InputProjection {
    /// The gate's outputs, then the up projection's.
    Fused(Matrix),
    Apart {
        gate: Matrix,
        up: Matrix,
    },
}

#[derive(Debug)]
pub(crate) struct Experts {
    in_proj: InputProjection,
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
        let ExpertsSpec { count, intermediate, .. } = spec;
        let (fused_shape, down_shape) =
            ([count, 2 * intermediate, hidden], [count, hidden, intermediate]);
        let experts = parent.at("experts");
        let (in_proj, down) = if experts.has("gate_up_proj") || experts.has("down_proj") {
            // Qwen3-VL stores both transposed. At most one of them is square.
            let transposed = match intermediate == hidden {
                true => experts.shape("gate_up_proj")? == [count, hidden, 2 * intermediate],
                false => experts.shape("down_proj")? == [count, intermediate, hidden],
            };
            let stack = |name, [count, outputs, inputs]: [i32; 3]| match transposed {
                true => experts.prepared(name, &[count, inputs, outputs], |stack| {
                    stack.swap_axes(1, 2)?.contiguous()
                }),
                false => experts.float(name, &[count, outputs, inputs]),
            };
            (
                InputProjection::Fused(Matrix::Dense(stack("gate_up_proj", fused_shape)?)),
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
            let apart = |name| Matrix::declare(&scope.at(name), &[count, intermediate, hidden]);
            let in_proj = match scope.has("gate_up_proj.weight") {
                true => InputProjection::Fused(Matrix::declare(
                    &scope.at("gate_up_proj"),
                    &fused_shape,
                )?),
                false => match (apart("gate_proj")?, apart("up_proj")?) {
                    (gate, up) if Matrix::join_stacks(&scope, &gate, &up) => {
                        InputProjection::Fused(gate)
                    }
                    (gate, up) => InputProjection::Apart { gate, up },
                },
            };
            (in_proj, Matrix::declare(&scope.at("down_proj"), &down_shape)?)
        };
        Ok(Self { in_proj, down, gating })
    }

    /// `chosen` and `weights` are `[tokens, top_k]`.
    pub fn apply(&self, x: &Array, chosen: &Array, weights: &Array) -> Result<Array> {
        let (tokens, top_k) = (chosen.dim(0), chosen.dim(1));
        let is_few = DeviceKind::current().is_metal() && tokens < METAL_SORTS_FROM_TOKENS;
        let outputs = if is_few || tokens * top_k < SORT_FROM {
            self.run_experts(x, chosen, false)?
        } else {
            let chosen = chosen.reshape(&[-1])?;
            let order = ops::argsort(&chosen)?;
            let owners = order.floor_divide(Array::from_slice(&[top_k as u32], &[]))?;
            let sorted = chosen.take(&order)?.reshape(&[-1, 1])?;
            self.run_experts(&x.take_axis(owners, 0)?, &sorted, true)?
                .take_axis(ops::argsort(&order)?, 0)?
        };
        let weights = weights.as_dtype(x.dtype())?.expand_dims(-1)?;
        outputs.reshape(&[tokens, top_k, -1])?.multiply(weights)?.sum_axis(1, false)
    }

    fn run_experts(&self, rows: &Array, chosen: &Array, sorted: bool) -> Result<Array> {
        let (gate, up) = match &self.in_proj {
            InputProjection::Fused(both) => both.gather_matmul(rows, chosen, sorted)?.halves(-1)?,
            InputProjection::Apart { gate, up } => {
                (gate.gather_matmul(rows, chosen, sorted)?, up.gather_matmul(rows, chosen, sorted)?)
            }
        };
        self.down.gather_matmul(
            &self.gating.apply(&gate, Some(&up))?,
            &chosen.reshape(&[-1, 1])?,
            sorted,
        )
    }
}
