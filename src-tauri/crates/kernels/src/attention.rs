//! Attention that never holds the score matrix. The queries of one key head lie side by side, a
//! query to a lane, and meet the keys a stretch at a time.

use std::arch::x86_64::*;
use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};

use crate::bridge::{Raw, are_floats, defer, require};
use crate::lanes::{LANES, Lanes, exp, floats, tile, with_scratch};
use crate::{Kernels, team};

const STRETCH: usize = 96;
const HIDDEN: f32 = -1e30;

/// Which keys each query sees.
#[derive(Clone, Copy)]
pub enum Visibility<'a> {
    All,
    /// The last query lines up with the last key.
    Causal,
    /// `[queries, keys]`
    Listed(&'a Array),
}

impl Kernels {
    /// From `[1, heads, tokens, width]` each, to `[queries, heads * the values' width]`.
    pub fn attention(
        self,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
        visibility: Visibility,
    ) -> Result<Array> {
        let mut inputs = vec![queries, keys, values];
        require(
            are_floats(&inputs)
                && inputs
                    .iter()
                    .all(|input| input.ndim() == 4 && input.dim(0) == 1 && input.size() > 0),
            "the attention",
        )?;
        require(
            keys.shape()[..3] == values.shape()[..3]
                && queries.dim(3) == keys.dim(3)
                && queries.dim(1) % keys.dim(1) == 0,
            "the attention",
        )?;
        let is_causal = matches!(visibility, Visibility::Causal);
        require(!is_causal || queries.dim(2) <= keys.dim(2), "the attention")?;
        if let Visibility::Listed(mask) = visibility {
            require(
                mask.dtype() == Dtype::Bool && mask.shape() == [queries.dim(2), keys.dim(2)],
                "the attention",
            )?;
            inputs.push(mask);
        }
        let [out] =
            defer([&[queries.dim(2), queries.dim(1) * values.dim(3)]], &inputs, move |arrays| {
                let [out, queries, keys, values] = [0, 1, 2, 3].map(|index| arrays[index]);
                let repeats = queries.size(2) / keys.size(2);
                let attention = Attention {
                    out,
                    queries,
                    keys,
                    values,
                    mask: arrays.get(4).copied(),
                    is_causal,
                    scale,
                    repeats,
                };
                match repeats * queries.size(1) {
                    ..=LANES => attention.run::<8, 1>(),
                    _ => attention.run::<6, 2>(),
                }
            })?;
        Ok(out)
    }
}

struct Attention {
    out: Raw,
    queries: Raw,
    keys: Raw,
    values: Raw,
    mask: Option<Raw>,
    is_causal: bool,
    scale: f32,
    /// Query heads for each key head. A key head's rows go through them, token by token.
    repeats: usize,
}

impl Attention {
    fn run<const ROWS: usize, const WIDE: usize>(&self) {
        let (rows, heads) = (self.repeats * self.queries.size(1), self.keys.size(2));
        let (groups, widths) =
            (rows.div_ceil(WIDE * LANES), self.keys.width() + self.values.width());
        team::share(
            heads * groups,
            heads * groups * WIDE * LANES * self.keys.size(1) * widths,
            |tasks| {
                with_scratch(WIDE * (widths + STRETCH), |scratch| {
                    for task in tasks {
                        let first = task % groups * WIDE * LANES;
                        let own = first..rows.min(first + WIDE * LANES);
                        // SAFETY: the shapes were checked, `Kernels` stands for the instructions, and
                        // no other task writes these rows.
                        unsafe {
                            self.attend::<ROWS, WIDE>(task / groups, own, scratch.as_chunks_mut().0)
                        };
                    }
                });
            },
        );
    }

    /// The first key that a row does not see, whatever the mask says.
    fn horizon(&self, row: usize) -> usize {
        let later = if self.is_causal { self.queries.size(1) - 1 - row / self.repeats } else { 0 };
        self.keys.size(1) - later
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn attend<const ROWS: usize, const WIDE: usize>(
        &self,
        head: usize,
        rows: Range<usize>,
        scratch: &mut [[Lanes; WIDE]],
    ) {
        let (lanes, width) = (WIDE * LANES, self.values.width());
        let query_head = |row: usize| head * self.repeats + row % self.repeats;
        scratch.fill([_mm256_setzero_ps(); WIDE]);
        let (queries, rest) = scratch.split_at_mut(self.keys.width());
        let (mixed, scores) = rest.split_at_mut(width);
        for (lane, row) in rows.clone().enumerate() {
            let query = self.queries.at::<f32>(query_head(row), row / self.repeats);
            for (at, cells) in
                floats(queries.as_flattened_mut()).chunks_exact_mut(lanes).enumerate()
            {
                // SAFETY: a query is as wide as a key.
                cells[lane] = self.scale * unsafe { *query.add(at) };
            }
        }

        let (mut highest, mut total) =
            ([_mm256_set1_ps(HIDDEN); WIDE], [_mm256_setzero_ps(); WIDE]);
        let end = self.horizon(rows.end - 1);
        for start in (0..end).step_by(STRETCH) {
            let count = STRETCH.min(end - start);
            for first in (0..count).step_by(ROWS) {
                let keys = std::array::from_fn(|key| {
                    self.keys.at::<f32>(head, (start + first + key).min(end - 1)).cast_const()
                });
                // SAFETY: these keys exist.
                scores[first..first + ROWS].copy_from_slice(&unsafe {
                    tile::<ROWS, WIDE>(
                        keys,
                        1,
                        keys[ROWS - 1].wrapping_offset(self.keys.stride(1)),
                        queries,
                    )
                });
            }
            let scores = &mut scores[..count];
            // SAFETY: these rows and keys exist.
            unsafe {
                self.hide(rows.clone(), start..start + count, floats(scores.as_flattened_mut()))
            };
            let kept = weigh(scores, &mut highest, &mut total);
            for (first, mixed) in (0..).step_by(ROWS).zip(mixed.chunks_mut(ROWS)) {
                let value = self.values.at::<f32>(head, start).cast_const();
                let channels = std::array::from_fn(|channel| {
                    value.wrapping_add((first + channel).min(width - 1))
                });
                // SAFETY: these channels exist, in `count` values.
                let sums =
                    unsafe { tile::<ROWS, WIDE>(channels, self.values.stride(1), value, scores) };
                for (mixed, sums) in mixed.iter_mut().zip(sums) {
                    *mixed = std::array::from_fn(|wide| {
                        _mm256_fmadd_ps(mixed[wide], kept[wide], sums[wide])
                    });
                }
            }
        }

        for ((lane, row), total) in rows.enumerate().zip(floats(&mut total)) {
            let (out, share) = (self.out.row::<f32>(row / self.repeats), total.recip());
            for (at, cells) in floats(mixed.as_flattened_mut()).chunks_exact(lanes).enumerate() {
                // SAFETY: the token's row has this head's channels.
                unsafe { *out.add(query_head(row) * width + at) = cells[lane] * share };
            }
        }
    }

    /// `scores` is `[keys, lanes]`.
    #[inline]
    unsafe fn hide(&self, rows: Range<usize>, keys: Range<usize>, scores: &mut [f32]) {
        if self.mask.is_none() && self.horizon(rows.start) >= keys.end {
            return;
        }
        let lanes = scores.len() / keys.len();
        for (lane, row) in rows.enumerate() {
            let (horizon, mask) =
                (self.horizon(row), self.mask.map(|mask| mask.row::<bool>(row / self.repeats)));
            for (key, cells) in keys.clone().zip(scores.chunks_exact_mut(lanes)) {
                // SAFETY: the mask has a cell for each query and key.
                if key >= horizon || mask.is_some_and(|mask| !unsafe { *mask.add(key) }) {
                    cells[lane] = HIDDEN;
                }
            }
        }
    }
}

/// Turns scores into weights against the highest score so far. Gives what earlier weights shrink by.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn weigh<const WIDE: usize>(
    scores: &mut [[Lanes; WIDE]],
    highest: &mut [Lanes; WIDE],
    total: &mut [Lanes; WIDE],
) -> [Lanes; WIDE] {
    let mut kept = *highest;
    for scores in scores.iter() {
        for wide in 0..WIDE {
            highest[wide] = _mm256_max_ps(highest[wide], scores[wide]);
        }
    }
    for wide in 0..WIDE {
        kept[wide] = exp(_mm256_sub_ps(kept[wide], highest[wide]));
        total[wide] = _mm256_mul_ps(total[wide], kept[wide]);
    }
    for scores in scores {
        for wide in 0..WIDE {
            scores[wide] = exp(_mm256_sub_ps(scores[wide], highest[wide]));
            total[wide] = _mm256_add_ps(total[wide], scores[wide]);
        }
    }
    kept
}
