//! Sinkhorn normalisation of small square matrices, for which MLX would run hundreds of operations.

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::Kernels;
use crate::bridge::{are_floats, defer, require};

impl Kernels {
    /// Takes the softmax of each row of `[count, side, side]`, then makes the columns and the rows
    /// sum to one in turn. `eps` keeps every sum from zero.
    pub fn sinkhorn(self, scores: &Array, iterations: usize, eps: f32) -> Result<Array> {
        require(
            are_floats([&scores]) && scores.ndim() == 3 && scores.dim(1) == scores.dim(2),
            "the Sinkhorn",
        )?;
        let [out] = defer([scores.shape()], &[scores], move |arrays| {
            let side = arrays[0].width();
            for matrix in 0..arrays[0].size(2) {
                // SAFETY: the output is dense, and nothing else refers to it yet.
                let cells = unsafe {
                    std::slice::from_raw_parts_mut(arrays[0].at::<f32>(matrix, 0), side * side)
                };
                for (row, cells) in cells.chunks_mut(side).enumerate() {
                    // SAFETY: the input has the same shape.
                    let scores = unsafe {
                        std::slice::from_raw_parts(arrays[1].at::<f32>(matrix, row), side)
                    };
                    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
                    let total: f32 = scores.iter().map(|score| (score - highest).exp()).sum();
                    cells
                        .iter_mut()
                        .zip(scores)
                        .for_each(|(cell, score)| *cell = (score - highest).exp() / total + eps);
                }
                for (pass, line) in
                    (1..2 * iterations).flat_map(|pass| (0..side).map(move |line| (pass, line)))
                {
                    let (first, step) = if pass % 2 == 1 { (line, side) } else { (line * side, 1) };
                    let total = cells[first..].iter().step_by(step).take(side).sum::<f32>() + eps;
                    cells[first..]
                        .iter_mut()
                        .step_by(step)
                        .take(side)
                        .for_each(|cell| *cell /= total);
                }
            }
        })?;
        Ok(out)
    }
}
