//! The models as the tray, the window and the API show it.

use std::collections::BTreeMap;
use std::sync::Arc;

use perch_catalog::Model;
use perch_residency::{Part, Phase};
use serde::Serialize;

use crate::downloads::source_of;
use crate::{Kind, ModelSettings, Pool, Result, Stage};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum ModelState {
    Unloaded,
    Loading,
    Loaded,
    Failed,
    /// It is pinned and on, and its folder is away.
    Missing,
}

impl ModelState {
    pub fn is_on(self) -> bool {
        matches!(self, Self::Loading | Self::Loaded | Self::Missing)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct ModelInfo {
    pub id: String,
    /// With its parent folder or its organisation, if another model has the same name.
    pub name: String,
    pub path: String,
    pub family: String,
    pub kind: Kind,
    pub detected_kind: Kind,
    /// Why it was detected as that.
    pub detection: String,
    /// What the user can choose to treat it as, besides Auto. Empty if there is no choice to make.
    pub kind_choices: Vec<Kind>,
    pub has_mtp_head: bool,
    pub has_experts: bool,
    pub has_thinking_switch: bool,
    /// The Hub repository that it was downloaded from, with `/tree/REVISION` unless that is `main`.
    pub repo: Option<String>,
    /// Whether other copies of its files might mend what is wrong with it.
    pub is_damaged: bool,
    pub state: ModelState,
    /// Why it failed, is missing, was left off at launch, or runs without the drafter that it is set to have.
    pub reason: Option<String>,
    pub load_progress: Option<f32>,
    /// On disk.
    pub size_bytes: u64,
    /// What its weights take when it is loaded as the kind that it is set to be.
    pub memory_bytes: u64,
    /// Which Mac runs which layers, if it is split. `memory_bytes` is then this Mac's part.
    pub stages: Vec<Stage>,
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

fn kind_choices(model: &Model, settings: &ModelSettings) -> Vec<Kind> {
    let is_possible = |&kind: &Kind| {
        model.blueprint.is_ok()
            && model.can_be(kind)
            && (kind != Kind::Vlm || model.tower_problem().is_none())
    };
    let mut kinds: Vec<Kind> = [Kind::Llm, Kind::Vlm].into_iter().filter(is_possible).collect();
    // A kind that was set through the API is listed, so that it can be undone.
    let current = model.kind(settings);
    if current != model.detected_kind && !kinds.contains(&current) {
        kinds.push(current);
    }
    if kinds == [model.detected_kind] { Vec::new() } else { kinds }
}

impl Pool {
    /// In the order of their ids.
    pub fn models(&self) -> Vec<ModelInfo> {
        let (present, missing) = (self.catalog().models(), self.missing());
        let mut models: Vec<_> =
            present.values().chain(&missing).map(|model| self.describe(model)).collect();
        models.sort_by(|a, b| a.id.cmp(&b.id));
        models
    }

    pub async fn model(&self, name: &str) -> Result<ModelInfo> {
        let model =
            self.find(name).await.or_else(|failure| self.missing_named(name).ok_or(failure))?;
        Ok(self.describe(&model))
    }

    fn describe(&self, model: &Arc<Model>) -> ModelInfo {
        let (stored, present, core) = (self.settings(), self.catalog().models(), self.guard.core());
        let settings = stored.model(&model.key);
        let problem = model.problem(&settings);
        let state = match core.state.phase(&model.key) {
            _ if present.values().all(|other| other.key != model.key) => ModelState::Missing,
            _ if problem.is_some() => ModelState::Failed,
            Some(Phase::Loading) => ModelState::Loading,
            Some(Phase::Loaded { .. }) => ModelState::Loaded,
            None if core.session.wanted_back.contains_key(&model.key) => ModelState::Loading,
            Some(Phase::Leaving { .. }) | None => ModelState::Unloaded,
        };
        let split = self.guard.split_of(model, &settings);
        let no_drafter = || match model.drafter(&settings)? {
            Ok(_) => split.as_ref().map(|_| "It runs without a drafter while it is split.".into()),
            Err(reason) => Some(format!("It runs without a drafter. {reason}")),
        };
        let tower =
            model.blueprint.as_ref().ok().and_then(|blueprint| blueprint.tower.as_ref().ok());
        let has_namesake =
            present.values().any(|other| other.name == model.name && other.key != model.key);
        ModelInfo {
            id: model.id.clone(),
            name: if has_namesake { &model.long_name } else { &model.name }.clone(),
            path: model.dir.to_string_lossy().into_owned(),
            family: model.family.clone(),
            kind: model.kind(&settings),
            detected_kind: model.detected_kind,
            detection: model.detection.reason.clone(),
            kind_choices: kind_choices(model, &settings),
            has_mtp_head: model.has_mtp_head,
            has_experts: model.blueprint.as_ref().is_ok_and(|blueprint| blueprint.has_experts()),
            has_thinking_switch: model.has_thinking_switch,
            repo: source_of(model).map(|(source, _)| source.to_string()),
            is_damaged: state != ModelState::Missing && model.is_damaged(),
            state,
            reason: problem.or(core.session.left_off.get(&model.key).cloned()).or_else(no_drafter),
            load_progress: (state == ModelState::Loading).then(|| core.load_progress(&model.key)),
            size_bytes: model.size_bytes,
            memory_bytes: Part::resident_of(&self.guard.parts(model, &settings).list()),
            stages: split.map(|split| split.stages()).unwrap_or_default(),
            tower_bytes: tower.map_or(0, |tower| tower.0.resident),
            tower_problem: model.tower_problem(),
            quantization: model.quantization.clone(),
            inherited: model.defaults.clone(),
            profiles: stored.profiles(&model.key),
            settings,
        }
    }
}
