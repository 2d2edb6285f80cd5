//! What the user has chosen, as `settings.json` holds it.

mod model;
mod server;
mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use model::check_range;
pub use model::{Kind, ModelSettings};
pub use server::ServerSettings;
pub(crate) use store::Store;

use crate::{CacheSettings, Code, Pool, Result, Tier};

/// Below this, a limit is a slip of the units.
const MIN_MEMORY_LIMIT: u64 = 128 << 20;
const DEFAULT_CONCURRENCY: u16 = 8;
const DEFAULT_SHORTCUT: &str = "CmdOrCtrl+Shift+Space";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub model_dirs: Vec<PathBuf>,
    /// A chat with an unknown model goes to the default one.
    pub fallback_to_default: bool,
    pub hub: HubSettings,
    pub server: ServerSettings,
    /// Opens the chat from any app. Empty for none.
    pub chat_shortcut: Option<String>,
    #[serde(flatten)]
    pub resources: ResourceSettings,
    pub models: BTreeMap<String, StoredModel>,
    /// Fields that a later release added stay in the file.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredModel {
    #[serde(flatten)]
    pub settings: ModelSettings,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub profiles: BTreeMap<String, ModelSettings>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// An app started from Finder sees no `HF_*` variables. Where one is set, it wins.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct HubSettings {
    pub endpoint: Option<String>,
    pub token: Option<String>,
    pub cache_dir: Option<String>,
}

/// Flags beat each of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
#[serde(default)]
pub struct ResourceSettings {
    pub memory: MemorySettings,
    pub cache: CacheSettings,
    /// On one model.
    pub max_concurrent_requests: Option<u16>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct MemorySettings {
    pub tier: Option<Tier>,
    /// A fixed ceiling for the whole process.
    pub limit_bytes: Option<u64>,
}

impl Settings {
    pub fn model(&self, id: &str) -> ModelSettings {
        self.models.get(id).map(|stored| stored.settings.clone()).unwrap_or_default()
    }

    pub fn profiles(&self, id: &str) -> BTreeMap<String, ModelSettings> {
        self.models.get(id).map(|stored| stored.profiles.clone()).unwrap_or_default()
    }

    /// Only one model can be the default.
    pub fn set_model(&mut self, id: &str, settings: ModelSettings) {
        if settings.is_default == Some(true) {
            self.models.values_mut().for_each(|stored| stored.settings.is_default = None);
        }
        self.models.entry(id.to_owned()).or_default().settings = settings;
        self.models.retain(|_, stored| *stored != StoredModel::default());
    }
}

impl Pool {
    pub async fn set_hub_settings(&self, hub: HubSettings) -> Result<()> {
        let is_web = |url: reqwest::Url| ["http", "https"].contains(&url.scheme());
        if hub.endpoint.as_ref().is_some_and(|endpoint| !endpoint.parse().is_ok_and(is_web)) {
            return Err(
                Code::InvalidRequest.because("The endpoint must be an http or https address.")
            );
        }
        if hub.cache_dir.as_ref().is_some_and(|dir| !dir.starts_with('/')) {
            return Err(Code::InvalidRequest
                .because("The cache folder must be a full path, starting with /."));
        }
        self.change_settings(|settings| settings.hub = hub).await?;
        self.rescan().await
    }

    pub fn resource_settings(&self) -> ResourceSettings {
        self.0.settings.get().resources
    }

    /// What the command line has set, and so what the stored settings cannot change.
    pub fn resource_flags(&self) -> ResourceSettings {
        self.0.options.resources
    }

    /// Requests that run at once on one model.
    pub fn max_running(&self) -> usize {
        let stored = self.resource_settings().max_concurrent_requests;
        let chosen = self.resource_flags().max_concurrent_requests.or(stored);
        chosen.unwrap_or(DEFAULT_CONCURRENCY).max(1).into()
    }

    pub fn chat_shortcut(&self) -> String {
        self.0.settings.get().chat_shortcut.clone().unwrap_or_else(|| DEFAULT_SHORTCUT.into())
    }

    pub async fn set_chat_shortcut(&self, shortcut: String) -> Result<()> {
        self.change_settings(|settings| settings.chat_shortcut = Some(shortcut)).await
    }

    /// They apply at once.
    pub async fn set_resource_settings(&self, resources: ResourceSettings) -> Result<()> {
        check_range("max_concurrent_requests", resources.max_concurrent_requests, 1..=256)?;
        if resources.memory.limit_bytes.is_some_and(|limit| limit < MIN_MEMORY_LIMIT) {
            return Err(Code::InvalidRequest.because(format!(
                "The memory limit must be at least {}.",
                crate::Bytes(MIN_MEMORY_LIMIT)
            )));
        }
        self.change_settings(move |settings| settings.resources = resources).await?;
        self.read_memory();
        Ok(())
    }

    pub(crate) async fn change_settings(
        &self,
        change: impl FnOnce(&mut Settings) + Send + 'static,
    ) -> Result<()> {
        let pool = self.clone();
        let saved = crate::error::blocking(move || pool.0.settings.update(change)).await?;
        self.changed();
        saved
    }
}
