//! `x @ weights.T`. Unlike a BLAS, it never repacks dense weights, which takes most of the time of
//! a matmul with few rows.

use std::arch::x86_64::*;
use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};

use crate::bridge::{ArrayView, are_floats, defer, require};
use crate::simd::{LANES, Lanes, floats, load, sum, tile, with_scratch};
use crate::weights::WeightViews;
use crate::{Kernels, Weights, thread_pool};

/// Up to this many input rows use dot products. More are transposed, with one row in each SIMD
/// lane.
const FEW_ROWS: usize = 6;
/// Sized so that a block of input rows stays in the L2 cache while the weights stream past.
const BLOCK_BYTES: usize = 256 << 10;
const BLOCK_STEP: usize = 2 * LANES;
const OUTPUTS_PER_TASK: usize = 48;
/// The most rows of weights in one tile.
const PANEL: usize = 8;

impl Kernels {
    /// `x` times the transpose of `weights`, plus `bias`.
    pub fn matmul(self, x: &Array, weights: Weights, bias: Option<&Array>) -> Result<Array> {
        let matrix = weights.arrays()[0];
        require(
            x.ndim() > 0 && are_floats([&x]) && weights.fit(x.dim(-1)) && matrix.ndim() == 2,
            "the matmul",
        )?;
        require(
            bias.is_none_or(|bias| are_floats([&bias]) && bias.shape() == [matrix.dim(0)]),
            "the matmul",
        )?;
        let shape = [&x.shape()[..x.ndim() - 1], &[matrix.dim(0)]].concat();
        let (bits, first_weight) = (weights.bits(), 2 + usize::from(bias.is_some()));
        let inputs: Vec<_> = [x].into_iter().chain(bias).chain(weights.arrays()).collect();
        let [out] = defer([&shape], &inputs, move |arrays| {
            let (weights, bias) = (
                WeightViews { arrays: &arrays[first_weight..], bits },
                arrays[2..first_weight].first(),
            );
            Matmul { out: arrays[0], x: arrays[1], repeats: 1, weights, bias }
                .run([(0, 0..arrays[0].rows())]);
        })?;
        Ok(out)
    }

    /// Multiplies rows of `x` by the transposes of the `chosen` matrices of the stack, and returns
    /// `[choices, outputs]`. With more choices than rows, consecutive choices share a row.
    pub fn gather_matmul(self, x: &Array, stack: Weights, chosen: &Array) -> Result<Array> {
        let matrices = stack.arrays()[0];
        require(
            x.size() > 0 && x.ndim() > 0 && are_floats([&x]) && stack.fit(x.dim(-1)),
            "the experts'",
        )?;
        let rows = x.size() / x.dim(-1) as usize;
        require(
            chosen.dtype() == Dtype::Uint32 && chosen.size().is_multiple_of(rows),
            "the experts'",
        )?;
        let (bits, repeats) = (stack.bits(), chosen.size() / rows);
        let inputs = [vec![x, chosen], stack.arrays()].concat();
        let [out] = defer([&[chosen.size() as i32, matrices.dim(-2)]], &inputs, move |arrays| {
            let (chosen, last) = (arrays[2], arrays[3].size(2) - 1);
            let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
            for row in 0..arrays[0].rows() {
                // SAFETY: there is a choice for each row.
                let matrix =
                    unsafe { *chosen.row::<u32>(row / chosen.width()).add(row % chosen.width()) };
                match (runs.last_mut(), last.min(matrix as usize)) {
                    (Some((previous, rows)), matrix) if *previous == matrix => rows.end += 1,
                    (_, matrix) => runs.push((matrix, row..row + 1)),
                }
            }
            let weights = WeightViews { arrays: &arrays[3..], bits };
            Matmul { out: arrays[0], x: arrays[1], repeats, weights, bias: None }.run(runs);
        })?;
        Ok(out)
    }
}

struct Matmul<'a> {
    out: ArrayView,
    x: ArrayView,
    repeats: usize,
    weights: WeightViews<'a>,
    bias: Option<&'a ArrayView>,
}

/// Consecutive input rows that are multiplied by the same matrix.
struct Block {
    matrix: usize,
    rows: Range<usize>,
}

impl Block {
    /// How many vectors of rows one tile takes. With three, its sums would not stay in registers.
    fn width(&self) -> usize {
        self.rows.len().div_ceil(LANES).min(2)
    }
}

impl Matmul<'_> {
    fn run(&self, runs: impl IntoIterator<Item = (usize, Range<usize>)>) {
        let (depth, outputs) = (self.x.width(), self.out.width());
        let most = (BLOCK_BYTES / 4 / depth / BLOCK_STEP).max(1) * BLOCK_STEP;
        let split = |(matrix, rows): (usize, Range<usize>)| {
            rows.clone()
                .step_by(most)
                .map(move |start| Block { matrix, rows: start..rows.end.min(start + most) })
        };
        let blocks: Vec<Block> = runs.into_iter().flat_map(split).collect();
        let (per_block, panel) =
            (outputs.div_ceil(OUTPUTS_PER_TASK), PANEL * depth.div_ceil(LANES));
        thread_pool::parallel_for(
            blocks.len() * per_block,
            self.out.rows() * outputs * depth,
            |tasks| {
                with_scratch(panel + depth * most / LANES, |scratch| {
                    let ((row_scratch, packed), mut packed_block) =
                        (scratch.split_at_mut(panel), None);
                    for task in tasks {
                        let (block, start) =
                            (&blocks[task / per_block], task % per_block * OUTPUTS_PER_TASK);
                        let columns = start..outputs.min(start + OUTPUTS_PER_TASK);
                        // SAFETY: the shapes were checked, `Kernels` stands for the instructions,
                        // and no other task writes these columns of these rows.
                        unsafe {
                            if block.rows.len() <= FEW_ROWS {
                                self.by_dots(block, columns, row_scratch);
                                continue;
                            }
                            if packed_block.replace(task / per_block) != Some(task / per_block) {
                                self.pack(block, floats(packed));
                            }
                            match block.width() {
                                1 => self.by_lanes::<PANEL, 1>(block, columns, packed, row_scratch),
                                _ => self.by_lanes::<6, 2>(block, columns, packed, row_scratch),
                            }
                        }
                    }
                });
            },
        );
    }

    fn input(&self, row: usize) -> *const f32 {
        self.x.row(row / self.repeats)
    }

    #[inline]
    unsafe fn bias(&self, column: usize) -> f32 {
        // SAFETY: the caller's column exists.
        self.bias.map_or(0.0, |bias| unsafe { *bias.row::<f32>(0).add(column) })
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn by_dots(&self, block: &Block, columns: Range<usize>, row_scratch: &mut [Lanes]) {
        let row_scratch = &mut row_scratch[..4 * self.x.width().div_ceil(LANES)];
        for column in columns.clone().step_by(4) {
            let own = column..columns.end.min(column + 4);
            // SAFETY: the caller's rows and columns exist.
            unsafe {
                let weights = self.weights.rows(block.matrix, column, row_scratch);
                for row in block.rows.clone().step_by(2) {
                    match block.rows.end - row {
                        1 => self.dots::<1>(weights, row, own.clone()),
                        _ => self.dots::<2>(weights, row, own.clone()),
                    }
                }
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn dots<const ROWS: usize>(
        &self,
        weights: [*const f32; 4],
        first_row: usize,
        columns: Range<usize>,
    ) {
        let (depth, mut sums) = (self.x.width(), [[_mm256_setzero_ps(); 4]; ROWS]);
        let inputs: [_; ROWS] = std::array::from_fn(|row| self.input(first_row + row));
        // SAFETY: every row is `depth` long, and a prefetch may point anywhere.
        unsafe {
            let mut add = |at: usize, left: usize| {
                // Prefetch the next four rows of weights, in the order that they lie in memory.
                let ahead = weights[0].wrapping_add(4 * (depth + at));
                _mm_prefetch::<_MM_HINT_T0>(ahead.cast());
                _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(16).cast());
                for (column, weights) in weights.iter().enumerate() {
                    let weights = load(weights.add(at), left);
                    for (input, sums) in inputs.iter().zip(&mut sums) {
                        sums[column] =
                            _mm256_fmadd_ps(weights, load(input.add(at), left), sums[column]);
                    }
                }
            };
            for vector in 0..depth / LANES {
                add(vector * LANES, LANES);
            }
            if !depth.is_multiple_of(LANES) {
                add(depth / LANES * LANES, depth % LANES);
            }
            for (row, sums) in (first_row..).zip(sums) {
                for (column, lanes) in columns.clone().zip(sums) {
                    *self.out.row::<f32>(row).add(column) = sum(lanes) + self.bias(column);
                }
            }
        }
    }

    /// To `[tiles, depth, lanes]`. Lanes past the last row repeat it.
    unsafe fn pack(&self, block: &Block, packed: &mut [f32]) {
        let (depth, lanes) = (self.x.width(), block.width() * LANES);
        for (first, tile) in block.rows.clone().step_by(lanes).zip(packed.chunks_mut(depth * lanes))
        {
            for start in (0..lanes).step_by(LANES) {
                let rows: [_; LANES] = std::array::from_fn(|lane| {
                    self.input((first + start + lane).min(block.rows.end - 1))
                });
                for (at, cells) in tile.chunks_exact_mut(lanes).enumerate() {
                    // SAFETY: every row is `depth` long.
                    cells[start..start + LANES]
                        .copy_from_slice(&rows.map(|row| unsafe { *row.add(at) }));
                }
            }
        }
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn by_lanes<const COLUMNS: usize, const WIDE: usize>(
        &self,
        block: &Block,
        columns: Range<usize>,
        packed: &[Lanes],
        row_scratch: &mut [Lanes],
    ) {
        let depth = self.x.width();
        let row_scratch = &mut row_scratch[..COLUMNS * depth.div_ceil(LANES)];
        let tiles = packed.as_chunks::<WIDE>().0.chunks(depth);
        for column in columns.clone().step_by(COLUMNS) {
            let count = COLUMNS.min(columns.end - column);
            // SAFETY: the caller's rows and columns exist.
            unsafe {
                let weights = self.weights.rows::<COLUMNS>(block.matrix, column, row_scratch);
                let biases: [f32; COLUMNS] =
                    std::array::from_fn(|index| self.bias(column + index.min(count - 1)));
                for (first, inputs) in block.rows.clone().step_by(WIDE * LANES).zip(tiles.clone()) {
                    let mut sums =
                        tile(weights, 1, weights[0].wrapping_add(COLUMNS * depth), inputs);
                    let sums = floats(sums.as_flattened_mut());
                    for (lane, row) in (first..block.rows.end).take(WIDE * LANES).enumerate() {
                        let values: [f32; COLUMNS] = std::array::from_fn(|index| {
                            sums[index * WIDE * LANES + lane] + biases[index]
                        });
                        let out = self.out.row::<f32>(0).add(row * self.out.width() + column);
                        match count == COLUMNS {
                            true => out.cast::<[f32; COLUMNS]>().write(values),
                            false => out.copy_from_nonoverlapping(values.as_ptr(), count),
                        }
                    }
                }
            }
        }
    }
}
