//! What is on disk: finding models, their stable identities, and the names that they answer to.

mod defaults;
mod discover;
mod drafter;
mod folders;
mod model;
mod names;
mod other_apps;
mod registry;
mod revision;
mod trash;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use perch_models::Precision;
use perch_settings::{Home, Notify, Settings, Store};

pub use defaults::generation_defaults;
pub use drafter::Drafter;
pub use folders::{Folder, Origin, holds_models, watch};
pub use model::{Fault, Model, new_version, quantization_of};
pub use names::Named;
pub use other_apps::{OtherAppFolder, OtherApps, omlx_model_settings};
pub use revision::choose_revision;
pub use trash::{move_to_trash, own_files};

use self::discover::{Found, discover};
use self::registry::{Identity, Registry};

/// By id.
pub type Models = BTreeMap<String, Arc<Model>>;

/// Scanning reads files, so call it off the async threads. Looking up does not.
pub struct Catalog {
    home: Home,
    /// From `--model-dir`. If there are any, no other folder is searched.
    only_dirs: Vec<PathBuf>,
    precision: Precision,
    settings: Arc<Store<Settings>>,
    registry: Store<Registry>,
    notify: Notify,
    models: Mutex<Arc<Models>>,
    /// Held during a scan. It is the registry as last assigned, whether or not that could be saved.
    assigned: Mutex<Registry>,
}

impl Catalog {
    /// It is empty until the first scan.
    pub fn new(
        home: &Home,
        only_dirs: Vec<PathBuf>,
        precision: Precision,
        settings: Arc<Store<Settings>>,
        notify: Notify,
    ) -> Self {
        let registry = Store::open(home, notify.clone());
        Self {
            home: home.clone(),
            assigned: Mutex::new(Registry::clone(&registry.get())),
            models: Mutex::default(),
            only_dirs,
            precision,
            settings,
            registry,
            notify,
        }
    }

    pub fn models(&self) -> Arc<Models> {
        self.models.lock().clone()
    }

    pub fn by_key(&self, key: &str) -> Option<Arc<Model>> {
        self.models().values().find(|model| model.key == key).cloned()
    }

    /// A stand-in for a pinned model whose folder is away.
    pub fn missing(&self, key: &str) -> Option<Model> {
        let (identity, dir) = self.registry.get().last_seen(key)?;
        let is_pinned = self.settings.get().model(key).is_pinned == Some(true);
        (is_pinned && self.is_searched(&dir) && self.by_key(key).is_none())
            .then(|| Model::missing(identity, dir))
    }

    /// Whether `notice` is about a failure to save the models' identities that is over.
    pub fn has_mended(&self, notice: &str) -> bool {
        self.registry.has_mended(notice)
    }

    pub fn is_searched(&self, dir: &Path) -> bool {
        self.folders().iter().any(|folder| dir.starts_with(&folder.path))
    }

    /// Brings the list up to date, and says whether it changed. A model stays the same object for
    /// as long as its contents do, unless its key is `reread`.
    pub fn scan(&self, reread: Option<&str>) -> bool {
        let mut assigned = self.assigned.lock();
        let searched: Vec<PathBuf> = self.folders().into_iter().map(|folder| folder.path).collect();
        let found = discover(&searched);
        let identities = self.identify(&mut assigned, &found, &searched);
        let old = self.models();
        let entry = |(identity, found): (Identity, Found)| {
            let is_same = |model: &&Arc<Model>| {
                model.key == identity.key
                    && model.dir == found.dir
                    && model.revision == found.revision
                    && reread != Some(&model.key)
                    && model.is_unchanged()
            };
            let id = identity.id.clone();
            let kept = old.get(&id).filter(is_same).cloned();
            (id, kept.unwrap_or_else(|| Arc::new(Model::examine(identity, found, self.precision))))
        };
        let new: Models = identities.into_iter().zip(found).map(entry).collect();
        let differs = !new.values().map(Arc::as_ptr).eq(old.values().map(Arc::as_ptr));
        *self.models.lock() = Arc::new(new);
        differs
    }

    fn identify(
        &self,
        assigned: &mut Registry,
        found: &[Found],
        searched: &[PathBuf],
    ) -> Vec<Identity> {
        let (settings, before) = (self.settings.get(), assigned.clone());
        let identities = assigned.assign(found, searched, &settings);
        if *assigned == before {
            return identities;
        }
        // Another process may have registered models since, so the file has the last word.
        let saved = self.registry.update(|stored| Ok(stored.assign(found, searched, &settings)));
        match saved {
            Ok(_) => *assigned = Registry::clone(&self.registry.get()),
            Err(ref error) => (self.notify)(error.to_string()),
        }
        saved.unwrap_or(identities)
    }

    /// What to move to the Trash for the model to be gone, with nothing that is not its own.
    pub fn own_files(&self, model: &Model) -> Vec<PathBuf> {
        let searched: Vec<PathBuf> = self.folders().into_iter().map(|folder| folder.path).collect();
        trash::own_files(&model.dir, &searched)
    }
}
