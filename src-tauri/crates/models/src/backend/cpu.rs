//! The CPU kernels, and MLX's operations for the few cases that they leave out.

use std::sync::LazyLock;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_kernels::{Curve, Kernels, Visibility};

use super::{Activation, Backend, DeltaInputs, Mask, Plain, Rotation, Weights};
use crate::ops::Packed;

struct Cpu(Kernels);

pub(crate) fn kernels() -> Option<&'static dyn Backend> {
    static CPU: LazyLock<Option<Cpu>> = LazyLock::new(|| Kernels::detect().map(Cpu));
    CPU.as_ref().map(|cpu| cpu as _)
}

fn supported(weights: Weights) -> Option<perch_kernels::Weights> {
    let weights = match weights {
        Weights::Dense(matrix) => perch_kernels::Weights::Dense(matrix),
        Weights::Packed(Packed { weight, scales, biases, scheme }) => {
            perch_kernels::Weights::Packed {
                words: weight,
                scales,
                biases: biases?,
                bits: scheme.bits,
            }
        }
    };
    weights.is_supported().then_some(weights)
}

impl Backend for Cpu {
    fn product(&self, x: &Array, weights: Weights, bias: Option<&Array>) -> Result<Array> {
        supported(weights).map_or_else(
            || Plain.product(x, weights, bias),
            |weights| self.0.product(x, weights, bias),
        )
    }

    fn chosen_product(
        &self,
        x: &Array,
        stack: Weights,
        chosen: &Array,
        is_sorted: bool,
    ) -> Result<Array> {
        supported(stack).map_or_else(
            || Plain.chosen_product(x, stack, chosen, is_sorted),
            |stack| self.0.chosen_product(x, stack, chosen),
        )
    }

    fn attention(&self, inputs: [&Array; 3], scale: f32, mask: Mask) -> Result<Array> {
        let visibility = match mask {
            Mask::None => Visibility::All,
            Mask::Causal => Visibility::Causal,
            Mask::Allowed(allowed) => Visibility::Listed(allowed),
        };
        self.0.attention(inputs, scale, visibility)
    }

    fn activation(&self, kind: Activation, x: &Array, up: Option<&Array>) -> Result<Array> {
        let curve = kind
            .logistic()
            .map_or(Curve::Normal, |[linear, cubic]| Curve::Logistic { linear, cubic });
        self.0.activation(x, curve, up)
    }

    fn norm(&self, x: &Array, affine: &[&Array], eps: f32) -> Result<Array> {
        self.0.norm(x, affine, eps)
    }

    fn rope(&self, x: &Array, rotation: &Rotation) -> Result<Array> {
        self.0.rope(x, &rotation.turns, rotation.runs as usize)
    }

    fn convolution(&self, x: &Array, taps: &Array, dilation: i32) -> Result<Array> {
        self.0.convolution(x, taps, dilation)
    }

    fn balance(&self, scores: &Array, rounds: i32, eps: f32) -> Result<Array> {
        self.0.balance(scores, rounds as usize, eps)
    }

    fn delta_rule(&self, inputs: &DeltaInputs, memory: &Array) -> Result<(Array, Array)> {
        let [queries, keys, values, log_decay, strength] = inputs.arrays();
        self.0.delta_rule([queries, keys, values, log_decay, strength, memory]).map(Into::into)
    }
}
