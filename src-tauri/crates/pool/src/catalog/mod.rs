//! Which models there are, and what they are called.

mod discover;
mod folders;
mod model;

use std::path::PathBuf;
use std::sync::Arc;

use perch_checkpoint::Stamp;

pub(crate) use discover::discover;
pub use folders::{Folder, Origin};
pub(crate) use model::Model;

use crate::error::blocking;
use crate::state::Slot;
use crate::{Code, Failure, Pool, Result};

const NEAR_NAMES: usize = 5;
/// Names the model whose `is_default` is set, as an empty name does.
const DEFAULT_NAME: &str = "default";

impl Pool {
    /// Brings the list up to date. A model that was on, and whose files changed, is loaded again.
    pub async fn rescan(&self) -> Result<()> {
        let pool = self.clone();
        for id in blocking(move || pool.scan()).await? {
            self.load_in_background(id);
        }
        Ok(())
    }

    fn scan(&self) -> Vec<String> {
        let _alone = self.0.scanning.lock();
        let folders = self.folders();
        let mut models = Vec::new();
        for (id, found) in discover(folders.iter().map(|folder| folder.path.as_path())) {
            let stamp = Stamp::of(&found.dir);
            let known = self.state().slots.get(&id).map(|slot| slot.model.clone());
            let unchanged = known.filter(|model| model.found == found && model.stamp == stamp);
            models.push(unchanged.unwrap_or_else(|| {
                Arc::new(Model::examine(id, found, stamp, self.0.options.precision))
            }));
        }

        let mut state = self.state();
        let mut old = std::mem::take(&mut state.slots);
        let (mut differs, mut were_on) = (old.len() != models.len(), Vec::new());
        for model in models {
            let slot = match old.remove(&model.id) {
                Some(slot) if Arc::ptr_eq(&slot.model, &model) => slot,
                outdated => {
                    differs = true;
                    were_on.extend(outdated.filter(Slot::is_on).map(|_| model.id.clone()));
                    Slot::new(model)
                }
            };
            state.slots.insert(slot.model.id.clone(), slot);
        }
        drop(state);
        if differs {
            self.changed();
        }
        were_on
    }

    /// By id, alias or `org/repo`, as the files are now.
    pub(crate) async fn find(&self, name: &str) -> Result<Arc<Model>> {
        if let Some(model) = self.look_up(name) {
            let dir = model.found.dir.clone();
            if blocking(move || Stamp::of(&dir)).await? == model.stamp {
                return Ok(model);
            }
        }
        self.rescan().await?;
        self.look_up(name).ok_or_else(|| self.not_found(name))
    }

    /// `model:profile` names the model too, if it has that profile.
    pub(crate) fn look_up(&self, name: &str) -> Option<Arc<Model>> {
        self.look_up_plain(name).or_else(|| {
            self.profile_named(name)?;
            Some(self.split_profile(name)?.0)
        })
    }

    pub(crate) fn look_up_plain(&self, name: &str) -> Option<Arc<Model>> {
        let (settings, state) = (self.0.settings.get(), self.state());
        let first = |matches: &dyn Fn(&Model) -> bool| {
            state.slots.values().find(|slot| matches(&slot.model))
        };
        let slot = state
            .slots
            .get(name)
            .or_else(|| {
                first(&|model| settings.model(&model.id).model_alias.as_deref() == Some(name))
            })
            .or_else(|| first(&|model| model.found.long_name == name))
            .or_else(|| state.slots.get(&name.replacen('/', "--", 1)))
            .or_else(|| {
                let wants_default = name.is_empty() || name == DEFAULT_NAME;
                first(&|model| wants_default && settings.model(&model.id).is_default == Some(true))
            });
        slot.map(|slot| slot.model.clone())
    }

    /// What must go for the model to be gone: in a Hugging Face cache, its whole repository.
    pub async fn model_files(&self, name: &str) -> Result<PathBuf> {
        let model = self.find(name).await?;
        Ok(discover::repository(&model.found.dir).unwrap_or(&model.found.dir).to_owned())
    }

    fn not_found(&self, name: &str) -> Failure {
        if name.is_empty() {
            return Code::InvalidRequest
                .because("Name a `model`, or make one the default with `is_default`.");
        }
        if let Some((model, profile)) = self.split_profile(name) {
            return self.no_such_profile(&model.id, profile);
        }
        let name = format!("{name:.200}");
        let wanted = name.to_lowercase();
        let mut ids: Vec<String> = self.state().slots.keys().cloned().collect();
        ids.sort_by_cached_key(|id| {
            let id = id.to_lowercase();
            (!id.contains(&wanted), strsim::levenshtein(&id, &wanted))
        });
        ids.truncate(NEAR_NAMES);
        let advice = match ids.is_empty() {
            true => "No model is installed; get one with `perch pull`.".to_owned(),
            false => format!("The nearest names are {}.", ids.join(", ")),
        };
        Code::ModelNotFound.because(format!("There is no model named {name:?}. {advice}"))
    }
}
