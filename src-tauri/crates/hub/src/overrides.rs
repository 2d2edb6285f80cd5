//! The Hub settings that a variable or a flag decides, so that saving them would change nothing.

use perch_settings::{HubSettings, variable};
use serde::Serialize;

use crate::{Error, Hub, Result};

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct HubOverride {
    /// The name of the variable or the flag.
    pub by: String,
    /// `None` for the token, which is a secret.
    pub value: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct HubOverrides {
    pub endpoint: Option<HubOverride>,
    pub token: Option<HubOverride>,
    pub cache_dir: Option<HubOverride>,
}

impl Hub {
    pub fn overrides(&self) -> HubOverrides {
        let set = |name: &'static str| variable(name).map(|_| name);
        let giving = |value: Option<String>| move |by: &str| HubOverride { by: by.into(), value };
        let flag = self.destination.as_ref().map(|_| "--model-dir");
        let cache = flag.or(set("HF_HUB_CACHE")).or(set("HF_HOME"));
        HubOverrides {
            endpoint: set("HF_ENDPOINT").map(giving(variable("HF_ENDPOINT"))),
            token: set("HF_TOKEN").map(giving(None)),
            cache_dir: cache.map(giving(Some(self.cache().display().to_string()))),
        }
    }

    /// Refuses a change that would be stored and then ignored.
    pub fn check_change(&self, old: &HubSettings, new: &HubSettings) -> Result<()> {
        let HubOverrides { endpoint, token, cache_dir } = self.overrides();
        let changes = [
            ("mirror", endpoint, old.endpoint != new.endpoint),
            ("access token", token, old.token != new.token),
            ("cache folder", cache_dir, old.cache_dir != new.cache_dir),
        ];
        changes.into_iter().try_for_each(|change| match change {
            (name, Some(HubOverride { by, .. }), true) => Err(Error::Invalid(format!(
                "The {name} is set by {by}. Start Perch without that to change it here."
            ))),
            _ => Ok(()),
        })
    }
}
