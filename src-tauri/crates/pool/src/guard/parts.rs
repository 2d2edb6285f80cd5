//! The parts of a model that its settings call for. Loading and the window's "will it fit" both
//! take their sizes from here.

use std::sync::Arc;

use perch_catalog::Model;
use perch_engine::{Source, Weights};
use perch_prompt::{Prompter, SpeechTokenizer};
use perch_residency::{Component, Part};
use perch_settings::{Kind, ModelSettings};

/// Parsing `tokenizer.json` takes up to this many times its size. What it keeps afterwards is
/// measured with the rest of the process.
pub(crate) const TOKENIZER_EXPANSION: u64 = 14;
/// Whisper's own vocabulary, as tables.
const SPEECH_TOKENIZER_BYTES: u64 = 10 << 20;
const RESTARTS_SHIFT: u32 = 40;

/// A part once it is loaded.
#[derive(Clone)]
pub(super) enum Contents {
    Tokenizer(Arc<Prompter>),
    SpeechTokenizer(Arc<SpeechTokenizer>),
    Weights(Weights),
}

#[derive(Clone, Default)]
pub(crate) struct Parts {
    pub(super) model: Option<Arc<Model>>,
    /// With what the engine loads each from. The tokenizer is not the engine's.
    pub(super) sources: Vec<(Part, Option<Source>)>,
}

impl Parts {
    /// For work that is done for `model`, and needs nothing of it.
    pub fn none_of(model: &Arc<Model>) -> Self {
        Self { model: Some(model.clone()), sources: Vec::new() }
    }

    pub fn tokenizer(model: &Arc<Model>) -> Self {
        let peak = model.tokenizer_file_bytes * TOKENIZER_EXPANSION
            + if model.detected_kind == Kind::Speech { SPEECH_TOKENIZER_BYTES } else { 0 };
        let part =
            Part { component: Component::Tokenizer, version: model.version, peak, resident: 0 };
        Self { model: Some(model.clone()), sources: vec![(part, None)] }
    }

    /// Weights do not survive a restart of the engine, so `restarts` is a part of their version.
    pub(super) fn all(model: &Arc<Model>, settings: &ModelSettings, restarts: u64) -> Self {
        let mut parts = Self::tokenizer(model);
        let Ok(blueprint) = &model.blueprint else { return parts };
        let (version, text) =
            model.streamed(settings).unwrap_or((model.version, blueprint.clone()));
        let mut add = |component, version: u64, source: Source| {
            let (version, estimate) = (version | restarts << RESTARTS_SHIFT, source.estimate());
            let part =
                Part { component, version, peak: estimate.peak, resident: estimate.resident };
            parts.sources.push((part, Some(source)));
        };
        add(Component::Text, version, Source::Text(text));
        if model.kind(settings) == Kind::Vlm && blueprint.tower.is_ok() {
            add(Component::Tower, model.version, Source::Tower(blueprint.clone()));
        }
        if let Some(Ok(drafter)) = model.drafter(settings) {
            add(Component::Drafter, drafter.version, Source::Drafter(drafter.blueprint));
        }
        parts
    }

    /// As the catalog knows it.
    pub(super) fn drafter_version(part: Part) -> u64 {
        part.version % (1 << RESTARTS_SHIFT)
    }

    pub fn list(&self) -> Vec<Part> {
        self.sources.iter().map(|(part, _)| *part).collect()
    }

    /// The model's id, for a message.
    pub(super) fn id(&self) -> &str {
        self.model.as_ref().map_or("a request", |model| &model.id)
    }
}
