//! Which models were on, and which were at work, for the next launch to know.

use std::collections::BTreeSet;
use std::fs::{self, File};

use serde::{Deserialize, Serialize};

use crate::Pool;
use crate::home::write_atomically;

const VERSION: u32 = 1;
const FILE: &str = "loaded.json";
const LOCK: &str = "loaded.lock";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    on: BTreeSet<String>,
    /// Emptied at a clean exit, so whatever is found here was at work when the process died.
    busy: BTreeSet<String>,
}

/// Only the process that holds the lock keeps the record.
pub(crate) struct Recall {
    _lock: File,
    written: Record,
    /// Those that have yet to come back, or whose folder is away.
    awaited: BTreeSet<String>,
}

impl Pool {
    /// Brings back the models that were on, except any that was at work when Perch died.
    pub fn resume(&self) {
        let Some(lock) =
            File::create(self.home().join(LOCK)).ok().filter(|lock| lock.try_lock().is_ok())
        else {
            return;
        };
        let stored = fs::read(self.home().join(FILE))
            .ok()
            .and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok());
        let record = stored.filter(|record| record.version == VERSION).unwrap_or_default();
        for id in &record.busy {
            let text = format!(
                "Perch stopped unexpectedly while it was loading or running {id}, so that model was left off."
            );
            if let Some(slot) = self.state().slots.get_mut(id) {
                slot.left_off = Some(text.clone());
            }
            self.notify(text);
        }
        let awaited: BTreeSet<String> = record.on.difference(&record.busy).cloned().collect();
        let present: Vec<String> =
            awaited.iter().filter(|id| self.state().slots.contains_key(*id)).cloned().collect();
        *self.0.recall.lock() = Some(Recall { _lock: lock, written: record, awaited });
        self.remember();
        for id in present {
            let pool = self.clone();
            self.0.tasks.lock().spawn_on(
                async move {
                    pool.load_or_notify(&id).await;
                    if let Some(recall) = &mut *pool.0.recall.lock() {
                        recall.awaited.remove(&id);
                    }
                    pool.remember();
                },
                &self.0.runtime,
            );
        }
    }

    /// Call before work on a model begins, and after it ends.
    pub(crate) fn remember(&self) {
        if let Some(recall) = &mut *self.0.recall.lock() {
            self.write_record(recall, false);
        }
    }

    pub(crate) fn remember_clean_exit(&self) {
        if let Some(mut recall) = self.0.recall.lock().take() {
            self.write_record(&mut recall, true);
        }
    }

    fn write_record(&self, recall: &mut Recall, is_exit: bool) {
        let mut record =
            Record { version: VERSION, on: recall.awaited.clone(), busy: BTreeSet::new() };
        for (id, slot) in &self.state().slots {
            let is_busy = slot.residence.as_ref().is_some_and(|residence| residence.is_busy());
            record.on.extend(slot.is_on().then(|| id.clone()));
            record.busy.extend((is_busy && !is_exit).then(|| id.clone()));
        }
        if record != recall.written {
            let bytes = serde_json::to_vec(&record).unwrap_or_default();
            // Not synced: it has to outlive the process, and is written around every request.
            if let Err(error) = write_atomically(&self.home().join(FILE), &bytes, false) {
                tracing::warn!("{FILE} was not saved: {error}");
            }
            recall.written = record;
        }
    }
}
