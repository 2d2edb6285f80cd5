//! Sinkhorn normalisation of small square matrices. As MLX's own operations it would take a hundred
//! launches, twice a layer.

use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};

use super::{Kernel, LANES, Pairs, Source};
use crate::backend::sinkhorn::sinkhorn;
use crate::backend::verified::Verified;
use crate::ops::{ArrayExt, array_1d, noise};

/// The matrix's side, the number of iterations, and the bits of the epsilon.
type Form = (i32, i32, u32);

pub(in crate::backend) struct Sinkhorn(Kernel, Form);

impl Sinkhorn {
    pub fn checked(form: Form) -> Option<Rc<Self>> {
        thread_local!(static KERNELS: Verified<Form, Sinkhorn> = Verified::new("Sinkhorn"));
        KERNELS.with(|kernels| kernels.get(form, || Self::new(form), Self::compare))
    }

    pub(super) fn new(form @ (side, iterations, _): Form) -> Result<Self> {
        let names: [&[_]; 2] = [&["scores", "eps"], &["normalised"]];
        let source = Source::new("sinkhorn", names, include_str!("sinkhorn.metal"));
        let constants = vec![("SIDE", side), ("ITERATIONS", iterations)];
        Ok(Self(Kernel::new(Source { constants, ..source })?, form))
    }

    /// `scores` is `[count, side, side]`.
    pub fn run(&self, scores: &Array) -> Result<Array> {
        let (Self(kernel, (side, _, eps)), count) = (self, scores.dim(0));
        let inputs = [&scores.reshape(&[count, *side, *side])?, &array_1d(&[f32::from_bits(*eps)])];
        let output = [(scores.shape().to_vec(), Dtype::Float32)];
        // SAFETY: the reshape has checked the side, and each thread stays within one matrix.
        Ok(unsafe { kernel.launch(&inputs, &output, [[count, 1, 1], [LANES, 1, 1]]) }?.remove(0))
    }

    pub(super) fn compare(&self) -> Result<Pairs> {
        let (side, iterations, eps) = self.1;
        let scores = noise(1, &[LANES + 5, side, side])?.times(4.0)?;
        Ok(vec![[self.run(&scores)?, sinkhorn(&scores, iterations, f32::from_bits(eps))?]])
    }
}
