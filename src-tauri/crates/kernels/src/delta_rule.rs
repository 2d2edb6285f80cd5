//! The gated delta rule, token by token, with a head's memory in the first-level cache.

use std::arch::x86_64::*;

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::bridge::{Raw, are_floats, defer, require};
use crate::lanes::{LANES, exp, load, store, sum, with_scratch};
use crate::{Kernels, team};

impl Kernels {
    /// Gives the outputs, shaped like the values, and the new memory.
    ///
    /// - queries, keys: `[tokens, key_heads, key_dim]`
    /// - values: `[tokens, heads, value_dim]`
    /// - the decay's logarithm: `[tokens, heads, 1 or key_dim]`
    /// - strength: `[tokens, heads]`
    /// - memory: `[heads, value_dim, key_dim]`
    pub fn delta_rule(self, inputs: [&Array; 6]) -> Result<[Array; 2]> {
        let [queries, keys, values, log_decay, strength, memory] = inputs;
        require(
            are_floats(&inputs) && keys.ndim() == 3 && memory.ndim() == 3 && keys.size() > 0,
            "the delta rule",
        )?;
        let (tokens, heads, key_dim) = (keys.dim(0), memory.dim(0), keys.dim(2));
        require(
            queries.shape() == keys.shape()
                && heads % keys.dim(1) == 0
                && memory.dim(2) == key_dim
                && values.shape() == [tokens, heads, memory.dim(1)]
                && [1, key_dim].iter().any(|&width| log_decay.shape() == [tokens, heads, width])
                && strength.shape() == [tokens, heads],
            "the delta rule",
        )?;
        let work = 3 * tokens as usize * memory.size();
        defer([values.shape(), memory.shape()], &inputs, move |arrays| {
            team::share(heads as usize, work, |tasks| {
                // SAFETY: the shapes were checked, `Kernels` stands for the instructions, and each
                // head is one task's.
                tasks.for_each(|head| unsafe { recur(arrays, head) })
            });
        })
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn recur(arrays: &[Raw], head: usize) {
    let [out, memory, queries, keys, values, log_decay, strength, old_memory] =
        std::array::from_fn(|index| arrays[index]);
    let (width, key_head) = (keys.width(), head / (values.size(1) / keys.size(1)));
    let starts = (0..width).step_by(LANES);
    // SAFETY: every index stays within the shapes that `delta_rule` lists.
    with_scratch(starts.len(), |decay| unsafe {
        let lanes = |row: *mut f32, at: usize| load(row.add(at), width - at);
        for token in 0..keys.size(2) {
            let (query, key) = (queries.at(token, key_head), keys.at(token, key_head));
            let (logs, strength) =
                (log_decay.at::<f32>(token, head), *strength.row::<f32>(token).add(head));
            for (at, decay) in starts.clone().zip(&mut *decay) {
                *decay = exp(if log_decay.width() == 1 {
                    _mm256_set1_ps(*logs)
                } else {
                    lanes(logs, at)
                });
            }
            for row in 0..values.width() {
                let cells = memory.at::<f32>(head, row);
                let old = if token == 0 { old_memory.at(head, row) } else { cells };
                let (mut recalled, mut answer) = (_mm256_setzero_ps(), _mm256_setzero_ps());
                for (at, decay) in starts.clone().zip(&*decay) {
                    recalled = _mm256_fmadd_ps(
                        _mm256_mul_ps(lanes(old, at), *decay),
                        lanes(key, at),
                        recalled,
                    );
                }
                let change = _mm256_set1_ps(
                    strength * (*values.at::<f32>(token, head).add(row) - sum(recalled)),
                );
                for (at, decay) in starts.clone().zip(&*decay) {
                    let new = _mm256_fmadd_ps(
                        change,
                        lanes(key, at),
                        _mm256_mul_ps(lanes(old, at), *decay),
                    );
                    store(cells.add(at), width - at, new);
                    answer = _mm256_fmadd_ps(new, lanes(query, at), answer);
                }
                *out.at::<f32>(token, head).add(row) = sum(answer);
            }
        }
    });
}
