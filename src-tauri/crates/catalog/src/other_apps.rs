//! What LM Studio and oMLX have on this machine. Their files are only ever read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use perch_checkpoint::{read_json, sentence};
use perch_settings::variable;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Catalog;
use crate::discover::discover;

const OMLX_SETTINGS: &str = "model_settings.json";

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct OtherAppFolder {
    pub app: String,
    pub path: PathBuf,
    pub models: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct OtherApps {
    /// Those that hold models, and that Perch does not list yet.
    pub folders: Vec<OtherAppFolder>,
    pub has_omlx_settings: bool,
}

fn user_home() -> PathBuf {
    dirs::home_dir().unwrap_or_else(|| "/".into())
}

fn expanded(path: &str) -> PathBuf {
    path.strip_prefix("~/").map_or_else(|| path.into(), |rest| user_home().join(rest))
}

fn omlx_home() -> PathBuf {
    expanded(&variable("OMLX_BASE_PATH").unwrap_or_else(|| "~/.omlx".into()))
}

fn settings_in(dir: &Path) -> Value {
    read_json(&dir.join("settings.json")).ok().flatten().unwrap_or_default()
}

fn candidates() -> Vec<(&'static str, PathBuf)> {
    let pointer = std::fs::read_to_string(expanded("~/.lmstudio-home-pointer")).unwrap_or_default();
    let mut found = Vec::new();
    for home in [pointer.trim(), "~/.lmstudio", "~/.cache/lm-studio"].map(expanded) {
        let moved = settings_in(&home)["downloadsFolder"].as_str().map(expanded);
        found.extend(moved.into_iter().chain([home.join("models")]).map(|dir| ("LM Studio", dir)));
    }
    let settings = settings_in(&omlx_home());
    let listed = settings["model"]["model_dirs"].as_array().into_iter().flatten();
    let named = listed.chain([&settings["model"]["model_dir"]]).filter_map(Value::as_str);
    found.extend(named.map(expanded).chain([omlx_home().join("models")]).map(|dir| ("oMLX", dir)));
    found.retain(|(_, dir)| dir.is_absolute());
    found
}

impl Catalog {
    pub fn other_apps(&self) -> OtherApps {
        let listed = self.folders().into_iter();
        let mut seen: BTreeSet<_> = listed.map(|folder| folder.path.canonicalize().ok()).collect();
        let folders = candidates()
            .into_iter()
            .filter(|(_, path)| seen.insert(path.canonicalize().ok()))
            .map(|(app, path)| OtherAppFolder {
                app: app.into(),
                models: discover(std::slice::from_ref(&path)).len(),
                path,
            })
            .filter(|folder| folder.models > 0)
            .collect();
        OtherApps { folders, has_omlx_settings: omlx_home().join(OMLX_SETTINGS).is_file() }
    }
}

/// By model name, or a sentence that says why they cannot be read.
pub fn omlx_model_settings() -> Result<Map<String, Value>, String> {
    let path = omlx_home().join(OMLX_SETTINGS);
    let refused = |cause: &str| format!("{}: {cause}", path.display());
    let file = read_json(&path).map_err(|cause| refused(&sentence(cause)))?.unwrap_or_default();
    let models = file["models"].as_object().filter(|_| file["version"] == 1);
    models.cloned().ok_or_else(|| refused("It is not version 1 of oMLX's model settings."))
}
