//! The parts of a model that its settings call for. Loading and the window's "will it fit" both
//! take their sizes from here.

use std::ops::Range;
use std::sync::Arc;

use perch_cache::Key;
use perch_catalog::Model;
use perch_engine::{Source, Weights};
use perch_models::{Blueprint, Costs, LoadEstimate, TextCosts};
use perch_prompt::{Prompter, SpeechTokenizer};
use perch_residency::{Component, Part};
use perch_settings::{Kind, ModelSettings};

use crate::sharing::Split;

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
    pub(super) placement: Placement,
}

/// Which layers the language model's part has.
#[derive(Clone, Default)]
pub(super) enum Placement {
    #[default]
    Whole,
    First(Arc<Split>),
    /// They run for another Mac, and residency knows them under a key of their own.
    Lent {
        key: String,
        layers: Range<usize>,
    },
}

impl Parts {
    /// For work that is done for `model`, and needs nothing of it.
    pub fn none_of(model: &Arc<Model>) -> Self {
        Self { model: Some(model.clone()), ..Self::default() }
    }

    pub fn tokenizer(model: &Arc<Model>) -> Self {
        let peak = model.tokenizer_file_bytes * TOKENIZER_EXPANSION
            + if model.detected_kind == Kind::Speech { SPEECH_TOKENIZER_BYTES } else { 0 };
        let part =
            Part { component: Component::Tokenizer, version: model.version, peak, resident: 0 };
        Self { sources: vec![(part, None)], ..Self::none_of(model) }
    }

    /// Weights do not survive a restart of the engine, so `restarts` is a part of their version.
    pub(super) fn all(
        model: &Arc<Model>,
        settings: &ModelSettings,
        restarts: u64,
        split: Option<Arc<Split>>,
    ) -> Self {
        let mut parts = Self::tokenizer(model);
        let Ok(blueprint) = &model.blueprint else { return parts };
        let first_stage = split.as_ref().map(|split| (split.version, split.first_stage.clone()));
        let (version, text) = first_stage
            .or_else(|| model.streamed(settings))
            .unwrap_or((model.version, blueprint.clone()));
        let mut add = |component, version: u64, source| {
            parts.add(component, version | restarts << RESTARTS_SHIFT, source);
        };
        add(Component::Text, version, Source::Text(text));
        if model.kind(settings) == Kind::Vlm && blueprint.tower.is_ok() {
            add(Component::Tower, model.version, Source::Tower(blueprint.clone()));
        }
        if let Some(Ok(drafter)) = model.drafter(settings).filter(|_| split.is_none()) {
            add(Component::Drafter, drafter.version, Source::Drafter(drafter.blueprint));
        }
        Self { placement: split.map_or(Placement::Whole, Placement::First), ..parts }
    }

    pub fn lent(
        model: &Arc<Model>,
        key: String,
        version: u64,
        stage: Arc<Blueprint>,
        layers: Range<usize>,
    ) -> Self {
        let mut parts = Self { placement: Placement::Lent { key, layers }, ..Self::none_of(model) };
        parts.add(Component::Text, version, Source::Text(stage));
        parts
    }

    fn add(&mut self, component: Component, version: u64, source: Source) {
        let LoadEstimate { peak, resident } = source.estimate();
        self.sources.push((Part { component, version, peak, resident }, Some(source)));
    }

    /// What residency knows the model as. Empty if there is none.
    pub(super) fn key(&self) -> &str {
        match &self.placement {
            Placement::Lent { key, .. } => key,
            _ => self.model.as_ref().map_or("", |model| &model.key),
        }
    }

    /// The estimates of a language model, for the layers that run here.
    pub fn text_costs(&self) -> Option<&TextCosts> {
        self.sources.iter().find_map(|(_, source)| match source {
            Some(Source::Text(blueprint)) if let Costs::Decoder(costs) = &blueprint.costs => {
                Some(costs)
            }
            _ => None,
        })
    }

    /// The model's key in the caches, if it has been loaded before. Each range of layers has its own.
    pub fn known_cache_key(&self) -> Option<Key> {
        let whole = self.model.as_ref()?.known_cache_key()?;
        let layers = match &self.placement {
            Placement::Whole => return Some(whole),
            Placement::First(split) => &split.own_layers,
            Placement::Lent { layers, .. } => layers,
        };
        Some(Key::of(&[&whole.0, format!("layers {layers:?}").as_bytes()]))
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
