//! Reads and writes `settings.json`, and never overwrites what it cannot read.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::Settings;
use crate::home::write_atomically;
use crate::overview::Notices;
use crate::{Code, Home, Result};

const VERSION: u64 = 1;

pub(crate) struct Store {
    path: PathBuf,
    current: Mutex<Arc<Settings>>,
    notices: Notices,
}

enum Unreadable {
    Damaged(String),
    /// The file may be fine, so it stays where it is.
    LeftAlone(String),
}

impl Store {
    pub fn open(home: &Home, notices: Notices) -> Self {
        let store = Self { path: home.join("settings.json"), current: Mutex::default(), notices };
        let _lock = store.lock();
        match store.read_or_set_aside() {
            Ok(settings) => *store.current.lock() = Arc::new(settings.unwrap_or_default()),
            Err(cause) => store
                .notices
                .post(format!("Perch is using its default settings and will save none: {cause}.")),
        }
        store
    }

    pub fn get(&self) -> Arc<Settings> {
        self.current.lock().clone()
    }

    /// Applies `change` to what is on disk now, which another process may have written.
    pub fn update(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let unsaved = |cause: String| {
            Code::StorageError.because(format!("The settings were not saved: {cause}."))
        };
        let _lock = self.lock().map_err(|error| unsaved(error.to_string()))?;
        let on_disk = self.read_or_set_aside().map_err(unsaved)?;
        let mut settings = on_disk.unwrap_or_else(|| Settings::clone(&self.get()));
        change(&mut settings);
        self.write(&settings).map_err(|error| unsaved(error.to_string()))?;
        *self.current.lock() = Arc::new(settings);
        Ok(())
    }

    fn lock(&self) -> io::Result<File> {
        let file = File::create(self.path.with_extension("lock"))?;
        file.lock()?;
        Ok(file)
    }

    fn write(&self, settings: &Settings) -> io::Result<()> {
        let mut fields = Map::from_iter([("version".to_owned(), VERSION.into())]);
        if let Value::Object(rest) = serde_json::to_value(settings)? {
            fields.extend(rest);
        }
        let models = fields.get_mut("models").and_then(Value::as_object_mut);
        for model in models.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
            model.retain(|_, value| !value.is_null());
        }
        write_atomically(&self.path, &serde_json::to_vec_pretty(&fields)?, true)
    }

    fn read_or_set_aside(&self) -> std::result::Result<Option<Settings>, String> {
        let parsed = match fs::read(&self.path) {
            Ok(bytes) => parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(Unreadable::LeftAlone(format!("cannot be read ({error})"))),
        };
        let cause = match parsed {
            Ok(settings) => return Ok(Some(settings)),
            Err(Unreadable::LeftAlone(cause)) => {
                return Err(format!("{} {cause}", self.path.display()));
            }
            Err(Unreadable::Damaged(cause)) => cause,
        };
        let names = (1..).map(|number| self.path.with_extension(format!("json.damaged-{number}")));
        let aside = names.into_iter().find(|path| !path.exists()).unwrap_or_default();
        fs::rename(&self.path, &aside).map_err(|error| {
            format!("{} is damaged and cannot be moved ({error})", self.path.display())
        })?;
        self.notices.post(format!(
            "The settings file is damaged ({cause}). It was set aside as {}.",
            aside.display()
        ));
        Ok(None)
    }
}

fn parse(bytes: &[u8]) -> std::result::Result<Settings, Unreadable> {
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut fields: Map<String, Value> = serde_json::from_slice(bytes).map_err(damaged)?;
    match fields.shift_remove("version").as_ref().and_then(Value::as_u64) {
        Some(VERSION) => {}
        Some(newer) if newer > VERSION => {
            return Err(Unreadable::LeftAlone(format!(
                "was written by a newer Perch (format {newer})"
            )));
        }
        _ => return Err(Unreadable::Damaged("it has no version".into())),
    }
    let settings: Settings = serde_json::from_value(fields.into()).map_err(damaged)?;
    for (id, stored) in &settings.models {
        [&stored.settings]
            .into_iter()
            .chain(stored.profiles.values())
            .try_for_each(crate::ModelSettings::check)
            .map_err(|failure| Unreadable::Damaged(failure.about(id).message))?;
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ModelSettings;

    fn open(dir: &tempfile::TempDir, content: &[u8]) -> Store {
        fs::write(dir.path().join("settings.json"), content).unwrap();
        Store::open(&Home::at(dir.path()).unwrap(), Notices::default())
    }

    fn warm(settings: &mut Settings) {
        settings.set_model("m", ModelSettings { temperature: Some(0.7), ..settings.model("m") });
    }

    #[test]
    fn a_version_1_file_opens_and_keeps_fields_from_later_releases() {
        let dir = tempfile::tempdir().unwrap();
        let file = br#"{"version": 1, "later": [1], "model_dirs": ["/m"], "hub": {"token": "t"},
            "models": {"m": {"top_k": 4, "model_type_override": "llm", "later": true}}}"#;
        let store = open(&dir, file);
        store.update(warm).unwrap();
        let saved: Value = serde_json::from_slice(&fs::read(&store.path).unwrap()).unwrap();
        let model = serde_json::json!({"top_k": 4, "model_type_override": "llm", "later": true, "temperature": 0.7});
        assert_eq!(saved["models"]["m"], model);
        assert_eq!((&saved["later"][0], &saved["model_dirs"][0]), (&1.into(), &"/m".into()));
        assert_eq!((&saved["version"], &saved["hub"]["token"]), (&1.into(), &"t".into()));
    }

    #[test]
    fn a_newer_file_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let store = open(&dir, br#"{"version": 2}"#);
        assert!(store.update(warm).unwrap_err().message.contains("newer Perch"));
        assert_eq!(fs::read(&store.path).unwrap(), br#"{"version": 2}"#);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]
        #[test]
        fn damaged_files_are_each_set_aside_and_reported(first: Vec<u8>, cut in 0..40usize) {
            let dir = tempfile::tempdir().unwrap();
            let second = &br#"{"version": 1, "models": {"m": {"top_p": 7}}}"#[..6 + cut.min(39)];
            let store = open(&dir, &first);
            fs::write(&store.path, second).unwrap();
            store.update(warm).unwrap();
            prop_assert_eq!(fs::read(dir.path().join("settings.json.damaged-1")).unwrap(), first);
            prop_assert_eq!(fs::read(dir.path().join("settings.json.damaged-2")).unwrap(), second);
            prop_assert_eq!(store.notices.list().len(), 2);
            prop_assert_eq!(store.get().model("m").temperature, Some(0.7));
        }
    }
}
