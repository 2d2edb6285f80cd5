//! Reads `options` and `keep_alive`.

use std::time::Duration;

use jiff::SignedDuration;
use perch_pool::{ChatRequest, KeepAlive, Result};
use serde_json::Value;

use crate::fields::Fields;

/// Samplers that Perch lacks, each with the value that turns it off. Clients send those unasked.
const MISSING_SAMPLERS: [(&str, f64); 3] = [("mirostat", 0.0), ("typical_p", 1.0), ("tfs_z", 1.0)];
/// Ollama's own `repeat_last_n`, which clients also send unasked.
const DEFAULT_REPEAT_WINDOW: i64 = 64;

pub(super) fn read(body: &Fields, request: &mut ChatRequest) -> Result<()> {
    let Some(options) = body.child("options")? else { return Ok(()) };
    for (name, off) in MISSING_SAMPLERS {
        if options.get::<f64>(name)?.is_some_and(|value| value != off) {
            return Err(options.invalid(name, &format!("is not supported, and may only be {off}")));
        }
    }
    let settings = &mut request.options;
    settings.max_context_window = context_window(body)?;
    settings.max_tokens = match integer(&options, "num_predict")? {
        None => None,
        Some(-2..=0) => Some(u32::MAX),
        Some(count @ 1..) => Some(saturated(count)),
        Some(_) => {
            return Err(options.invalid("num_predict", "must be a count, or -1 or -2 for no limit"));
        }
    };
    settings.temperature = options.get("temperature")?;
    settings.top_k = integer(&options, "top_k")?.map(saturated);
    settings.top_p = options.get("top_p")?;
    settings.min_p = options.get("min_p")?;
    settings.repetition_penalty = repeat_penalty(&options)?;
    settings.presence_penalty = options.get("presence_penalty")?;
    request.frequency_penalty = options.get("frequency_penalty")?;
    request.seed = integer(&options, "seed")?.filter(|seed| *seed != -1).map(i64::cast_unsigned);
    request.stop = options.strings("stop")?;
    Ok(())
}

pub(super) fn context_window(body: &Fields) -> Result<Option<u32>> {
    let Some(options) = body.child("options")? else { return Ok(None) };
    match integer(&options, "num_ctx")? {
        None | Some(0) => Ok(None),
        Some(tokens @ 2..) => Ok(Some(saturated(tokens))),
        Some(_) => Err(options.invalid("num_ctx", "must be at least 2")),
    }
}

fn repeat_penalty(options: &Fields) -> Result<Option<f64>> {
    let penalty = options.get::<f64>("repeat_penalty")?;
    if penalty.is_some_and(|penalty| !(0.01..=100.0).contains(&penalty)) {
        return Err(options.invalid("repeat_penalty", "must be from 0.01 to 100"));
    }
    if options.get("penalize_newline")? == Some(false) && penalty.is_some_and(|own| own != 1.0) {
        return Err(options.invalid("penalize_newline", "cannot be turned off"));
    }
    match integer(options, "repeat_last_n")? {
        Some(0) => Ok(Some(1.0)),
        None | Some(-1 | DEFAULT_REPEAT_WINDOW) => Ok(penalty),
        Some(_) => Err(options.invalid(
            "repeat_last_n",
            "must be -1 or 0, because the penalty covers the whole context or nothing",
        )),
    }
}

/// Ollama takes `40.0` for 40, and clients whose sliders give floats rely on it.
fn integer(options: &Fields, name: &str) -> Result<Option<i64>> {
    match options.raw(name).as_f64() {
        Some(number) if options.raw(name).is_f64() && number.fract() == 0.0 => {
            Ok(Some(number as i64))
        }
        _ => options.get(name),
    }
}

fn saturated(number: i64) -> u32 {
    number.clamp(0, u32::MAX.into()) as u32
}

/// Seconds, or a duration such as `1h30m`. A negative one never ends.
pub(super) fn keep_alive(body: &Fields) -> Result<Option<KeepAlive>> {
    let seconds = match body.raw("keep_alive") {
        Value::Null => return Ok(None),
        Value::String(text) => {
            text.parse().ok().or_else(|| Some(text.parse::<SignedDuration>().ok()?.as_secs_f64()))
        }
        other => other.as_f64(),
    };
    let seconds = seconds.filter(|seconds| seconds.is_finite()).ok_or_else(|| {
        body.invalid(
            "keep_alive",
            "must be a number of seconds, or a duration such as 10m or 1h30m",
        )
    })?;
    Ok(Some(Duration::try_from_secs_f64(seconds).map_or(KeepAlive::Forever, KeepAlive::For)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn parsed(value: Value) -> Result<Option<KeepAlive>> {
        keep_alive(&Fields::new(json!({"keep_alive": value}).as_object().unwrap()))
    }

    proptest! {
        #[test]
        fn each_spelling_of_a_duration_reads_alike(hours in 0..999u64, minutes in 1..999u64) {
            let seconds = hours * 3600 + minutes * 60;
            let expected = Ok(Some(KeepAlive::For(Duration::from_secs(seconds))));
            for text in [format!("{hours}h{minutes}m0s"), format!("{seconds}000ms"), format!("{seconds}.0s"), seconds.to_string()] {
                prop_assert_eq!(&parsed(json!(text)), &expected);
                prop_assert_eq!(parsed(json!(format!("-{text}"))), Ok(Some(KeepAlive::Forever)));
            }
            prop_assert_eq!(parsed(json!(seconds)), expected);
        }

        #[test]
        fn a_bad_duration_is_named(text in "(-|\\.|9{1,30}|e|h|m|s|µ|nan|inf){0,5}") {
            if let Err(failure) = parsed(json!(text)) {
                prop_assert!(failure.message.contains("keep_alive"));
            }
        }
    }
}
