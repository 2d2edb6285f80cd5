//! What the back end tells the window, unasked.

use perch_chat::Change;
use perch_pool::MemoryReading;
use serde::{Deserialize, Serialize};
use specta::Type;
use tauri::AppHandle;
use tauri_specta::Event;

use crate::overview::Overview;

/// Those that the tray and the shortcut open.
#[derive(Clone, Copy, Serialize, Deserialize, Type)]
#[serde(rename_all = "lowercase")]
pub enum Screen {
    Chat,
    Models,
    Discover,
    Settings,
}

#[derive(Clone, Serialize, Type, Event)]
pub struct OverviewChanged(pub Overview);

#[derive(Clone, Serialize, Type, Event)]
pub struct MemoryChanged(pub MemoryReading);

#[derive(Clone, Serialize, Type, Event)]
pub struct ScreenRequested(pub Screen);

#[derive(Clone, Serialize, Type, Event)]
pub struct FilesHovering(pub bool);

#[derive(Clone, Serialize, Type, Event)]
pub struct FilesDropped(pub Vec<DroppedFile>);

#[derive(Clone, Serialize, Type)]
pub struct DroppedFile {
    pub number: u32,
    pub name: String,
}

#[derive(Clone, Serialize, Type, Event)]
pub struct ChatChanged(pub Change);

pub fn emit(app: &AppHandle, event: impl Event + Serialize + Clone) {
    if let Err(error) = event.emit(app) {
        tracing::warn!("the window missed an event: {error}");
    }
}
