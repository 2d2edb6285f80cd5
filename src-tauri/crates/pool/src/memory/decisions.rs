//! What the guard did, and why.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

const KEPT: usize = 50;

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Decision {
    /// In seconds since 1970.
    pub time: u64,
    pub text: String,
}

pub(crate) struct Decisions(Mutex<VecDeque<Decision>>, watch::Sender<()>);

impl Decisions {
    /// `changes` fires at each new one.
    pub fn new(changes: watch::Sender<()>) -> Self {
        Self(Mutex::default(), changes)
    }

    pub fn record(&self, text: String) {
        tracing::info!("{text}");
        let time = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        let mut decisions = self.0.lock();
        decisions.push_front(Decision { time, text });
        decisions.truncate(KEPT);
        self.1.send_replace(());
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Decision> {
        self.0.lock().iter().cloned().collect()
    }
}
