//! Reads rows of a dense or quantized matrix as floats.

use std::arch::x86_64::*;

use mlx_rs::{Array, Dtype};

use crate::bridge::{ArrayView, are_floats};
use crate::simd::{LANES, Lanes};

/// `[outputs, inputs]`, or a stack of such matrices.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Dense(&'a Array),
    /// In MLX's `affine` mode.
    Quantized {
        words: &'a Array,
        scales: &'a Array,
        biases: &'a Array,
        bits: i32,
    },
}

impl<'a> Weights<'a> {
    /// Whether there is a kernel for it.
    pub fn is_supported(&self) -> bool {
        match self {
            Self::Dense(matrix) => are_floats([matrix]),
            Self::Quantized { words, scales, biases, bits } => {
                matches!(bits, 4 | 8)
                    && words.dtype() == Dtype::Uint32
                    && are_floats([scales, biases])
            }
        }
    }

    pub(crate) fn arrays(&self) -> Vec<&'a Array> {
        match *self {
            Self::Dense(matrix) => vec![matrix],
            Self::Quantized { words, scales, biases, .. } => vec![words, scales, biases],
        }
    }

    pub(crate) fn bits(&self) -> usize {
        if let Self::Quantized { bits, .. } = self { *bits as usize } else { 32 }
    }

    pub(crate) fn fit(&self, inputs: i32) -> bool {
        let first = self.arrays()[0];
        let groups_fit = match self {
            Self::Dense(_) => true,
            Self::Quantized { scales, biases, .. } => {
                scales.shape() == biases.shape()
                    && scales.shape().split_last().map(|(_, rows)| rows)
                        == first.shape().split_last().map(|(_, rows)| rows)
                    && inputs % (scales.dim(-1).max(1) * 32) == 0
            }
        };
        self.is_supported()
            && matches!(first.ndim(), 2 | 3)
            && first.dim(-1) as usize * 32 == inputs as usize * self.bits()
            && groups_fit
    }
}

/// The memory of [`Weights::arrays`].
#[derive(Clone, Copy)]
pub(crate) struct WeightViews<'a> {
    pub arrays: &'a [ArrayView],
    pub bits: usize,
}

impl WeightViews<'_> {
    /// Pointers to `ROWS` rows from `first` on; the last row repeats past the end. Quantized rows
    /// are dequantized into `row_scratch`.
    ///
    /// # Safety
    ///
    /// The matrix exists, and `row_scratch` holds `ROWS` rows.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn rows<const ROWS: usize>(
        &self,
        matrix: usize,
        first: usize,
        row_scratch: &mut [Lanes],
    ) -> [*const f32; ROWS] {
        let (last, each) = (self.arrays[0].size(1) - 1, row_scratch.len() / ROWS);
        let mut rows = [std::ptr::null(); ROWS];
        for (index, start) in rows.iter_mut().enumerate() {
            let row = last.min(first + index);
            *start = self.arrays[0].at::<f32>(matrix, row);
            if self.bits < 32 {
                let own = &mut row_scratch[index * each..][..each];
                // SAFETY: the row exists.
                unsafe { self.dequantize(matrix, row, own) };
                *start = own.as_ptr().cast();
            }
        }
        rows
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn dequantize(&self, matrix: usize, row: usize, out: &mut [Lanes]) {
        let mut words = self.arrays[0].at::<i32>(matrix, row).cast_const();
        let [scales, biases] = [1, 2].map(|array| self.arrays[array].at::<f32>(matrix, row));
        let per_group = self.arrays[0].width() * 32 / self.bits / self.arrays[1].width() / LANES;
        let (shifts, nibble) =
            (_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28), _mm256_set1_epi32(15));
        for (group, out) in out.chunks_exact_mut(per_group).take(self.arrays[1].width()).enumerate()
        {
            // SAFETY: the group is one of the row's, and its words follow those of the last.
            unsafe {
                let (scale, bias) =
                    (_mm256_set1_ps(*scales.add(group)), _mm256_set1_ps(*biases.add(group)));
                _mm_prefetch::<_MM_HINT_T0>(words.wrapping_add(512).cast());
                for out in out.as_chunks_mut::<4>().0 {
                    for (index, out) in out.iter_mut().enumerate() {
                        let levels = match self.bits {
                            4 => _mm256_and_si256(
                                _mm256_srlv_epi32(_mm256_set1_epi32(*words.add(index)), shifts),
                                nibble,
                            ),
                            _ => _mm256_cvtepu8_epi32(_mm_loadl_epi64(words.add(2 * index).cast())),
                        };
                        *out = _mm256_fmadd_ps(_mm256_cvtepi32_ps(levels), scale, bias);
                    }
                    words = words.add(self.bits);
                }
            }
        }
    }
}
