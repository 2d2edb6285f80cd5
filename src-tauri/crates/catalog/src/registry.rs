//! `models.json`: gives each model a key and an id that it keeps when others come and go.
//!
//! The *key* is unique among all models ever seen, and settings are stored under it. The *id* is
//! what users and clients call the model. They differ only for namesakes that were never listed
//! together, as under two different `--model-dir`s.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use perch_settings::{Format, Settings};
use serde::{Deserialize, Serialize};

use crate::discover::Found;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Identity {
    pub key: String,
    pub id: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    id: String,
    /// Its folder, or its repository's in a Hugging Face cache.
    location: PathBuf,
    size_bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Registry {
    /// By key.
    models: BTreeMap<String, Record>,
}

impl Format for Registry {
    const FILE: &str = "models.json";
    const VERSION: u64 = 1;
    const NAME: &str = "model names";
}

impl Record {
    /// Whether `found` is this model by another path, or after a move.
    fn has_become(&self, found: &Found) -> bool {
        self.location.file_name() == found.location.file_name()
            && match self.location.canonicalize() {
                Ok(real) => found.location.canonicalize().is_ok_and(|own| own == real),
                Err(_) => self.size_bytes == found.size_bytes,
            }
    }
}

impl Registry {
    pub fn last_seen(&self, key: &str) -> Option<(Identity, PathBuf)> {
        let Record { id, location, .. } = self.models.get(key)?.clone();
        Some((Identity { key: key.to_owned(), id }, location))
    }

    /// One for each of `found`. With an empty registry, both the key and the id are the name under
    /// which a Perch without this file stored the model's settings.
    pub fn assign(
        &mut self,
        found: &[Found],
        searched: &[PathBuf],
        settings: &Settings,
    ) -> Vec<Identity> {
        let keys = self.recognise(found);
        let is_present = |key: &String| keys.iter().flatten().any(|own| own == key);
        let has_settings = |key: &String| settings.models.contains_key(key);
        self.models.retain(|key, record| {
            is_present(key)
                || has_settings(key)
                || record.location.exists()
                || !record.location.ends_with(key)
        });
        // A model whose disk is away keeps its id, so that no newcomer answers in its place.
        let is_awaited = |(key, record): &(&String, &Record)| {
            !is_present(key)
                && has_settings(key)
                && searched.iter().any(|dir| record.location.starts_with(dir))
        };
        let reserved = self.models.iter().filter(|entry| is_present(entry.0) || is_awaited(entry));
        let mut reserved: BTreeSet<String> =
            reserved.map(|(_, record)| record.id.clone()).collect();

        let mut listed = BTreeSet::new();
        let mut identify = |(found, key): (&Found, &Option<String>)| {
            let (key, is_new) =
                (key.clone().unwrap_or_else(|| self.new_key(found, settings)), key.is_none());
            let wanted = match is_new {
                true => has_settings(&key).then(|| key.clone()).filter(|id| !reserved.contains(id)),
                false => Some(self.models[&key].id.clone()).filter(|id| !listed.contains(id)),
            };
            let id = wanted.unwrap_or_else(|| found.first_name(|id| !reserved.contains(id)));
            reserved.insert(id.clone());
            listed.insert(id.clone());
            let record = Record {
                id: id.clone(),
                location: lossy(&found.location),
                size_bytes: found.size_bytes,
            };
            self.models.insert(key.clone(), record);
            Identity { key, id }
        };
        found.iter().zip(&keys).map(&mut identify).collect()
    }

    /// The keys of those that are registered. A model in its old place has the first claim.
    fn recognise(&self, found: &[Found]) -> Vec<Option<String>> {
        let by_location: BTreeMap<_, _> =
            self.models.iter().map(|(key, own)| (&own.location, key)).collect();
        let in_place =
            |found: &Found| by_location.get(&lossy(&found.location)).map(|key| key.to_string());
        let mut keys: Vec<_> = found.iter().map(in_place).collect();
        for (index, found) in found.iter().enumerate() {
            if keys[index].is_none() {
                let is_free = |key: &String| !keys.iter().flatten().any(|own| own == key);
                let moved =
                    self.models.iter().find(|(key, own)| own.has_become(found) && is_free(key));
                keys[index] = moved.map(|(key, _)| key.clone());
            }
        }
        keys
    }

    /// Settings under its long name show that it had a namesake before there was a registry.
    fn new_key(&self, found: &Found, settings: &Settings) -> String {
        let is_free = |key: &str| !self.models.contains_key(key);
        Some(found.long_id())
            .filter(|key| is_free(key) && settings.models.contains_key(key))
            .unwrap_or_else(|| found.first_name(is_free))
    }
}

/// JSON holds only Unicode.
fn lossy(path: &Path) -> PathBuf {
    path.to_string_lossy().into_owned().into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;
    use crate::discover::discover;

    fn place(dir: &Path, size: usize) {
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
        fs::write(dir.join("model.safetensors"), vec![0; size]).unwrap();
    }

    fn assign(
        registry: &mut Registry,
        searched: &[PathBuf],
        settings: &Settings,
    ) -> BTreeMap<PathBuf, Identity> {
        let found = discover(searched);
        let identities = registry.assign(&found, searched, settings);
        found.into_iter().map(|found| found.dir).zip(identities).collect()
    }

    #[test]
    fn a_moved_model_keeps_its_key_and_a_namesake_elsewhere_gets_its_own() {
        let root = tempfile::tempdir().unwrap();
        let [a, b, c] = ["a", "b", "c"].map(|name| root.path().join(name));
        let (mut registry, settings) = (Registry::default(), Settings::default());
        let mut only = |dir: &PathBuf| {
            let Identity { key, id } =
                assign(&mut registry, std::slice::from_ref(dir), &settings).pop_first().unwrap().1;
            (key, id)
        };
        place(&a.join("chat"), 1);
        place(&b.join("chat"), 1);
        assert_eq!(only(&a), ("chat".into(), "chat".into()));
        assert_eq!(only(&b), ("b--chat".into(), "chat".into()));
        fs::rename(&b, &c).unwrap();
        assert_eq!(only(&c), ("b--chat".into(), "chat".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn a_model_with_settings_keeps_its_identity_as_namesakes_come_and_go(
            toggles in prop::collection::vec((0..3usize, 0..2usize), 1..14),
        ) {
            let root = tempfile::tempdir().unwrap();
            let searched = [root.path().to_owned()];
            let (mut registry, mut settings, mut known) = (Registry::default(), Settings::default(), BTreeMap::new());
            for (parent, name) in toggles {
                let dir = root.path().join(format!("p{parent}/m{name}"));
                if dir.exists() { fs::remove_dir_all(&dir).unwrap() } else { place(&dir, parent) }
                for (dir, identity) in assign(&mut registry, &searched, &settings) {
                    settings.models.entry(identity.key.clone()).or_default();
                    prop_assert_eq!(known.entry(dir).or_insert(identity.clone()).clone(), identity);
                }
                let ids: BTreeSet<_> = known.values().map(|identity| &identity.id).collect();
                prop_assert_eq!(ids.len(), known.len());
            }
        }
    }
}
