//! The cosines and sines that rope applies in one step.

use std::cell::OnceCell;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use crate::ops::ArrayExt;

/// The turn of each token of a step, whatever its sequence. All layers share it.
#[derive(Debug)]
pub(crate) struct Rotation {
    /// `[tokens, turned channels]`: for each run, its cosines and then its sines.
    pub turns: Array,
    pub runs: i32,
    /// `[tokens, 1, 1]`
    pub query_gains: Option<Array>,
    /// On Metal, [`Self::factors`] for all the channels of a head, which cost no launch.
    pub whole_heads: Option<[Array; 2]>,
    factors: OnceCell<[Array; 2]>,
}

impl Rotation {
    pub fn new(turns: Array, runs: i32) -> Self {
        Self { turns, runs, query_gains: None, whole_heads: None, factors: OnceCell::new() }
    }

    /// What a run's first half and its second give to both: each `[tokens, 1, runs, 2, pairs]`.
    pub fn factors(&self, width: i32) -> Result<&[Array; 2]> {
        let is_whole =
            |[first, _]: &&[Array; 2]| first.shape()[2..].iter().product::<i32>() == width;
        if let Some(factors) = self.whole_heads.as_ref().filter(is_whole).or(self.factors.get()) {
            return Ok(factors);
        }
        let by_first = self.turns.reshape(&[self.turns.dim(0), 1, self.runs, 2, -1])?;
        let (cos, sin) = by_first.halves(3)?;
        let by_second = ops::concatenate(&[sin.negative()?, cos], 3)?;
        Ok(self.factors.get_or_init(|| [by_first, by_second]))
    }
}

/// The halves of each run of channels, times their [`Rotation::factors`].
pub(crate) fn rotate([first, by_first, second, by_second]: [&Array; 4]) -> Result<Array> {
    first.multiply(by_first)?.add(second.multiply(by_second)?)?.as_dtype(first.dtype())
}
