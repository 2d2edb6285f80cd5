//! Sinkhorn's balancing of small square matrices. In plain operations it takes a hundred launches,
//! twice a layer.

use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};

use super::{Kernel, LANES, Pairs, Source};
use crate::backend::guarded::Guarded;
use crate::backend::sinkhorn::sinkhorn;
use crate::ops::{ArrayExt, list, noise};

/// The side, the rounds, and the bits of the epsilon.
type Form = (i32, i32, u32);

pub(in crate::backend) struct Sinkhorn(Kernel, Form);

impl Sinkhorn {
    pub fn checked(form: Form) -> Option<Rc<Self>> {
        thread_local!(static KERNELS: Guarded<Form, Sinkhorn> = Guarded::new("balancing"));
        KERNELS.with(|kernels| kernels.get(form, || Self::new(form), Self::compare))
    }

    pub(super) fn new(form @ (side, rounds, _): Form) -> Result<Self> {
        let names: [&[_]; 2] = [&["scores", "eps"], &["balanced"]];
        let source = Source::new("sinkhorn", names, include_str!("sinkhorn.metal"));
        let constants = vec![("SIDE", side), ("ROUNDS", rounds)];
        Ok(Self(Kernel::new(Source { constants, ..source })?, form))
    }

    /// `scores` is `[count, side, side]`.
    pub fn run(&self, scores: &Array) -> Result<Array> {
        let (Self(kernel, (side, _, eps)), count) = (self, scores.dim(0));
        let inputs = [&scores.reshape(&[count, *side, *side])?, &list(&[f32::from_bits(*eps)])];
        let output = [(scores.shape().to_vec(), Dtype::Float32)];
        // SAFETY: the reshape has checked the side, and each thread stays within one matrix.
        Ok(unsafe { kernel.launch(&inputs, &output, [[count, 1, 1], [LANES, 1, 1]]) }?.remove(0))
    }

    pub(super) fn compare(&self) -> Result<Pairs> {
        let (side, rounds, eps) = self.1;
        let scores = noise(1, &[LANES + 5, side, side])?.times(4.0)?;
        Ok(vec![[self.run(&scores)?, sinkhorn(&scores, rounds, f32::from_bits(eps))?]])
    }
}
