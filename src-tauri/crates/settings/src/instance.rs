//! How a running app or server tells the command line where it listens.

use std::fs::{self, File};
use std::io;

use serde::{Deserialize, Serialize};

use crate::Home;
use crate::home::write_atomically;

const VERSION: u32 = 1;
const FILE: &str = "instance.json";
const LOCK: &str = "instance.lock";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instance {
    version: u32,
    pub url: String,
    pub api_key: Option<String>,
}

/// Held while the instance runs. The system lets go of it if the process dies.
#[derive(Debug)]
pub struct Announcement {
    _lock: File,
}

impl Announcement {
    /// After a change of port or key.
    pub fn amend(&self, instance: &Instance, home: &Home) -> io::Result<()> {
        write_atomically(&home.join(FILE), &serde_json::to_vec(instance)?, false)
    }
}

impl Instance {
    pub fn new(url: String, api_key: Option<String>) -> Self {
        Self { version: VERSION, url, api_key }
    }

    pub fn find(home: &Home) -> Option<Self> {
        if File::open(home.join(LOCK)).ok()?.try_lock_shared().is_ok() {
            return None;
        }
        let instance: Self = serde_json::from_slice(&fs::read(home.join(FILE)).ok()?).ok()?;
        (instance.version == VERSION).then_some(instance)
    }

    /// `None` if another instance has announced itself.
    pub fn announce(&self, home: &Home) -> io::Result<Option<Announcement>> {
        let lock = File::create(home.join(LOCK))?;
        if lock.try_lock().is_err() {
            return Ok(None);
        }
        let announcement = Announcement { _lock: lock };
        announcement.amend(self, home)?;
        Ok(Some(announcement))
    }
}
