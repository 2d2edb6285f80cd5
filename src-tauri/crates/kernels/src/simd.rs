//! AVX2 helpers for eight floats at a time, and the register tile that matmul and attention share.

use std::arch::x86_64::*;
use std::cell::RefCell;

pub(crate) type Lanes = __m256;
pub(crate) const LANES: usize = 8;

#[inline]
#[target_feature(enable = "avx2,fma")]
fn first(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

/// The next lanes of a row that has `left` floats left, and zeros past its end.
///
/// # Safety
/// Those floats can be read.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) unsafe fn load(from: *const f32, left: usize) -> Lanes {
    // SAFETY: masked lanes are not touched.
    unsafe {
        if left >= LANES { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, first(left)) }
    }
}

/// # Safety
/// The `left` floats, or the first eight of them, can be written.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) unsafe fn store(to: *mut f32, left: usize, lanes: Lanes) {
    // SAFETY: masked lanes are not touched.
    unsafe {
        if left >= LANES {
            _mm256_storeu_ps(to, lanes)
        } else {
            _mm256_maskstore_ps(to, first(left), lanes)
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) fn sum(lanes: Lanes) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

/// By Horner's rule, from the highest power down.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) fn polynomial<const TERMS: usize>(x: Lanes, coefficients: [f32; TERMS]) -> Lanes {
    let mut value = _mm256_set1_ps(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = _mm256_fmadd_ps(value, x, _mm256_set1_ps(coefficient));
    }
    value
}

/// To within two units in the last place. It is zero below -80, and stops growing at 88.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) fn exp(x: Lanes) -> Lanes {
    // The logarithm of two in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let is_kept = _mm256_cmp_ps::<_CMP_NLT_UQ>(x, _mm256_set1_ps(-80.0));
    let x = _mm256_min_ps(_mm256_set1_ps(88.0), x);
    let twos = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps(std::f32::consts::LOG2_E)));
    let whole = _mm256_cvtepi32_ps(twos);
    let rest = _mm256_fnmadd_ps(whole, _mm256_set1_ps(LN_2[0]), x);
    let rest = _mm256_fnmadd_ps(whole, _mm256_set1_ps(LN_2[1]), rest);
    let series = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0].map(f32::recip);
    let power = _mm256_slli_epi32::<23>(_mm256_add_epi32(twos, _mm256_set1_epi32(127)));
    _mm256_and_ps(_mm256_mul_ps(polynomial(rest, series), _mm256_castsi256_ps(power)), is_kept)
}

/// For each of `ROWS` rows, the sum over `k` of `row[k * step] * columns[k]`. Rows are read a float
/// at a time, so they need no packing and no alignment. Meanwhile it prefetches as many floats from
/// `ahead` on.
///
/// # Safety
///
/// Each row has `columns.len()` floats at that step.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) unsafe fn tile<const ROWS: usize, const WIDE: usize>(
    rows: [*const f32; ROWS],
    step: isize,
    mut ahead: *const f32,
    columns: &[[Lanes; WIDE]],
) -> [[Lanes; WIDE]; ROWS] {
    let (mut sums, mut offset) = ([[_mm256_setzero_ps(); WIDE]; ROWS], 0);
    for column in columns {
        for (row, sums) in rows.iter().zip(&mut sums) {
            // SAFETY: as the caller promises.
            let factor = _mm256_set1_ps(unsafe { *row.offset(offset) });
            for (sum, lanes) in sums.iter_mut().zip(column) {
                *sum = _mm256_fmadd_ps(factor, *lanes, *sum);
            }
        }
        _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
        (offset, ahead) = (offset + step, ahead.wrapping_add(ROWS));
    }
    sums
}

pub(crate) fn floats(lanes: &mut [Lanes]) -> &mut [f32] {
    // SAFETY: a vector is eight floats.
    unsafe { std::slice::from_raw_parts_mut(lanes.as_mut_ptr().cast(), lanes.len() * LANES) }
}

/// Lends this thread's aligned scratch buffer, which is not cleared between uses.
pub(crate) fn with_scratch(vectors: usize, work: impl FnOnce(&mut [Lanes])) {
    thread_local!(static SCRATCH: RefCell<Vec<Lanes>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        // SAFETY: all zeros is a vector.
        scratch.resize(vectors.max(scratch.len()), unsafe { std::mem::zeroed() });
        work(&mut scratch[..vectors]);
    });
}
