//! Picks Whisper's next token on the device.

use mlx_rs::error::Result;
use mlx_rs::ops::indexing::argmax;
use mlx_rs::{Array, ops, random};

use crate::ops::{ArrayExt, array_1d};

/// Starts the device on the token, `[1]`, and its log-probability. `mask` is added to the logits.
/// Above a `temperature` of 0 the token is drawn, with `seed`.
pub fn choose_token(
    logits: &Array,
    (mask, first_timestamp): (&[f32], u32),
    (temperature, seed): (f32, u64),
) -> Result<[Array; 2]> {
    let mut scores = logits.add(array_1d(mask))?;
    let (text_mask, timestamp_mask) = mask.split_at(first_timestamp as usize);
    if text_mask.contains(&0.0) && timestamp_mask.contains(&0.0) {
        // A timestamp comes next if all of them together are likelier than any one piece of text.
        let text = scores.narrow(0, 0..first_timestamp as i32)?;
        let timestamps = scores.narrow(0, first_timestamp as i32..mask.len() as i32)?;
        let is_due = timestamps.logsumexp(None)?.gt(text.max(None)?)?;
        let text = ops::select(is_due, Array::from_f32(f32::NEG_INFINITY), text)?;
        scores = ops::concatenate(&[text, timestamps], 0)?;
    }
    let token = match temperature > 0.0 {
        true => {
            let noise = random::gumbel::<f32>(scores.shape(), &random::key(seed)?)?;
            argmax(scores.add(noise.times(temperature)?)?, true)?
        }
        false => argmax(&scores, true)?,
    };
    let logprob = scores.take(&token)?.subtract(scores.logsumexp(None)?)?;
    crate::work::start([&token, &logprob])?;
    Ok([token, logprob])
}
