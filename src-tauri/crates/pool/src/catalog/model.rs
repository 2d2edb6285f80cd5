//! All that is known of a model without loading it. When its files change, it is examined anew.

use std::sync::{Arc, Weak};

use perch_cache::Key;
use perch_checkpoint::{Checkpoint, Detection, Stamp, is_classifier, read_config, read_json};
use perch_models::{Blueprint, Costs, DeviceKind, Precision};
use perch_prompt::Prompter;
use serde_json::{Map, Value};

use super::discover::Found;
use crate::error::sentence;
use crate::{Kind, ModelSettings};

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

pub(crate) struct Model {
    pub id: String,
    pub found: Found,
    pub stamp: Stamp,
    /// Stands for these weights, as this Perch computes with them, in the caches.
    pub key: Key,
    pub family: String,
    pub quantization: Option<String>,
    pub detection: Detection,
    pub detected_kind: Kind,
    /// Or a sentence that says why it cannot run.
    pub blueprint: Result<Arc<Blueprint>, String>,
    /// What applies where neither a request nor the settings say.
    pub defaults: ModelSettings,
    /// Shared while anyone holds it.
    pub prompter: tokio::sync::Mutex<Weak<Prompter>>,
    pub draft_choice: parking_lot::Mutex<Option<crate::drafting::Choice>>,
    /// Changes to its settings go one at a time.
    pub editing: tokio::sync::Mutex<()>,
}

impl Model {
    pub fn examine(id: String, found: Found, stamp: Stamp, precision: Precision) -> Self {
        let config = read_config(&found.dir).unwrap_or_default();
        let checkpoint = Checkpoint::open(&found.dir);
        let mut detection =
            checkpoint.as_ref().map(Checkpoint::detect).unwrap_or_else(|_| Detection {
                has_tower: config["vision_config"].is_object(),
                reason: "Judged by the config alone, because the weights cannot be read.".into(),
            });
        let blueprint = checkpoint.and_then(|checkpoint| Blueprint::new(checkpoint, precision));
        let generation = read_json(&found.dir.join("generation_config.json")).ok().flatten();
        let window = blueprint.as_ref().ok().map(|blueprint| blueprint.context_window());
        let is_encoder =
            blueprint.as_ref().is_ok_and(|blueprint| matches!(blueprint.costs, Costs::Encoder(_)));
        let mut detected_kind = if detection.has_tower { Kind::Vlm } else { Kind::Llm };
        if let Some((kind, reason)) = retrieval_kind(&found, &config, is_encoder) {
            (detected_kind, detection.reason) = (kind, reason.into());
        }
        let arithmetic =
            format!("{} {precision:?} {:?}", env!("CARGO_PKG_VERSION"), DeviceKind::current());
        Self {
            key: Key::of(&[
                &stamp.hash,
                found.dir.as_os_str().as_encoded_bytes(),
                arithmetic.as_bytes(),
            ]),
            family: format!("{:.60}", config["model_type"].as_str().unwrap_or("unknown")),
            quantization: config["quantization"]["bits"].as_u64().map(|bits| format!("{bits}-bit")),
            defaults: defaults(&generation.unwrap_or_default(), window),
            blueprint: blueprint.map(Arc::new).map_err(sentence),
            prompter: Default::default(),
            draft_choice: Default::default(),
            editing: Default::default(),
            id,
            found,
            stamp,
            detection,
            detected_kind,
        }
    }

    pub fn can_be(&self, kind: Kind) -> bool {
        let is_encoder = self
            .blueprint
            .as_ref()
            .is_ok_and(|blueprint| matches!(blueprint.costs, Costs::Encoder(_)));
        kind == self.detected_kind || !is_encoder && (kind != Kind::Vlm || self.detection.has_tower)
    }

    /// No override can make a model what its files are not.
    pub fn kind(&self, settings: &ModelSettings) -> Kind {
        settings.model_type_override.filter(|&kind| self.can_be(kind)).unwrap_or(self.detected_kind)
    }
}

/// What marks a model as one for embedding or reranking, if anything does.
fn retrieval_kind(found: &Found, config: &Value, is_encoder: bool) -> Option<(Kind, &'static str)> {
    let modules =
        read_json(&found.dir.join("modules.json")).ok().flatten().unwrap_or_default().to_string();
    let is_named = |word| !is_encoder && found.name.to_lowercase().contains(word);
    [
        (
            is_classifier(config),
            Kind::Reranker,
            "The config describes a classifier that gives a score.",
        ),
        (
            modules.contains("LogitScore") && !is_encoder,
            Kind::Reranker,
            "Its sentence-transformers modules give a score.",
        ),
        (
            modules.contains("Pooling"),
            Kind::Embedding,
            "Its sentence-transformers modules pool its output.",
        ),
        (is_encoder, Kind::Embedding, "It is an encoder with no head."),
        // Qwen3's forms differ from its chat models in nothing but their training.
        (is_named("rerank"), Kind::Reranker, "Its name says that it reranks."),
        (is_named("embed"), Kind::Embedding, "Its name says that it embeds."),
    ]
    .into_iter()
    .find_map(|(holds, kind, reason)| holds.then_some((kind, reason)))
}

/// Replies are greedy unless the file asks for sampling. A value out of range is passed over.
fn defaults(generation: &Value, window: Option<usize>) -> ModelSettings {
    let samples = generation["do_sample"].as_bool();
    let mut settings = ModelSettings {
        max_context_window: window.map(|window| window as u32),
        temperature: Some(if samples == Some(true) { 1.0 } else { 0.0 }),
        top_p: Some(1.0),
        top_k: Some(0),
        min_p: Some(0.0),
        repetition_penalty: Some(1.0),
        presence_penalty: Some(0.0),
        mtp_enabled: Some(false),
        prompt_lookup: Some(false),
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
