//! The cosines and sines that rope applies in one step.

use std::cell::OnceCell;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use crate::ops::ArrayExt;

/// Rope's cosines and sines for every token of a step, shared by all layers. The rotated channels
/// form `runs` equal groups, in each of which the first half pairs with the second.
#[derive(Debug)]
pub(crate) struct Rotation {
    /// `[tokens, rotary_dim]`: for each group, its cosines and then its sines.
    pub cos_sin: Array,
    pub runs: i32,
    /// `[tokens, 1, 1]`: Llama 4's position-dependent scale for the queries.
    pub query_gains: Option<Array>,
    /// On Metal, [`Self::factors`] for all the channels of a head, computed on the host to save
    /// launches.
    pub whole_heads: Option<[Array; 2]>,
    factors: OnceCell<[Array; 2]>,
}

impl Rotation {
    pub fn new(cos_sin: Array, runs: i32) -> Self {
        Self { cos_sin, runs, query_gains: None, whole_heads: None, factors: OnceCell::new() }
    }

    /// The multipliers of a group's first half, `[cos, sin]`, and of its second, `[-sin, cos]`.
    /// Each is `[tokens, 1, runs, 2, pairs]`.
    pub fn factors(&self, width: i32) -> Result<&[Array; 2]> {
        let is_whole =
            |[first, _]: &&[Array; 2]| first.shape()[2..].iter().product::<i32>() == width;
        if let Some(factors) = self.whole_heads.as_ref().filter(is_whole).or(self.factors.get()) {
            return Ok(factors);
        }
        let by_first = self.cos_sin.reshape(&[self.cos_sin.dim(0), 1, self.runs, 2, -1])?;
        let (cos, sin) = by_first.halves(3)?;
        let by_second = ops::concatenate(&[sin.negative()?, cos], 3)?;
        Ok(self.factors.get_or_init(|| [by_first, by_second]))
    }
}

/// Applies rope, given the two halves of each group and their [`Rotation::factors`].
pub(crate) fn rotate([first, by_first, second, by_second]: [&Array; 4]) -> Result<Array> {
    first.multiply(by_first)?.add(second.multiply(by_second)?)?.as_dtype(first.dtype())
}
