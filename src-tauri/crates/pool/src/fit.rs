//! What loading a model would take, asked of the same policy that would admit it.

use std::collections::BTreeMap;

use perch_engine::RequestEstimate;
use perch_models::Costs;
use serde::Serialize;

use crate::admission::{Scene, Verdict, Waiter};
use crate::state::Slot;
use crate::{Kind, ModelSettings, Pool};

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
    /// In tokens, beside the models that would stay loaded. `None` for a model that does not chat.
    pub longest_context: Option<usize>,
}

pub(crate) fn room_for(scene: &Scene, model: &str, bytes: u64) -> Room {
    let waiter =
        Waiter { model: model.into(), arrived: u64::MAX, is_request: false, is_blocked: false };
    match scene.judge_out_of_turn(&waiter, bytes) {
        Verdict::Go | Verdict::ShedCaches(_) => Room::Fits,
        Verdict::Evict(models) => Room::Evicts { models },
        Verdict::WaitForTurn | Verdict::WaitForMemory => Room::Waits,
        Verdict::Refuse(most_bytes) => Room::TooLarge { most_bytes },
    }
}

fn fit(scene: &Scene, slot: &Slot, settings: &ModelSettings) -> Option<Fit> {
    let (model, blueprint) = (&slot.model, slot.model.blueprint.as_ref().ok()?);
    let kind = model.kind(settings);
    let tower = blueprint.tower.as_ref().ok().filter(|_| kind == Kind::Vlm).map(|tower| tower.0);
    let (estimates, drafter) =
        ([Some(blueprint.text_estimate), tower], model.draft_bytes(settings));
    let load_bytes =
        drafter + estimates.iter().flatten().map(|estimate| estimate.peak).sum::<u64>();
    let resident =
        drafter + estimates.iter().flatten().map(|estimate| estimate.resident).sum::<u64>();
    let room = if slot.is_on() { Room::Loaded } else { room_for(scene, &model.id, load_bytes) };

    let leaves = |id: &String| {
        *id == model.id || matches!(&room, Room::Evicts { models } if models.contains(id))
    };
    let staying: u64 =
        scene.residents.iter().filter(|other| !leaves(&other.model)).map(|other| other.bytes).sum();
    let free = scene.room.quiet_capacity.saturating_sub(staying + resident);
    let longest_context = match (&blueprint.costs, kind, &room) {
        (.., Room::TooLarge { .. }) => None,
        (Costs::Decoder(costs), Kind::Llm | Kind::Vlm, _) => {
            let limit = settings.max_context_window.map_or(usize::MAX, |window| window as usize);
            let beyond = blueprint.context_window().min(limit).saturating_add(1);
            Some(RequestEstimate::of_text(beyond, costs).most_tokens(free).unwrap_or(0))
        }
        _ => None,
    };
    Some(Fit { load_bytes, room, longest_context })
}

impl Pool {
    /// By id, for each model whose files can run.
    pub fn fits(&self) -> BTreeMap<String, Fit> {
        let (settings, state) = (self.0.settings.get(), self.state());
        self.with_scene(&state, |scene| {
            let entry = |(id, slot): (&String, &Slot)| {
                Some((id.clone(), fit(scene, slot, &settings.model(id))?))
            };
            state.slots.iter().filter_map(entry).collect()
        })
    }
}
