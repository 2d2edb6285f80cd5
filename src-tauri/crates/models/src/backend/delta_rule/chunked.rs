//! The delta rule as matrix products over chunks of tokens. Only the memory passes from chunk to
//! chunk in order.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};

use super::{DeltaInputs, Outcome, per_value_head};
use crate::ops::ArrayExt;

/// With a decay for each channel, a chunk holds its length squared times the keys' width.
pub(super) fn chunk(decays_per_head: i32) -> i32 {
    if decays_per_head == 1 { 64 } else { 8 }
}

pub(super) fn run(inputs: &DeltaInputs, memory: &Array) -> Result<Outcome> {
    let (tokens, heads) = (inputs.keys.dim(0), memory.dim(0));
    let size = chunk(inputs.log_decay.dim(2)).min((tokens as u32).next_power_of_two() as i32);
    let count = (tokens + size - 1) / size;
    // To `[count, heads, size, width]`. Padding has no strength and no decay, so it changes nothing.
    let chunks = |x: &Array| {
        let x = x.reshape(&[tokens, heads, -1])?;
        let padding = ops::zeros_dtype(&[count * size - tokens, heads, x.dim(2)], Dtype::Float32)?;
        ops::concatenate(&[x, padding], 0)?.reshape(&[count, size, heads, -1])?.swap_axes(1, 2)
    };
    let transposed = |x: &Array| x.swap_axes(-1, -2);
    let (queries, keys) = (
        chunks(&per_value_head(&inputs.queries, heads)?)?,
        chunks(&per_value_head(&inputs.keys, heads)?)?,
    );
    let (values, strength) = (chunks(&inputs.values)?, chunks(&inputs.strength)?);

    // How much is left, at each token, of the memory at the chunk's start and of each earlier token.
    let log_left = chunks(&inputs.log_decay)?.cumsum(2, None, None)?;
    let log_at_end = log_left.narrow(2, size - 1..size)?;
    let left = log_left.exp()?;
    // `[count, heads, later token, earlier token, decays]`. A token leaves nothing to earlier ones.
    let gaps = ops::minimum(
        log_left.expand_dims(3)?.subtract(log_left.expand_dims(2)?)?,
        Array::from_f32(0.0),
    )?;
    let between = gaps.exp()?;
    let against_keys = |x: &Array| {
        let products = match between.dim(4) {
            1 => x.matmul(transposed(&keys)?)?.multiply(between.squeeze_axes(&[4])?)?,
            _ => between
                .multiply(keys.expand_dims(2)?)?
                .matmul(x.expand_dims(4)?)?
                .squeeze_axes(&[4])?,
        };
        ops::tril(products, 0)
    };

    // Each write depends on the earlier writes of its chunk: a triangular system.
    let strong_keys = keys.multiply(&strength)?;
    let untangle = invert_unit_lower(&against_keys(&strong_keys)?, size)?;
    let per_chunk = [
        untangle.matmul(values.multiply(&strength)?)?,
        untangle.matmul(strong_keys.multiply(&left)?)?,
        queries.multiply(&left)?,
        against_keys(&queries)?,
        keys.multiply(log_at_end.subtract(&log_left)?.exp()?)?,
        log_at_end.exp()?,
    ];

    let (mut outputs, mut memory) = (Vec::new(), memory.expand_dims(0)?);
    for chunk in 0..count {
        let [writes, erasures, queries, scores, keys, decay] =
            per_chunk.each_ref().map(|x| x.narrow(0, chunk..chunk + 1));
        let recall = transposed(&memory)?;
        let changes = writes?.subtract(erasures?.matmul(&recall)?)?;
        outputs.push(queries?.matmul(&recall)?.add(scores?.matmul(&changes)?)?);
        memory = memory.multiply(decay?)?.add(transposed(&changes)?.matmul(keys?)?)?;
    }
    let outputs =
        ops::concatenate(&outputs, 0)?.swap_axes(1, 2)?.reshape(&[count * size, heads, -1])?;
    Ok((outputs.narrow(0, 0..tokens)?, memory.squeeze_axes(&[0])?))
}

/// The inverse of the identity plus what `matrix` has below its diagonal, by doubling the blocks
/// that are solved. A power series would overflow on repeated keys.
fn invert_unit_lower(matrix: &Array, size: i32) -> Result<Array> {
    let mut inverse = ops::eye::<f32>(size, None, None)?;
    for block in (0..size.ilog2()).map(|level| 1 << level) {
        let joins = (0..size * size).map(|cell| {
            let (row, column) = (cell / size / block, cell % size / block);
            f32::from(row % 2 == 1 && column == row - 1)
        });
        let coupling = matrix.multiply(Array::from_iter(joins, &[size, size]))?;
        inverse = inverse.subtract(inverse.matmul(coupling)?.matmul(&inverse)?)?;
    }
    Ok(inverse)
}
