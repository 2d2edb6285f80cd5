//! Temperature, top-k, top-p and min-p sampling, for all rows at once, each with its own options.

use mlx_rs::error::Result;
use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::{Array, Dtype, ops};
use perch_models::{ArrayExt, fused};

use super::top_k_indices;
use crate::Sampling;

/// `logits` is `[rows, vocabulary]`, and each row comes with a random key. Returns `[rows, 1]`.
pub(super) fn draw(logits: &Array, rows: &[(&Sampling, u64)]) -> Result<Array> {
    let vocabulary = logits.dim(1);
    let column = |value: fn(&Sampling) -> f32| {
        Array::from_iter(rows.iter().map(|row| value(row.0)), &[rows.len() as i32, 1])
    };
    let top_k = rows.iter().map(|row| match row.0.top_k {
        0 => vocabulary,
        count => count.min(vocabulary as u32) as i32,
    });
    let top_k: Vec<i32> = top_k.collect();
    let most = top_k.iter().copied().max().unwrap_or(vocabulary);
    let has_top_p = rows.iter().any(|row| row.0.top_p < 1.0);
    let is_sorted = has_top_p || top_k.iter().any(|&count| count < most);

    // Which token each score belongs to, once they are no longer in the vocabulary's order.
    let (mut tokens, mut scores) = (None, logits.clone());
    if most < vocabulary {
        let kept = top_k_indices(logits, most as usize)?;
        (scores, tokens) = (logits.take_along_axis(&kept, 1)?, Some(kept));
    }
    if is_sorted {
        let order = ops::argsort_axis(scores.negative()?, 1)?;
        scores = scores.take_along_axis(&order, 1)?;
        tokens = Some(tokens.map_or(Ok(order.clone()), |kept| kept.take_along_axis(&order, 1))?);
    }
    let highest = if is_sorted { scores.narrow(1, 0..1)? } else { scores.max_axis(1, true)? };
    let (places, neg_inf) = (
        ops::arange::<u32, u32>(0, most as u32, 1)?,
        Array::from_slice(&[f32::NEG_INFINITY], &[1]),
    );
    let limits = Array::from_iter(top_k.iter().map(|&count| count as u32), &[rows.len() as i32, 1]);
    // With the highest logit shifted to zero, `min_p` is a plain threshold.
    let inputs =
        [&scores, &highest, &column(|own| own.temperature.recip()), &places, &limits, &neg_inf];
    scores =
        fused((), inputs, |(), [scores, highest, inv_temperature, places, limits, neg_inf]| {
            let below = scores.as_dtype(Dtype::Float32)?.subtract(highest)?;
            ops::select(places.lt(limits)?, below.multiply(inv_temperature)?, neg_inf)
        })?;
    if has_top_p {
        let mass_before = ops::softmax_axis(&scores, 1, true)?.cumsum(1, false, false)?;
        let top_p =
            column(|own| if own.top_p < 1.0 { own.top_p.max(f32::MIN_POSITIVE) } else { 2.0 });
        scores = fused(
            (),
            [&mass_before, &top_p, &scores, &neg_inf],
            |(), [mass, top_p, scores, neg_inf]| ops::select(mass.lt(top_p)?, scores, neg_inf),
        )?;
    }

    // The Gumbel-max trick: the argmax of the scores plus Gumbel noise is a sample of their
    // softmax.
    let noise = uniform_bits(tokens.as_ref().unwrap_or(&places), rows)?;
    let inputs = [&scores, &noise, &column(|own| own.min_p.ln()), &neg_inf];
    let noisy = fused((), inputs, |(), [scores, noise, least, neg_inf]| {
        let uniform = noise.as_dtype(Dtype::Float32)?.plus(0.5)?.times(0.5f32.powi(NOISE_BITS))?;
        ops::select(scores.ge(least)?, scores.subtract(uniform.log()?.negative()?.log()?)?, neg_inf)
    })?;
    let place = argmax_axis(&noisy, 1, true)?;
    tokens.map_or(Ok(place.clone()), |tokens| tokens.take_along_axis(&place, 1))
}

/// The most random bits for which `bits + 0.5` is exact in float32.
const NOISE_BITS: i32 = 23;

/// Random bits, as a hash of each row's key and each token. MLX's generator takes one key for a
/// whole array, and so would make a seeded reply depend on its batch.
fn uniform_bits(tokens: &Array, rows: &[(&Sampling, u64)]) -> Result<Array> {
    let half = |shift: u32| {
        Array::from_iter(rows.iter().map(|row| (row.1 >> shift) as u32), &[rows.len() as i32, 1])
    };
    let mixed = fused((), [tokens, &half(0)], |(), [tokens, key]| mix(&tokens.add(key)?))?;
    fused((), [&mixed, &half(32)], |(), [mixed, key]| {
        mix(&mixed.add(key)?)?.right_shift_by(32 - NOISE_BITS as u32)
    })
}

/// Two rounds of xor-shift and multiply, with MurmurHash3's constants. The high bits are the best.
fn mix(bits: &Array) -> Result<Array> {
    let round = |bits: &Array, shift, factor: u32| {
        bits.xor(&bits.right_shift_by(shift)?)?.multiply(Array::from_slice(&[factor], &[]))
    };
    round(&round(bits, 16, 0x85eb_ca6b)?, 13, 0xc2b2_ae35)
}
