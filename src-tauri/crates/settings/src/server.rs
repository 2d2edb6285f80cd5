//! Where the API listens, and whom it lets in.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, apply_changes};

const MAX_KEY_BYTES: usize = 512;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, specta::Type)]
#[serde(default)]
pub struct ServerSettings {
    /// 0 picks a free one.
    pub port: u16,
    /// Listens on every interface, which needs a key.
    pub allows_lan: bool,
    pub api_key: Option<String>,
    /// Runs layers of models for other Macs, which needs a key.
    pub lends_memory: bool,
    pub allowed_origins: Vec<String>,
    pub image_dirs: Vec<PathBuf>,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            port: 8000,
            allows_lan: false,
            api_key: None,
            lends_memory: false,
            allowed_origins: Vec::new(),
            image_dirs: Vec::new(),
        }
    }
}

impl ServerSettings {
    /// Looks only at what differs from `old`, so that a folder that has gone blocks no other change.
    pub fn check_against(&self, old: &Self) -> Result<()> {
        let is_origin = |text: &str| {
            text.parse::<url::Url>().is_ok_and(|url| {
                url.has_host()
                    && url.path().len() <= 1
                    && url.query().is_none()
                    && !text.contains('*')
            })
        };
        let is_key = |key: &String| {
            (1..=MAX_KEY_BYTES).contains(&key.len())
                && key.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let mut origins =
            self.allowed_origins.iter().filter(|new| !old.allowed_origins.contains(new));
        let mut dirs = self.image_dirs.iter().filter(|new| !old.image_dirs.contains(new));
        let problem = if self.allows_lan && self.api_key.is_none() {
            "Other machines could then use Perch, so LAN access needs an API key.".to_owned()
        } else if self.lends_memory && self.api_key.is_none() {
            "Lending memory needs an API key, which the other Mac gives as its peer key.".to_owned()
        } else if self.api_key != old.api_key && !self.api_key.as_ref().is_none_or(is_key) {
            format!("The API key must be 1 to {MAX_KEY_BYTES} ASCII characters, with no spaces.")
        } else if let Some(origin) = origins.find(|origin| !is_origin(origin)) {
            format!("\"{origin:.200}\" is not an origin, such as https://example.com.")
        } else if let Some(dir) = dirs.find(|dir| !dir.is_absolute() || !dir.is_dir()) {
            format!("{} is not the full path of a folder.", dir.display())
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }

    /// Takes only what differs between `old` and `new`, so that a flag's value is not stored too.
    pub fn apply_changes(&mut self, old: &Self, new: Self) -> Result<()> {
        apply_changes(self, old, &new)?;
        // The next launch may have no flag to give the key.
        if (self.allows_lan || self.lends_memory) && self.api_key.is_none() {
            self.allows_lan &= new.api_key.is_some();
            self.lends_memory &= new.api_key.is_some();
            self.api_key = new.api_key;
        }
        Ok(())
    }
}
