//! MLX's own operations: what a Mac runs, and what every kernel is checked against.

use mlx_rs::error::Result;
use mlx_rs::fast::{self, ScaledDotProductAttentionMask};
use mlx_rs::{Array, Dtype, ops};

use super::chain::Chain;
use super::{Backend, DeltaInputs, Mask, Weights, delta_rule};
use crate::device::METAL;
use crate::layers::{Activation, Rotation};
use crate::ops::{ArrayExt, gather_matmul};

pub(super) struct Plain;

impl Backend for Plain {
    fn product(&self, x: &Array, weights: Weights, bias: Option<&Array>) -> Result<Array> {
        match (weights, bias) {
            (Weights::Dense(matrix), None) => x.matmul(matrix.swap_axes(-1, -2)?),
            (Weights::Dense(matrix), Some(bias)) => {
                ops::addmm(bias, x, matrix.swap_axes(-1, -2)?, None, None)
            }
            (Weights::Packed(packed), None) => packed.matmul(x, true),
            (Weights::Packed(packed), Some(bias)) => packed.matmul(x, true)?.add(bias),
        }
    }

    fn chosen_product(
        &self,
        x: &Array,
        stack: Weights,
        chosen: &Array,
        is_sorted: bool,
    ) -> Result<Array> {
        let rows = x.reshape(&[x.dim(0), 1, 1, -1])?;
        let outputs = match stack {
            Weights::Dense(stack) => {
                // MLX gathers only float32 on the CPU.
                let dtype = if METAL { x.dtype() } else { Dtype::Float32 };
                let stack = stack.as_dtype(dtype)?.swap_axes(-1, -2)?;
                gather_matmul(&rows.as_dtype(dtype)?, &stack, chosen, is_sorted)?
                    .as_dtype(x.dtype())?
            }
            Weights::Packed(packed) => packed.gather_matmul(&rows, chosen, is_sorted)?,
        };
        outputs.reshape(&[chosen.size() as i32, -1])
    }

    fn attention(
        &self,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
        mask: Mask,
    ) -> Result<Array> {
        let tokens = queries.dim(2);
        let mask = match mask {
            Mask::None => None,
            Mask::Causal => Some(ScaledDotProductAttentionMask::Causal),
            Mask::Allowed(allowed) => Some(ScaledDotProductAttentionMask::Array(allowed)),
        };
        // The CPU makes a product for each head, so heads that share keys go as one head's rows.
        let queries = match tokens == 1 && mask.is_none() && !METAL {
            true => &queries.reshape(&[1, keys.dim(1), -1, keys.dim(3)])?,
            false => queries,
        };
        let mixed = fast::scaled_dot_product_attention(queries, keys, values, scale, mask, None)?;
        if tokens == 1 { mixed } else { mixed.swap_axes(1, 2)? }.reshape(&[tokens, -1])
    }

    fn activation(&self, kind: Activation, x: &Array, up: Option<&Array>) -> Result<Array> {
        Chain::Activate(kind).apply(&[x].into_iter().chain(up).cloned().collect::<Vec<_>>())
    }

    fn norm(&self, x: &Array, affine: &[&Array], eps: f32) -> Result<Array> {
        match *affine {
            [weight, bias] => fast::layer_norm(x, weight, bias, eps),
            _ => fast::rms_norm(x, affine.first().copied(), eps),
        }
    }

    fn rope(&self, x: &Array, rotation: &Rotation) -> Result<Array> {
        let ([tokens, heads, width], turned) =
            ([0, 1, 2].map(|axis| x.dim(axis)), rotation.turns.dim(1));
        let halves = x
            .narrow(2, 0..turned)?
            .reshape(&[tokens, heads, rotation.runs, 2, -1])?
            .split_equal(2, 3)?;
        let [by_first, by_second] = rotation.factors()?.clone();
        let head = Chain::Turn
            .apply(&[halves[0].clone(), by_first, halves[1].clone(), by_second])?
            .reshape(&[tokens, heads, turned])?;
        if turned == width {
            Ok(head)
        } else {
            ops::concatenate(&[head, x.narrow(2, turned..width)?], 2)
        }
    }

    fn balance(&self, scores: &Array, rounds: i32, eps: f32) -> Result<Array> {
        super::balance::run(scores, rounds, eps)
    }

    fn delta_rule(&self, inputs: &DeltaInputs, memory: &Array) -> Result<(Array, Array)> {
        delta_rule::run(inputs, memory)
    }
}
