//! `loaded.json`: which models were on, and which were at work, for the next launch to know.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::home::{Home, write_atomically};

const VERSION: u32 = 1;

/// Models are named by their keys in the catalog.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LastSession {
    pub on: BTreeSet<String>,
    /// Emptied at a clean exit, so whatever is found here was at work when the process died.
    pub busy: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned {
    version: u32,
    #[serde(flatten)]
    session: LastSession,
}

/// Only the process that holds the lock writes the file.
pub struct SessionFile {
    _lock: File,
    path: PathBuf,
    pub saved: LastSession,
}

impl SessionFile {
    /// `None` if another process has it.
    pub fn open(home: &Home) -> io::Result<Option<Self>> {
        let (lock, path) = (File::create(home.join("loaded.lock"))?, home.join("loaded.json"));
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let file = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let file = file.filter(|file: &Versioned| file.version == VERSION);
        Ok(Some(Self {
            _lock: lock,
            path,
            saved: file.map(|file| file.session).unwrap_or_default(),
        }))
    }

    /// Not synced: it only has to outlive the process, and is written around every request.
    pub fn save(&mut self, session: LastSession) -> io::Result<()> {
        if std::mem::replace(&mut self.saved, session.clone()) == session {
            return Ok(());
        }
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, session })?;
        write_atomically(&self.path, &bytes, false)
    }
}
