//! One model's settings. `None` inherits.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

const MAX_ALIAS_BYTES: usize = 200;
const MAX_PROFILES: usize = 32;
const MAX_PROFILE_NAME_LENGTH: usize = 40;
/// These decide what is loaded or what it is called, so a profile cannot set them.
const MODEL_ONLY_FIELDS: [&str; 9] = [
    "model_type_override",
    "model_alias",
    "is_pinned",
    "is_default",
    "ttl_seconds",
    "mtp_enabled",
    "draft_model",
    "stream_experts",
    "use_peers",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Llm,
    Vlm,
    Embedding,
    Reranker,
    Speech,
}

impl Kind {
    pub fn described(self) -> &'static str {
        match self {
            Self::Llm => "an LLM",
            Self::Vlm => "a VLM",
            Self::Embedding => "an embedding model",
            Self::Reranker => "a reranker",
            Self::Speech => "a speech model",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct ModelSettings {
    pub model_type_override: Option<Kind>,
    pub model_alias: Option<String>,
    pub is_pinned: Option<bool>,
    pub is_default: Option<bool>,
    pub ttl_seconds: Option<u32>,
    pub max_context_window: Option<u32>,
    pub max_tokens: Option<u32>,
    pub kv_bits: Option<u32>,
    pub stream_experts: Option<bool>,
    /// Unset, it is split over the peers only if it does not fit on this Mac.
    pub use_peers: Option<bool>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<u32>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub enable_thinking: Option<bool>,
    pub max_image_side: Option<u32>,
    pub mtp_enabled: Option<bool>,
    pub draft_model: Option<String>,
    pub prompt_lookup: Option<bool>,
    pub system_prompt: Option<String>,
    pub truncate: Option<bool>,
    #[specta(type = Option<std::collections::HashMap<String, specta_typescript::Unknown>>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

/// A model's entry in `settings.json`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredModel {
    #[serde(flatten, serialize_with = "without_nulls")]
    pub settings: ModelSettings,
    /// Named sets of settings, served as `model:profile` by the model as it is loaded.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub profiles: BTreeMap<String, ModelSettings>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

fn without_nulls<S: Serializer>(
    settings: &ModelSettings,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map(settings.fields().into_iter().filter(|(_, value)| !value.is_null()))
}

impl StoredModel {
    /// Creates the profile if there is none of that name.
    pub fn patch_profile(
        &mut self,
        name: &str,
        patch: &Map<String, Value>,
    ) -> Result<ModelSettings> {
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
        let is_set = |field: &&&str| patch.get(**field).is_some_and(|value| !value.is_null());
        let problem = if !(1..=MAX_PROFILE_NAME_LENGTH).contains(&name.chars().count())
            || !name.chars().all(is_plain)
        {
            format!(
                "A profile's name is 1 to {MAX_PROFILE_NAME_LENGTH} letters, digits and any of -_."
            )
        } else if self.profiles.len() >= MAX_PROFILES && !self.profiles.contains_key(name) {
            format!("A model may have at most {MAX_PROFILES} profiles.")
        } else if let Some(field) = MODEL_ONLY_FIELDS.iter().find(is_set) {
            format!("A profile shares the model as it is loaded, so it cannot set `{field}`.")
        } else {
            let profile = self.profiles.entry(name.to_owned()).or_default();
            *profile = profile.patched(patch)?;
            return Ok(profile.clone());
        };
        Err(Error::Invalid(problem))
    }
}

pub fn check_range<T: PartialOrd + Display>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => Err(Error::Invalid(format!(
            "`{name}` must be from {} to {}, and is {value}.",
            range.start(),
            range.end()
        ))),
        _ => Ok(()),
    }
}

/// What the field takes, found by trying a value of each type.
fn expected(name: &str) -> &'static str {
    if name == "kv_bits" {
        return "8 or 4";
    }
    let takes =
        |value: &Value| serde_json::from_value::<ModelSettings>(json!({name: value})).is_ok();
    let types = [
        (json!(0.5), "a number"),
        (json!(1), "a whole number from 0 to 4294967295"),
        (json!(true), "true or false"),
        (json!(""), "text"),
        (json!("llm"), "one of llm, vlm, embedding and reranker"),
    ];
    types.iter().find(|(value, _)| takes(value)).map_or("a JSON object", |(_, words)| *words)
}

impl ModelSettings {
    pub fn check(&self) -> Result<()> {
        check_range("ttl_seconds", self.ttl_seconds, 1..=u32::MAX)?;
        check_range("max_context_window", self.max_context_window, 2..=u32::MAX)?;
        check_range("max_tokens", self.max_tokens, 1..=u32::MAX)?;
        check_range("temperature", self.temperature, 0.0..=100.0)?;
        check_range("top_p", self.top_p, 0.0..=1.0)?;
        check_range("min_p", self.min_p, 0.0..=1.0)?;
        check_range("repetition_penalty", self.repetition_penalty, 0.01..=100.0)?;
        check_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        check_range("max_image_side", self.max_image_side, 16..=65_536)?;
        if let Some(bits) = self.kv_bits.filter(|bits| ![4, 8].contains(bits)) {
            return Err(Error::Invalid(format!(
                "`kv_bits` must be 8 or 4, and is {bits}. Clear it for an unquantized KV cache."
            )));
        }
        if (self.stream_experts, self.use_peers) == (Some(true), Some(true)) {
            return Err(Error::Invalid(
                "Only one of `stream_experts` and `use_peers` can be on.".into(),
            ));
        }
        let is_bad = |alias: &String| {
            alias.trim().is_empty()
                || alias.len() > MAX_ALIAS_BYTES
                || alias.contains(char::is_control)
        };
        if self.model_alias.as_ref().is_some_and(is_bad) {
            return Err(Error::Invalid(format!(
                "`model_alias` must be one line of 1 to {MAX_ALIAS_BYTES} bytes."
            )));
        }
        Ok(())
    }

    pub fn wants_drafter(&self) -> bool {
        self.draft_model.is_some() || self.mtp_enabled == Some(true)
    }

    /// In tokens, for a model whose config allows `most`.
    pub fn context_window(&self, most: usize) -> usize {
        self.max_context_window.map_or(most, |window| most.min(window as usize))
    }

    pub fn fields(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => Map::new(),
        }
    }

    /// Sets the fields that `patch` names, and clears those that it gives as `null`.
    pub fn patched(&self, patch: &Map<String, Value>) -> Result<Self> {
        let mut settings = self.clone();
        // One at a time, so that an error can name its field.
        for (name, value) in patch {
            let mut fields = settings.fields();
            if fields.insert(name.clone(), value.clone()).is_none() {
                let known: Vec<String> = self.fields().into_iter().map(|(name, _)| name).collect();
                return Err(Error::Invalid(format!(
                    "There is no setting `{name:.60}`. The settings are {}.",
                    known.join(", ")
                )));
            }
            settings = serde_json::from_value(fields.into()).map_err(|_| {
                let value = value.to_string();
                Error::Invalid(format!(
                    "`{name}` is not valid: it must be {}, and is {value:.60}.",
                    expected(name)
                ))
            })?;
        }
        settings.check()?;
        Ok(settings)
    }

    /// Fills what is unset from `lower`. Template arguments merge by name.
    pub fn over(self, lower: &Self) -> Self {
        let mut arguments = lower.template_arguments();
        arguments.extend(self.template_arguments());
        Self {
            max_context_window: self.max_context_window.or(lower.max_context_window),
            max_tokens: self.max_tokens.or(lower.max_tokens),
            kv_bits: self.kv_bits.or(lower.kv_bits),
            temperature: self.temperature.or(lower.temperature),
            top_p: self.top_p.or(lower.top_p),
            top_k: self.top_k.or(lower.top_k),
            min_p: self.min_p.or(lower.min_p),
            repetition_penalty: self.repetition_penalty.or(lower.repetition_penalty),
            presence_penalty: self.presence_penalty.or(lower.presence_penalty),
            max_image_side: self.max_image_side.or(lower.max_image_side),
            prompt_lookup: self.prompt_lookup.or(lower.prompt_lookup),
            system_prompt: self.system_prompt.or_else(|| lower.system_prompt.clone()),
            truncate: self.truncate.or(lower.truncate),
            enable_thinking: None,
            chat_template_kwargs: Some(arguments),
            ..self
        }
    }

    pub fn template_arguments(&self) -> Map<String, Value> {
        let mut arguments = self.chat_template_kwargs.clone().unwrap_or_default();
        arguments.extend(self.enable_thinking.map(|on| ("enable_thinking".into(), on.into())));
        arguments
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn patch(settings: &ModelSettings, patch: Value) -> Result<ModelSettings> {
        settings.patched(patch.as_object().unwrap())
    }

    #[test]
    fn the_upper_layer_wins_however_it_spells_thinking() {
        let none = ModelSettings::default();
        let lower = patch(
            &none,
            json!({"enable_thinking": true, "top_k": 3, "chat_template_kwargs": {"a": 1}}),
        )
        .unwrap();
        let upper =
            patch(&none, json!({"chat_template_kwargs": {"enable_thinking": false}})).unwrap();
        let merged = upper.over(&lower);
        assert_eq!(
            Value::from(merged.template_arguments()),
            json!({"a": 1, "enable_thinking": false})
        );
        assert_eq!(merged.top_k, Some(3));
    }

    proptest! {
        #[test]
        fn a_patch_is_stored_or_refused_by_name_and_null_undoes_it(
            field in prop::sample::select(ModelSettings::default().fields().into_iter().map(|(name, _)| name).collect::<Vec<_>>()),
            value in prop_oneof![
                (-3.0..3.0f64).prop_map(Value::from),
                any::<bool>().prop_map(Value::from),
                "llm|vlm|\\PC{0,3}".prop_map(Value::from),
            ],
        ) {
            let none = ModelSettings::default();
            match patch(&none, json!({&field: value})) {
                Ok(set) => {
                    prop_assert_eq!(&set.fields()[&field], &value);
                    prop_assert_eq!(patch(&set, json!({&field: null})).unwrap(), none);
                }
                Err(failure) => prop_assert!(failure.to_string().contains(&field)),
            }
        }
    }
}
