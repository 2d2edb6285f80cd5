//! A versioned JSON file that several processes share. What cannot be read is never overwritten.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use perch_checkpoint::{decode_text, plain_cause};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::home::{Home, write_atomically};
use crate::{Error, Result};

pub trait Format: Serialize + DeserializeOwned + Default + Clone + PartialEq {
    const FILE: &str;
    const VERSION: u64;
    /// What messages call its contents, in the plural.
    const NAME: &str;

    /// What to tell the user of a value that could not be read. Serde's own words are for
    /// programmers, and quote the value.
    fn explain(_error: serde_json::Error) -> String {
        "a value is missing or of the wrong kind".into()
    }

    /// A file that fails this is set aside as damaged.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// Tells the user about a problem with a file.
pub type Notify = Arc<dyn Fn(String) + Send + Sync>;

pub struct Store<T> {
    path: PathBuf,
    current: Mutex<Arc<T>>,
    notify: Notify,
    /// Whether the last update was saved.
    is_saving: AtomicBool,
}

enum Unreadable {
    Damaged(String),
    /// The file may be fine, so it stays where it is.
    LeftAlone(String),
}

impl<T: Format> Store<T> {
    pub fn open(home: &Home, notify: Notify) -> Self {
        let (current, is_saving) = Default::default();
        let store = Self { path: home.join(T::FILE), current, notify, is_saving };
        let _lock = store.lock();
        match store.read_or_set_aside() {
            Ok(stored) => *store.current.lock() = Arc::new(stored.unwrap_or_default()),
            Err(cause) => (store.notify)(format!("{}: {cause}.", Self::unread())),
        }
        store
    }

    fn unread() -> String {
        format!("Perch is using its default {} and will save none", T::NAME)
    }

    fn unsaved() -> String {
        format!("The {} were not saved", T::NAME)
    }

    /// Whether `notice` says that this file cannot be read or saved, and it has been saved since.
    pub fn has_mended(&self, notice: &str) -> bool {
        self.is_saving.load(Ordering::Relaxed)
            && [Self::unread(), Self::unsaved()].iter().any(|start| notice.starts_with(start))
    }

    pub fn get(&self) -> Arc<T> {
        self.current.lock().clone()
    }

    /// Applies `change` to what is on disk now, which another process may have written.
    /// If it or the write fails, nothing changes.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let unsaved = |cause: String| {
            self.is_saving.store(false, Ordering::Relaxed);
            Error::Unsaved(format!("{}: {cause}.", Self::unsaved()))
        };
        let _lock = self.lock().map_err(|error| unsaved(error.to_string()))?;
        let on_disk = self.read_or_set_aside().map_err(unsaved)?;
        let mut new = on_disk.clone().unwrap_or_else(|| T::clone(&self.get()));
        let outcome = change(&mut new)?;
        if on_disk.as_ref() != Some(&new) {
            self.write(&new).map_err(|error| unsaved(error.to_string()))?;
        }
        *self.current.lock() = Arc::new(new);
        self.is_saving.store(true, Ordering::Relaxed);
        Ok(outcome)
    }

    fn lock(&self) -> io::Result<File> {
        let file = File::create(self.path.with_extension("lock"))?;
        file.lock()?;
        Ok(file)
    }

    fn write(&self, contents: &T) -> io::Result<()> {
        let mut fields = Map::from_iter([("version".to_owned(), T::VERSION.into())]);
        if let Value::Object(rest) = serde_json::to_value(contents)? {
            fields.extend(rest);
        }
        write_atomically(&self.path, &serde_json::to_vec_pretty(&fields)?, true)
    }

    fn read_or_set_aside(&self) -> std::result::Result<Option<T>, String> {
        let parsed = match fs::read(&self.path) {
            Ok(bytes) => parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(Unreadable::LeftAlone(format!("cannot be read ({error})"))),
        };
        let cause = match parsed {
            Ok(contents) => return Ok(Some(contents)),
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
        (self.notify)(format!(
            "The {} file is damaged ({cause}). It was set aside as {}.",
            T::NAME,
            aside.display()
        ));
        Ok(None)
    }
}

fn parse<T: Format>(bytes: &[u8]) -> std::result::Result<T, Unreadable> {
    fn damaged(cause: impl ToString) -> Unreadable {
        Unreadable::Damaged(plain_cause(cause.to_string()))
    }
    let Value::Object(mut fields) = serde_json::from_str(&decode_text(bytes)).map_err(damaged)?
    else {
        return Err(damaged("it is not a JSON object"));
    };
    match fields.shift_remove("version").as_ref().and_then(Value::as_u64) {
        Some(version) if version == T::VERSION => {}
        Some(newer) if newer > T::VERSION => {
            return Err(Unreadable::LeftAlone(format!(
                "was written by a newer Perch (format {newer})"
            )));
        }
        _ => return Err(damaged("it has no version")),
    }
    let contents: T = serde_json::from_value(fields.into()).map_err(T::explain).map_err(damaged)?;
    contents.check().map_err(damaged)?;
    Ok(contents)
}

/// Copies into `stored` only the fields that differ between `old` and `new`, so that saving a
/// whole form keeps what another process changed meanwhile.
pub fn apply_changes<T: Serialize + DeserializeOwned>(
    stored: &mut T,
    old: &T,
    new: &T,
) -> Result<()> {
    fn merge(stored: &mut Value, old: &Value, new: &Value) {
        match new {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, new)| merge(&mut stored[name], &old[name], new));
            }
            _ if old != new => *stored = new.clone(),
            _ => {}
        }
    }
    let merged = serde_json::to_value(&*stored).and_then(|mut merged| {
        merge(&mut merged, &serde_json::to_value(old)?, &serde_json::to_value(new)?);
        serde_json::from_value(merged)
    });
    *stored =
        merged.map_err(|error| Error::Invalid(format!("A setting is not valid: {error}.")))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ResourceSettings, Settings, Tier};

    fn open_with(dir: &tempfile::TempDir, content: &[u8], notify: Notify) -> Store<Settings> {
        fs::write(dir.path().join("settings.json"), content).unwrap();
        Store::open(&Home::at(dir.path()).unwrap(), notify)
    }

    fn open(dir: &tempfile::TempDir, content: &[u8]) -> Store<Settings> {
        open_with(dir, content, Arc::new(drop))
    }

    fn warm(settings: &mut Settings) -> Result<()> {
        settings.patch_model("m", &Map::from_iter([("temperature".into(), 0.7.into())])).map(drop)
    }

    #[test]
    fn two_processes_each_keep_their_change() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| open(&dir, br#"{"version": 1}"#));
        let old = ResourceSettings::default();
        let (mut safe, narrow) =
            (old, ResourceSettings { max_concurrent_requests: Some(1), ..old });
        safe.memory.tier = Some(Tier::Safe);
        first.update(warm).unwrap();
        first.update(|stored| apply_changes(&mut stored.resources, &old, &safe)).unwrap();
        second.update(|stored| apply_changes(&mut stored.resources, &old, &narrow)).unwrap();
        let patch = Map::from_iter([("top_k".into(), 4.into())]);
        let model = second.update(|stored| stored.patch_model("m", &patch)).unwrap();
        assert_eq!((model.temperature, model.top_k), (Some(0.7), Some(4)));
        assert_eq!(second.get().resources, ResourceSettings { memory: safe.memory, ..narrow });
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
        assert!(store.update(warm).unwrap_err().to_string().contains("newer Perch"));
        assert_eq!(fs::read(&store.path).unwrap(), br#"{"version": 2}"#);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]
        #[test]
        fn damaged_files_are_each_set_aside_and_reported(first: Vec<u8>, cut in 0..40usize) {
            let dir = tempfile::tempdir().unwrap();
            let second = &br#"{"version": 1, "models": {"m": {"top_p": 7}}}"#[..6 + cut.min(39)];
            let (sender, notices) = std::sync::mpsc::channel();
            let store = open_with(&dir, &first, Arc::new(move |text| sender.send(text).unwrap()));
            fs::write(&store.path, second).unwrap();
            store.update(warm).unwrap();
            prop_assert_eq!(fs::read(dir.path().join("settings.json.damaged-1")).unwrap(), first);
            prop_assert_eq!(fs::read(dir.path().join("settings.json.damaged-2")).unwrap(), second);
            prop_assert_eq!(notices.try_iter().count(), 2);
            prop_assert_eq!(store.get().model("m").temperature, Some(0.7));
        }
    }
}
