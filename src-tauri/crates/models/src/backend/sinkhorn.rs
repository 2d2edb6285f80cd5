//! Sinkhorn normalisation in MLX's own operations.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

pub(super) fn sinkhorn(scores: &Array, iterations: i32, eps: f32) -> Result<Array> {
    let eps = Array::from_f32(eps);
    let mut matrix = ops::softmax_axis(scores, 2, true)?.add(&eps)?;
    for pass in 1..2 * iterations {
        matrix = matrix.divide(matrix.sum_axis(2 - pass % 2, true)?.add(&eps)?)?;
    }
    Ok(matrix)
}
