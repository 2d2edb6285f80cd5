//! Linear layers that share an input, such as the query, key and value projections. If their
//! weights are stored alike, they load as one matrix and run as one matmul.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::Linear;
use crate::weights::Scope;

#[derive(Debug)]
pub(crate) struct MergedLinear {
    /// One, if they are joined.
    linears: Vec<Linear>,
    /// Where each part starts, and where the last ends.
    bounds: Vec<i32>,
}

impl MergedLinear {
    /// `linear` declares a layer from its name, inputs and outputs.
    pub fn declare(
        scope: &Scope,
        inputs: i32,
        parts: &[(&str, i32)],
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        let apart = parts
            .iter()
            .map(|&(name, outputs)| linear(name, inputs, outputs))
            .collect::<Declared<_>>()?;
        let widths: Vec<_> = parts.iter().map(|part| part.1).collect();
        Ok(Self { linears: Linear::join(scope, apart), bounds: bounds(&widths) })
    }

    /// Like [`Self::declare`], but accepts a checkpoint that stores them merged, as `joined`.
    pub fn declare_either(
        scope: &Scope,
        joined: &str,
        inputs: i32,
        parts: &[(&str, i32)],
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        if !scope.has_under(joined) {
            return Self::declare(scope, inputs, parts, linear);
        }
        let widths: Vec<_> = parts.iter().map(|part| part.1).collect();
        Ok(Self::stored(linear(joined, inputs, widths.iter().sum())?, &widths))
    }

    /// Wraps a layer that is stored merged. `widths` are its parts' output widths.
    pub fn stored(linear: Linear, widths: &[i32]) -> Self {
        Self { linears: vec![linear], bounds: bounds(widths) }
    }

    /// The layers that give only these parts.
    pub fn only(&self, parts: Range<usize>) -> Result<Self> {
        let bounds = &self.bounds[parts.start..=parts.end];
        let linears = match &self.linears[..] {
            [joined] => vec![joined.narrow(bounds[0]..bounds[parts.len()])?],
            apart => apart[parts].to_vec(),
        };
        Ok(Self { linears, bounds: bounds.iter().map(|bound| bound - bounds[0]).collect() })
    }

    pub fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// One array if the layers are merged, else one for each part.
    pub fn outputs(&self, x: &Array) -> Result<Vec<Array>> {
        self.linears.iter().map(|linear| linear.apply(x)).collect()
    }

    pub fn split(&self, outputs: Vec<Array>) -> Result<Vec<Array>> {
        match outputs.len() < self.count() {
            true => outputs[0].split_at_indices(&self.bounds[1..self.count()], -1),
            false => Ok(outputs),
        }
    }

    pub fn parts(&self, x: &Array) -> Result<Vec<Array>> {
        self.split(self.outputs(x)?)
    }

    /// The outputs of all parts, concatenated.
    pub fn whole(&self, x: &Array) -> Result<Array> {
        ops::concatenate(&self.outputs(x)?, -1)
    }

    pub fn is_joined(&self) -> bool {
        self.linears.len() == 1
    }
}

fn bounds(widths: &[i32]) -> Vec<i32> {
    (0..=widths.len()).map(|part| widths[..part].iter().sum()).collect()
}
