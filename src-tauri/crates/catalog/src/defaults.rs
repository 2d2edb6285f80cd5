//! The settings that apply where neither a request nor the user says.

use std::path::Path;

use perch_checkpoint::{read_config, read_json};
use perch_models::{SamplingDefaults, recommended_sampling};
use perch_settings::ModelSettings;
use serde_json::{Map, Value};

/// What `generation_config.json` may set, under its name there and under Perch's.
const GENERATION_FIELDS: [(&str, &str); 7] = [
    ("max_new_tokens", "max_tokens"),
    ("temperature", "temperature"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("repetition_penalty", "repetition_penalty"),
    ("presence_penalty", "presence_penalty"),
];

/// For the model in `dir`, apart from its context window.
pub fn generation_defaults(dir: &Path) -> ModelSettings {
    defaults(dir, &read_config(dir).unwrap_or_default(), None)
}

/// Those of `generation_config.json`, or its family's if there is no such file.
/// A value out of range is passed over.
pub(crate) fn defaults(dir: &Path, config: &Value, window: Option<usize>) -> ModelSettings {
    let generation = read_json(&dir.join("generation_config.json"));
    let generation = generation.ok().flatten().unwrap_or_default();
    let samples = generation["do_sample"].as_bool();
    let SamplingDefaults { temperature, top_p, top_k, min_p } = match samples {
        Some(true) => SamplingDefaults { temperature: 1.0, ..SamplingDefaults::GREEDY },
        None if generation.is_null() => recommended_sampling(config),
        _ => SamplingDefaults::GREEDY,
    };
    let mut settings = ModelSettings {
        max_context_window: window.map(|window| window as u32),
        temperature: Some(temperature),
        top_p: Some(top_p),
        top_k: Some(top_k),
        min_p: Some(min_p),
        repetition_penalty: Some(1.0),
        presence_penalty: Some(0.0),
        mtp_enabled: Some(false),
        prompt_lookup: Some(false),
        stream_experts: Some(false),
        ..ModelSettings::default()
    };
    for (theirs, ours) in GENERATION_FIELDS {
        if !generation[theirs].is_null() && (ours != "temperature" || samples != Some(false)) {
            let patch = Map::from_iter([(ours.to_owned(), generation[theirs].clone())]);
            settings = settings.patched(&patch).unwrap_or(settings);
        }
    }
    settings
}
