//! The contents of `settings.json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    Error, Format, Home, ModelSettings, PeerSettings, ResourceSettings, Result, ServerSettings,
    StoredModel, variable,
};

const DEFAULT_SHORTCUT: &str = "CmdOrCtrl+Shift+Space";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub model_dirs: Vec<PathBuf>,
    /// A chat with an unknown model goes to the default one.
    pub fallback_to_default: bool,
    pub hub: HubSettings,
    pub server: ServerSettings,
    pub peers: PeerSettings,
    /// Opens the chat from any app. Empty for none.
    pub chat_shortcut: Option<String>,
    #[serde(flatten)]
    pub resources: ResourceSettings,
    /// By each model's key in the catalog.
    pub models: BTreeMap<String, StoredModel>,
    /// Fields that a later release added stay in the file.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Format for Settings {
    const FILE: &str = "settings.json";
    const VERSION: u64 = 1;
    const NAME: &str = "settings";

    fn check(&self) -> Result<()> {
        self.models.iter().try_for_each(|(key, stored)| {
            let mut layers = stored.profiles.values().chain([&stored.settings]);
            layers
                .try_for_each(ModelSettings::check)
                .map_err(|error| Error::Invalid(format!("{key}: {error}")))
        })
    }
}

impl Settings {
    pub fn model(&self, key: &str) -> ModelSettings {
        self.models.get(key).map(|stored| stored.settings.clone()).unwrap_or_default()
    }

    pub fn profiles(&self, key: &str) -> BTreeMap<String, ModelSettings> {
        self.models.get(key).map(|stored| stored.profiles.clone()).unwrap_or_default()
    }

    /// Only one model can be the default.
    pub fn patch_model(&mut self, key: &str, patch: &Map<String, Value>) -> Result<ModelSettings> {
        let settings = self.model(key).patched(patch)?;
        if settings.is_default == Some(true) {
            self.models.values_mut().for_each(|stored| stored.settings.is_default = None);
        }
        self.models.entry(key.to_owned()).or_default().settings = settings.clone();
        self.models.retain(|_, stored| *stored != StoredModel::default());
        Ok(settings)
    }

    pub fn chat_shortcut(&self) -> &str {
        self.chat_shortcut.as_deref().unwrap_or(DEFAULT_SHORTCUT)
    }
}

/// An app started from Finder sees no `HF_*` variables. Where one is set, it wins.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct HubSettings {
    pub endpoint: Option<String>,
    pub token: Option<String>,
    pub cache_dir: Option<String>,
}

impl HubSettings {
    pub fn check(&self) -> Result<()> {
        let is_web = |url: url::Url| ["http", "https"].contains(&url.scheme());
        let problem = if self.endpoint.as_ref().is_some_and(|url| !url.parse().is_ok_and(is_web)) {
            "The endpoint must be an http or https address."
        } else if self.cache_dir.as_ref().is_some_and(|dir| !dir.starts_with('/')) {
            "The cache folder must be a full path, starting with /."
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem.into()))
    }

    /// The Hugging Face cache.
    pub fn cache_in_force(&self, home: &Home) -> PathBuf {
        let stored = || self.cache_dir.clone().filter(|_| variable("HF_HOME").is_none());
        variable("HF_HUB_CACHE")
            .or_else(stored)
            .map_or_else(|| hf_home(home).join("hub"), Into::into)
    }

    pub fn endpoint_in_force(&self) -> Option<String> {
        variable("HF_ENDPOINT").or(self.endpoint.clone())
    }

    pub fn token_in_force(&self, home: &Home) -> Option<String> {
        let logged_in = || std::fs::read_to_string(hf_home(home).join("token")).ok();
        variable("HF_TOKEN").or(self.token.clone()).or_else(logged_in)
    }
}

fn hf_home(home: &Home) -> PathBuf {
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(dirs::home_dir()?.join(".cache")));
    let usual = caches.unwrap_or_else(|| home.dir().to_owned()).join("huggingface");
    variable("HF_HOME").map_or(usual, PathBuf::from)
}
