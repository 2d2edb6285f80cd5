//! What LM Studio and oMLX have on this machine. Their files are only ever read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use perch_checkpoint::read_json;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::catalog::discover;
use crate::error::{blocking, sentence};
use crate::home::variable;
use crate::{Code, Pool, Result};

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct NeighbourFolder {
    pub app: String,
    pub path: PathBuf,
    pub models: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Neighbours {
    /// Those that hold models, and that Perch does not list yet.
    pub folders: Vec<NeighbourFolder>,
    pub has_omlx_settings: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, specta::Type)]
pub struct Imported {
    pub settings: usize,
    pub models: usize,
    /// A sentence for each thing that was left out.
    pub skipped: Vec<String>,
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

impl Pool {
    pub async fn neighbours(&self) -> Result<Neighbours> {
        let listed = self.folders();
        blocking(move || {
            let mut seen: BTreeSet<_> =
                listed.iter().map(|folder| folder.path.canonicalize().ok()).collect();
            let folders = candidates()
                .into_iter()
                .filter(|(_, path)| seen.insert(path.canonicalize().ok()))
                .map(|(app, path)| NeighbourFolder {
                    app: app.into(),
                    models: discover([&*path].into_iter()).len(),
                    path,
                })
                .filter(|folder| folder.models > 0)
                .collect();
            Neighbours {
                folders,
                has_omlx_settings: omlx_home().join("model_settings.json").is_file(),
            }
        })
        .await
    }

    /// What has been set in Perch stays as it is.
    pub async fn import_omlx_settings(&self) -> Result<Imported> {
        let path = omlx_home().join("model_settings.json");
        let refused = |cause: String| Code::InvalidRequest.because(cause).about(path.display());
        let file = read_json(&path).map_err(|cause| refused(sentence(cause)))?.unwrap_or_default();
        let Some(models) = file["models"].as_object().filter(|_| file["version"] == 1) else {
            return Err(refused("It is not version 1 of oMLX's model settings.".into()));
        };
        let mut imported = Imported::default();
        for (name, fields) in models {
            let by_folder = || self.models().into_iter().find(|model| model.name == *name);
            let id = self.look_up_plain(name).map(|model| model.id.clone());
            match (id.or_else(|| Some(by_folder()?.id)), fields.as_object()) {
                (Some(id), Some(fields)) => self.import_model(&id, fields, &mut imported).await?,
                (None, _) => imported.skipped.push(format!(
                    "{name:.200}: Perch does not list it. Add its folder, and import again."
                )),
                (_, None) => imported
                    .skipped
                    .push(format!("{name:.200}: its settings are not a JSON object.")),
            }
        }
        Ok(imported)
    }

    /// A field at a time, so that a bad one costs no other.
    async fn import_model(
        &self,
        id: &str,
        fields: &Map<String, Value>,
        imported: &mut Imported,
    ) -> Result<()> {
        let (before, mut unknown) = (imported.settings, Vec::new());
        let ours = self.0.settings.get().model(id).fields();
        for (field, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let is_off =
                *value == false && ["is_pinned", "is_default", "mtp_enabled"].contains(&&**field);
            match ours.get(field) {
                None => unknown.extend((*value != false).then(|| format!("{field:.60}"))),
                Some(own) if own == value || is_off => {}
                Some(Value::Null) => {
                    let patch = Map::from_iter([(field.clone(), value.clone())]);
                    match self.patch_model_settings(id, patch).await {
                        Ok(_) => imported.settings += 1,
                        Err(failure) if failure.code == Code::StorageError => return Err(failure),
                        Err(failure) => imported.skipped.push(failure.about(id).message),
                    }
                }
                Some(_) => {
                    imported.skipped.push(format!("{id}: `{field}` is set in Perch already."))
                }
            }
        }
        if !unknown.is_empty() {
            imported.skipped.push(format!("{id}: Perch has no {}.", unknown.join(", ")));
        }
        imported.models += usize::from(imported.settings > before);
        Ok(())
    }
}
