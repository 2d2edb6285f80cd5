//! Activations, norms, rope and short convolutions: one pass over each row, where MLX makes many
//! scalar ones.

use std::arch::x86_64::*;

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::bridge::{ArrayView, are_floats, defer, require};
use crate::simd::{LANES, Lanes, exp, load, polynomial, store, sum};
use crate::{Kernels, thread_pool};

const ELEMENTS_PER_TASK: usize = 8192;

/// An activation is `x * gate(x)`.
#[derive(Debug, Clone, Copy)]
pub enum Gate {
    /// The sigmoid of `linear * x + cubic * x³`.
    Logistic { linear: f32, cubic: f32 },
    /// The standard normal CDF, for the exact GELU.
    Normal,
}

/// `fill` gets the arrays and the number of a row to write.
fn by_rows(
    shape: &[i32],
    inputs: &[&Array],
    fill: impl Fn(&[ArrayView], usize) + Send + Sync + 'static,
) -> Result<Array> {
    require(are_floats(inputs), "a row")?;
    let [out] = defer([shape], inputs, move |arrays| {
        let (rows, width) = (arrays[0].rows(), arrays[0].width());
        let at_once = ELEMENTS_PER_TASK.div_ceil(width);
        thread_pool::parallel_for(rows.div_ceil(at_once), 8 * rows * width, |tasks| {
            tasks
                .flat_map(|task| task * at_once..rows.min((task + 1) * at_once))
                .for_each(|row| fill(arrays, row));
        });
    })?;
    Ok(out)
}

impl Kernels {
    /// The activation of `x`, times `up`.
    pub fn activation(self, x: &Array, gate: Gate, up: Option<&Array>) -> Result<Array> {
        require(up.is_none_or(|up| up.shape() == x.shape()), "the activation")?;
        let inputs: Vec<_> = [x].into_iter().chain(up).collect();
        // SAFETY: the shapes were checked, and `Kernels` stands for the instructions.
        by_rows(x.shape(), &inputs, move |arrays, row| unsafe { activate(arrays, row, gate) })
    }

    /// An RMS norm, or with a bias a layer norm. `affine` is nothing, a weight, or a weight and a
    /// bias.
    pub fn norm(self, x: &Array, affine: &[&Array], eps: f32) -> Result<Array> {
        require(
            x.ndim() > 0 && affine.iter().all(|array| array.shape() == [x.dim(-1)]),
            "the norm",
        )?;
        // SAFETY: as in `activation`.
        by_rows(x.shape(), &[&[x], affine].concat(), move |arrays, row| unsafe {
            normalise(arrays, row, eps)
        })
    }

    /// A depthwise convolution of `[rows, channels]` with `taps`, `[channels, kernel]`, unpadded.
    pub fn convolution(self, x: &Array, taps: &Array, dilation: i32) -> Result<Array> {
        require(
            x.ndim() == 2 && taps.ndim() == 2 && taps.dim(0) == x.dim(1) && dilation > 0,
            "the convolution",
        )?;
        let rows = x.dim(0) - (taps.dim(1) - 1) * dilation;
        require(rows > 0, "the convolution")?;
        by_rows(&[rows, x.dim(1)], &[x, taps], move |arrays, row| {
            let (out, taps) = (arrays[0].row::<f32>(row), arrays[2]);
            for tap in 0..taps.width() {
                let input = arrays[1].at::<f32>(0, row + tap * dilation as usize);
                for channel in 0..arrays[0].width() {
                    // SAFETY: the shapes were checked, and the first tap writes before any reads.
                    unsafe {
                        let so_far = if tap == 0 { 0.0 } else { *out.add(channel) };
                        *out.add(channel) =
                            so_far + *input.add(channel) * *taps.at::<f32>(0, channel).add(tap);
                    }
                }
            }
        })
    }

    /// `x` is `[tokens, heads, width]`. The rotated channels form `runs` equal groups, in each of
    /// which the first half pairs with the second. A token's `cos_sin` has each group's cosines,
    /// then its sines.
    pub fn rope(self, x: &Array, cos_sin: &Array, runs: usize) -> Result<Array> {
        require(
            x.ndim() == 3
                && cos_sin.ndim() == 2
                && cos_sin.dim(0) == x.dim(0)
                && cos_sin.dim(1) <= x.dim(2)
                && runs > 0
                && (cos_sin.dim(1) as usize).is_multiple_of(2 * runs),
            "the rope",
        )?;
        // SAFETY: as in `activation`.
        by_rows(x.shape(), &[x, cos_sin], move |arrays, row| unsafe {
            apply_rope(arrays, row, runs)
        })
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn gate_value(gate: Gate, x: Lanes) -> Lanes {
    let (one, square) = (_mm256_set1_ps(1.0), _mm256_mul_ps(x, x));
    match gate {
        Gate::Logistic { linear, cubic } => _mm256_div_ps(
            one,
            _mm256_add_ps(one, exp(_mm256_mul_ps(x, polynomial(square, [-cubic, -linear])))),
        ),
        // Formula 26.2.17 of Abramowitz and Stegun, good to 1e-7.
        Gate::Normal => {
            let size = _mm256_andnot_ps(_mm256_set1_ps(-0.0), x);
            let t = _mm256_div_ps(one, polynomial(size, [0.231_641_9, 1.0]));
            let series = polynomial(
                t,
                [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0],
            );
            let tail = _mm256_mul_ps(series, exp(polynomial(square, [-0.5, -0.918_938_5])));
            _mm256_blendv_ps(_mm256_sub_ps(one, tail), tail, x)
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn activate(arrays: &[ArrayView], row: usize, gate: Gate) {
    let (out, x, width) = (arrays[0].row::<f32>(row), arrays[1].row::<f32>(row), arrays[0].width());
    let up = arrays.get(2).map(|up| up.row::<f32>(row));
    for at in (0..width).step_by(LANES) {
        // SAFETY: each row is `width` long.
        unsafe {
            let x = load(x.add(at), width - at);
            let mut value = _mm256_mul_ps(x, gate_value(gate, x));
            if let Some(up) = up {
                value = _mm256_mul_ps(value, load(up.add(at), width - at));
            }
            store(out.add(at), width - at, value);
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn normalise(arrays: &[ArrayView], row: usize, eps: f32) {
    let (out, width) = (arrays[0].row::<f32>(row), arrays[0].width());
    let (mut x, starts) = (arrays[1].row::<f32>(row), (0..width).step_by(LANES));
    let [weight, bias] = [2, 3].map(|index| arrays.get(index).map(|array| array.row::<f32>(0)));
    // SAFETY: each row is `width` long.
    unsafe {
        let lanes = |row: *mut f32, at: usize| load(row.add(at), width - at);
        if bias.is_some() {
            let total = starts
                .clone()
                .fold(_mm256_setzero_ps(), |total, at| _mm256_add_ps(total, lanes(x, at)));
            let mean = _mm256_set1_ps(sum(total) / width as f32);
            for at in starts.clone() {
                store(out.add(at), width - at, _mm256_sub_ps(lanes(x, at), mean));
            }
            x = out;
        }
        let squares = starts.clone().fold(_mm256_setzero_ps(), |total, at| {
            _mm256_fmadd_ps(lanes(x, at), lanes(x, at), total)
        });
        let factor = _mm256_set1_ps((sum(squares) / width as f32 + eps).sqrt().recip());
        for at in starts {
            let mut value = _mm256_mul_ps(lanes(x, at), factor);
            if let Some(weight) = weight {
                value = _mm256_mul_ps(value, lanes(weight, at));
            }
            if let Some(bias) = bias {
                value = _mm256_add_ps(value, lanes(bias, at));
            }
            store(out.add(at), width - at, value);
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn apply_rope(arrays: &[ArrayView], row: usize, runs: usize) {
    let (out, x) = (arrays[0].row::<f32>(row), arrays[1].row::<f32>(row));
    let (cos_sin, rotary_dim) = (arrays[2].row::<f32>(row / arrays[0].size(1)), arrays[2].width());
    let pairs = rotary_dim / runs / 2;
    // SAFETY: `cos_sin` covers the first `rotary_dim` channels, and the others are copied.
    unsafe {
        for run in (0..rotary_dim).step_by(2 * pairs) {
            for pair in (0..pairs).step_by(LANES) {
                let (first, second, left) = (run + pair, run + pairs + pair, pairs - pair);
                let (a, b) = (load(x.add(first), left), load(x.add(second), left));
                let (cos, sin) = (load(cos_sin.add(first), left), load(cos_sin.add(second), left));
                store(out.add(first), left, _mm256_fmsub_ps(a, cos, _mm256_mul_ps(b, sin)));
                store(out.add(second), left, _mm256_fmadd_ps(b, cos, _mm256_mul_ps(a, sin)));
            }
        }
        out.add(rotary_dim)
            .copy_from_nonoverlapping(x.add(rotary_dim), arrays[0].width() - rotary_dim);
    }
}
