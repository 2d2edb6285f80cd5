//! The pool as the tray, the window and the API show it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::broadcast;

use crate::settings::Settings;
use crate::state::Slot;
use crate::{Code, Failure, Kind, ModelSettings, Pool};

/// Older notices make way.
pub(crate) const MAX_NOTICES: usize = 20;
/// Memory counts as short above this share of the ceiling.
const PRESSURE_PERCENT: u64 = 95;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum ModelState {
    Unloaded,
    Loading,
    Loaded,
    Failed,
}

impl ModelState {
    pub fn is_on(self) -> bool {
        matches!(self, Self::Loading | Self::Loaded)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct ModelInfo {
    pub id: String,
    pub name: String,
    pub path: String,
    pub family: String,
    pub kind: Kind,
    pub detected_kind: Kind,
    /// Why it was detected as that.
    pub detection: String,
    pub state: ModelState,
    /// Why it failed, was left off at launch, or runs without the drafter that it is set to have.
    pub reason: Option<String>,
    pub load_progress: Option<f32>,
    /// On disk.
    pub size_bytes: u64,
    /// What its weights take when it is loaded as the kind that it is set to be.
    pub memory_bytes: u64,
    pub tower_bytes: u64,
    pub tower_problem: Option<String>,
    pub quantization: Option<String>,
    pub settings: ModelSettings,
    pub inherited: ModelSettings,
    /// Each is served as `id:name`, and beats `settings`.
    pub profiles: BTreeMap<String, ModelSettings>,
}

impl ModelInfo {
    /// A setting can only shorten it.
    pub fn context_window(&self) -> Option<u32> {
        self.settings.max_context_window.into_iter().chain(self.inherited.max_context_window).min()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Notice {
    pub id: u32,
    pub text: String,
}

/// What deserves a notification from the system.
#[derive(Debug, Clone, PartialEq)]
pub struct Alert {
    pub title: &'static str,
    pub text: String,
}

/// The most pressing thing that the pool is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    Loading,
    Generating,
    Pressure,
}

/// What the user should know, and did not ask about.
#[derive(Clone, Default)]
pub(crate) struct Notices(Arc<Mutex<(u32, Vec<Notice>)>>);

impl Notices {
    pub fn post(&self, text: String) {
        tracing::warn!("{text}");
        let (last_id, notices) = &mut *self.0.lock();
        *last_id += 1;
        notices.retain(|notice| notice.text != text);
        notices.push(Notice { id: *last_id, text });
        notices.drain(..notices.len().saturating_sub(MAX_NOTICES));
    }

    pub fn list(&self) -> Vec<Notice> {
        self.0.lock().1.clone()
    }
}

impl Pool {
    pub fn models(&self) -> Vec<ModelInfo> {
        let settings = self.0.settings.get();
        self.state().slots.values().map(|slot| describe(slot, &settings)).collect()
    }

    pub async fn model(&self, name: &str) -> crate::Result<ModelInfo> {
        let model = self.find(name).await?;
        let settings = self.0.settings.get();
        let state = self.state();
        Ok(describe(state.slots.get(&model.id).unwrap_or(&Slot::new(model.clone())), &settings))
    }

    pub fn activity(&self) -> Activity {
        let reading = self.memory_readings().borrow().clone();
        let is_short = self.0.meter.is_paused.load(Ordering::Relaxed)
            || reading.process_bytes > reading.ceiling_bytes / 100 * PRESSURE_PERCENT;
        let state = self.state();
        match () {
            _ if is_short => Activity::Pressure,
            _ if state.running() > 0 => Activity::Generating,
            _ if state.is_busy() => Activity::Loading,
            _ => Activity::Idle,
        }
    }

    pub fn alerts(&self) -> broadcast::Receiver<Alert> {
        self.0.alerts.subscribe()
    }

    pub(crate) fn alert(&self, title: &'static str, text: String) {
        // Only the app listens.
        drop(self.0.alerts.send(Alert { title, text }));
    }

    pub(crate) fn alert_if_load_failed(&self, failure: &Failure) {
        if matches!(failure.code, Code::ModelLoadFailed | Code::InsufficientMemory) {
            self.alert("A model did not load", failure.message.clone());
        }
    }

    pub fn notices(&self) -> Vec<Notice> {
        self.0.notices.list()
    }

    pub fn notify(&self, text: String) {
        self.0.notices.post(text);
        self.changed();
    }

    pub fn dismiss_notice(&self, id: u32) {
        self.0.notices.0.lock().1.retain(|notice| notice.id != id);
        self.changed();
    }
}

fn describe(slot: &Slot, stored: &Settings) -> ModelInfo {
    let settings = stored.model(&slot.model.id);
    let (model, reason) = (&slot.model, slot.problem(&settings));
    let residence = slot.residence.as_ref().filter(|_| slot.is_on());
    let loading = residence.filter(|residence| residence.is_loading());
    let blueprint = model.blueprint.as_ref().ok();
    let tower_bytes =
        blueprint.and_then(|found| found.tower.as_ref().ok()).map_or(0, |tower| tower.0.resident);
    let kind = model.kind(&settings);
    ModelInfo {
        id: model.id.clone(),
        name: model.found.name.clone(),
        path: model.found.dir.to_string_lossy().into_owned(),
        family: model.family.clone(),
        kind,
        detected_kind: model.detected_kind,
        detection: model.detection.reason.clone(),
        state: match (&reason, residence, loading) {
            (Some(_), ..) => ModelState::Failed,
            (_, _, Some(_)) => ModelState::Loading,
            (_, Some(_), _) => ModelState::Loaded,
            _ => ModelState::Unloaded,
        },
        reason: reason.or(slot.left_off.clone()).or_else(|| model.draft_problem(&settings)),
        load_progress: loading.map(|residence| residence.progress()),
        size_bytes: model.stamp.size_bytes,
        memory_bytes: blueprint.map_or(0, |found| found.text_estimate.resident)
            + if kind == Kind::Vlm { tower_bytes } else { 0 }
            + model.draft_bytes(&settings),
        tower_bytes,
        tower_problem: slot.tower_problem(),
        quantization: model.quantization.clone(),
        settings,
        inherited: model.defaults.clone(),
        profiles: stored.profiles(&model.id),
    }
}
