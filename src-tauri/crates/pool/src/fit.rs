//! What loading a model would take, asked of the state machine that would admit it.

use std::collections::BTreeMap;
use std::sync::Arc;

use perch_catalog::Model;
use perch_engine::RequestEstimate;
use perch_hub::RepoPreview;
use perch_models::{Costs, KvBits};
use perch_residency::{Component, Forecast, Part};
use serde::Serialize;

use crate::{Kind, ModelSettings, Pool, Result};

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Room {
    Loaded,
    /// Now, though the caches may have to shrink.
    Fits,
    Evicts {
        models: Vec<String>,
    },
    /// Once the running requests are over.
    Waits,
    TooLarge {
        most_bytes: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Fit {
    /// The most that it holds while it loads.
    pub load_bytes: u64,
    pub room: Room,
    /// In tokens, beside the models that would stay loaded. `None` for a model that does not chat, or is split.
    pub longest_context: Option<usize>,
    /// What it would hold with `stream_experts`, if it is too large as it is and would then fit.
    pub streamed_bytes: Option<u64>,
}

/// A model on the Hub, before it is downloaded.
#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Preview {
    #[serde(flatten)]
    pub repo: RepoPreview,
    pub room: Room,
}

impl Pool {
    /// By id, for each model whose files can run.
    pub fn fits(&self) -> BTreeMap<String, Fit> {
        self.guard.tick();
        let entry = |model: &Arc<Model>| Some((model.id.clone(), self.fit(model)?));
        self.catalog().models().values().filter_map(entry).collect()
    }

    pub async fn preview(&self, repo: &str) -> Result<Preview> {
        let repo = self.hub().preview(repo, self.shared.options.precision).await?;
        let bytes = repo.memory_bytes;
        let weights =
            Part { component: Component::Text, version: u64::MAX, peak: bytes, resident: bytes };
        let forecast = self.guard.core().state.forecast("", &[weights]);
        Ok(Preview { repo, room: self.room(forecast) })
    }

    fn fit(&self, model: &Arc<Model>) -> Option<Fit> {
        let (blueprint, settings) =
            (model.blueprint.as_ref().ok()?, self.settings().model(&model.key));
        let parts = self.guard.parts(model, &settings).list();
        let is_too_large = |parts: &[Part]| {
            matches!(self.guard.core().state.forecast(&model.key, parts), Forecast::TooLarge(_))
        };
        let streaming = ModelSettings { stream_experts: Some(true), ..settings.clone() };
        let streamed = is_too_large(&parts).then(|| self.guard.parts(model, &streaming).list());
        let streamed_bytes =
            streamed.filter(|own| !is_too_large(own)).map(|own| Part::peak_of(&own));
        let state = &self.guard.core().state;
        let forecast = (!state.is_on(&model.key)).then(|| state.forecast(&model.key, &parts));
        let mut leaving = vec![model.key.clone()];
        if let Some(Forecast::Evicts(victims)) = &forecast {
            leaving.extend_from_slice(victims);
        }
        let free = state.room_without(&leaving).saturating_sub(Part::resident_of(&parts));
        let longest_context = match (&blueprint.costs, model.kind(&settings), &forecast) {
            (.., Some(Forecast::TooLarge(_))) => None,
            _ if self.guard.split_of(model, &settings).is_some() => None,
            (Costs::Decoder(costs), Kind::Llm | Kind::Vlm, _) => {
                let beyond = settings.context_window(blueprint.context_window()).saturating_add(1);
                let costs = &costs.with_kv_bits(settings.kv_bits.and_then(KvBits::new));
                Some(RequestEstimate::of_text(beyond, costs).max_prompt_tokens(free).unwrap_or(0))
            }
            _ => None,
        };
        let room = forecast.map_or(Room::Loaded, |forecast| self.room(forecast));
        Some(Fit { load_bytes: Part::peak_of(&parts), room, longest_context, streamed_bytes })
    }

    fn room(&self, forecast: Forecast) -> Room {
        match forecast {
            Forecast::Fits => Room::Fits,
            Forecast::Evicts(keys) => {
                Room::Evicts { models: keys.iter().map(|key| self.guard.id_of(key)).collect() }
            }
            Forecast::Waits => Room::Waits,
            Forecast::TooLarge(most_bytes) => Room::TooLarge { most_bytes },
        }
    }
}
