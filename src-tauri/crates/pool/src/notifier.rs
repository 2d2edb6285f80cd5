//! What the pool tells the user unasked.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{broadcast, watch};

const MAX_NOTICES: usize = 20;
const MAX_DECISIONS: usize = 50;

/// What a notice complains of, so that it can be withdrawn once that is mended.
#[derive(Debug, Clone, PartialEq)]
pub enum Topic {
    /// The model with this id is not on.
    Model(String),
    /// This repository did not download.
    Download(String),
    /// This folder holds no models.
    EmptyFolder(PathBuf),
    /// The peer at this address cannot be used.
    Peer(String),
    /// A part of Perch, such as the chat shortcut, does not work.
    Feature(&'static str),
}

/// Shown in the window until it is dismissed, or its cause is mended.
#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Notice {
    pub id: u32,
    pub text: String,
    #[serde(skip)]
    pub topic: Option<Topic>,
}

/// What deserves a notification from the system.
#[derive(Debug, Clone, PartialEq)]
pub struct Alert {
    pub title: &'static str,
    pub text: String,
}

/// What the memory guard did, and why.
#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Decision {
    /// In seconds since 1970.
    pub time: u64,
    pub text: String,
}

pub struct Notifier {
    /// With the last id given out.
    notices: Mutex<(u32, Vec<Notice>)>,
    decisions: Mutex<VecDeque<Decision>>,
    alerts: broadcast::Sender<Alert>,
    pub(crate) changes: watch::Sender<()>,
}

impl Notifier {
    pub(crate) fn new() -> Self {
        Self {
            notices: Mutex::default(),
            decisions: Mutex::default(),
            alerts: broadcast::Sender::new(MAX_NOTICES),
            changes: watch::Sender::new(()),
        }
    }

    /// Fires when a model, a setting, a notice or the download may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn changed(&self) {
        self.changes.send_replace(());
    }

    /// For news that nothing can mend.
    pub fn post(&self, text: String) {
        self.add(None, text);
    }

    /// It replaces the last notice on that topic, and stays until [`Notifier::resolve`].
    pub fn post_about(&self, topic: Topic, text: String) {
        self.add(Some(topic), text);
    }

    pub fn resolve(&self, topic: &Topic) {
        self.dismiss(|notice| notice.topic.as_ref() == Some(topic));
    }

    fn add(&self, topic: Option<Topic>, text: String) {
        tracing::warn!("{text}");
        let (last_id, notices) = &mut *self.notices.lock();
        *last_id += 1;
        notices.retain(|notice| notice.text != text && (topic.is_none() || notice.topic != topic));
        notices.push(Notice { id: *last_id, text, topic });
        notices.drain(..notices.len().saturating_sub(MAX_NOTICES));
        self.changed();
    }

    pub fn notices(&self) -> Vec<Notice> {
        self.notices.lock().1.clone()
    }

    pub fn dismiss(&self, is_dismissed: impl Fn(&Notice) -> bool) {
        if self.notices.lock().1.extract_if(.., |notice| is_dismissed(notice)).count() > 0 {
            self.changed();
        }
    }

    pub fn alerts(&self) -> broadcast::Receiver<Alert> {
        self.alerts.subscribe()
    }

    pub(crate) fn alert(&self, title: &'static str, text: String) {
        // Only the app listens.
        drop(self.alerts.send(Alert { title, text }));
    }

    pub(crate) fn record(&self, text: String) {
        tracing::info!("{text}");
        let time = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        let mut decisions = self.decisions.lock();
        decisions.push_front(Decision { time, text });
        decisions.truncate(MAX_DECISIONS);
        self.changed();
    }

    /// Newest first.
    pub fn decisions(&self) -> Vec<Decision> {
        self.decisions.lock().iter().cloned().collect()
    }
}
