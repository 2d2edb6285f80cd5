//! The few operations that a custom kernel may stand in for. Layers call them, and do not know
//! which kind runs.

mod activation;
mod chain;
#[cfg(cpu_kernels)]
mod cpu;
pub(crate) mod delta_rule;
mod guarded;
pub(crate) mod metal;
mod plain;
mod rotation;
mod sinkhorn;

use mlx_rs::Array;
use mlx_rs::error::Result;

pub(crate) use activation::Activation;
pub use chain::{forget_chains, fused};
pub(crate) use delta_rule::DeltaInputs;
pub(crate) use plain::Plain;
pub(crate) use rotation::{Rotation, rotate};

use crate::device::has_cpu_kernels;
use crate::ops::Packed;

/// `[outputs, inputs]`, or a stack of such matrices.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a> {
    Dense(&'a Array),
    Packed(Packed<'a>),
}

#[derive(Clone, Copy)]
pub(crate) enum Mask<'a> {
    None,
    /// The last query lines up with the last key.
    Causal,
    /// `[queries, keys]`
    Allowed(&'a Array),
}

pub(crate) trait Backend: Sync {
    /// `x` times the transpose, plus `bias`.
    fn product(&self, x: &Array, weights: Weights, bias: Option<&Array>) -> Result<Array>;

    /// Each of `[rows, inputs]` times the transposes of the stack's matrices that it has `chosen`,
    /// `[rows, choices]`. Gives `[rows * choices, outputs]`.
    fn chosen_product(
        &self,
        x: &Array,
        stack: Weights,
        chosen: &Array,
        is_sorted: bool,
    ) -> Result<Array>;

    /// From queries, keys and values of `[1, heads, tokens, width]` to `[queries, heads * width]`.
    fn attention(&self, inputs: [&Array; 3], scale: f32, mask: Mask) -> Result<Array>;

    /// The activation of `x`, times `up`.
    fn activation(&self, kind: Activation, x: &Array, up: Option<&Array>) -> Result<Array>;

    /// An RMS norm, or with a bias a layer norm. `affine` is nothing, a weight, or a weight and a bias.
    fn norm(&self, x: &Array, affine: &[&Array], eps: f32) -> Result<Array>;

    /// `x` is `[tokens, heads, width]`.
    fn rope(&self, x: &Array, rotation: &Rotation) -> Result<Array>;

    /// Each channel of `[rows, channels]` by its own row of `taps`, with no padding.
    fn convolution(&self, x: &Array, taps: &Array, dilation: i32) -> Result<Array>;

    /// Makes the rows and the columns of the exponentials of `[count, side, side]` each sum to one.
    fn balance(&self, scores: &Array, rounds: i32, eps: f32) -> Result<Array>;

    /// The outputs, shaped like the values, and the new memory.
    fn delta_rule(&self, inputs: &DeltaInputs, memory: &Array) -> Result<(Array, Array)>;
}

#[cfg(cpu_kernels)]
pub(crate) use cpu::kernels as cpu_kernels;

#[cfg(not(cpu_kernels))]
pub(crate) fn cpu_kernels() -> Option<&'static dyn Backend> {
    None
}

/// The one for arrays like `x`.
pub(crate) fn backend(x: &Array) -> &'static dyn Backend {
    cpu_kernels().filter(|_| has_cpu_kernels(x.dtype())).unwrap_or(&Plain)
}
