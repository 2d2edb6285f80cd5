//! What the back end tells the window and the tray, unasked.

use std::time::Duration;

use perch_api::Server;
use perch_history::Attachment;
use perch_pool::{
    Decision, Download, Folder, HubSettings, MemoryReading, ModelInfo, Notice, Pool,
    ResourceSettings, ServerSettings, Starter,
};
use serde::{Deserialize, Serialize};
use specta::Type;
use tauri::{AppHandle, Manager};
use tauri_specta::Event;

use crate::desktop::login;
use crate::tray::Tray;

/// Changes that come faster than this are published together.
const PACE: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Serialize, Type)]
pub struct Overview {
    pub models: Vec<ModelInfo>,
    folders: Vec<Folder>,
    notices: Vec<Notice>,
    download: Option<Download>,
    starters: Vec<Starter>,
    hub: HubSettings,
    resources: ResourceSettings,
    resource_flags: ResourceSettings,
    server: ServerSettings,
    decisions: Vec<Decision>,
    pub api_address: Option<String>,
    pub launches_at_login: bool,
    chat_shortcut: String,
    is_mac: bool,
}

impl Overview {
    pub fn of(app: &AppHandle) -> Self {
        let pool = app.state::<Pool>();
        Self {
            models: pool.models(),
            folders: pool.folders(),
            notices: pool.notices(),
            download: pool.download_progress(),
            starters: pool.starters(),
            hub: pool.hub_settings(),
            resources: pool.resource_settings(),
            decisions: pool.decisions(),
            resource_flags: pool.resource_flags(),
            server: app.state::<Server>().settings(),
            api_address: api_address(app),
            launches_at_login: login::is_enabled(),
            chat_shortcut: pool.chat_shortcut(),
            is_mac: cfg!(target_os = "macos"),
        }
    }
}

pub fn api_address(app: &AppHandle) -> Option<String> {
    app.state::<Server>().url().map(|url| format!("{url}/v1"))
}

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
pub struct OverviewChanged(Overview);

#[derive(Clone, Serialize, Type, Event)]
pub struct MemoryChanged(MemoryReading);

#[derive(Clone, Serialize, Type, Event)]
pub struct ScreenRequested(pub Screen);

#[derive(Clone, Serialize, Type, Event)]
pub struct FilesHovering(pub bool);

#[derive(Clone, Default, Serialize, Type, Event)]
pub struct FilesDropped {
    pub attachments: Vec<Attachment>,
    pub problems: Vec<String>,
}

pub fn emit(app: &AppHandle, event: impl Event + Serialize + Clone) {
    if let Err(error) = event.emit(app) {
        tracing::warn!("the window missed an event: {error}");
    }
}

/// The system's figures never stand still, and an idle window would be redrawn for each of them.
fn is_news(fresh: &MemoryReading, shown: &MemoryReading) -> bool {
    let steadied =
        |fresh: u64, shown: u64| if fresh.abs_diff(shown) <= shown / 100 { shown } else { fresh };
    *shown
        != MemoryReading {
            process_bytes: steadied(fresh.process_bytes, shown.process_bytes),
            system_available_bytes: steadied(
                fresh.system_available_bytes,
                shown.system_available_bytes,
            ),
            ceiling_bytes: steadied(fresh.ceiling_bytes, shown.ceiling_bytes),
            ..fresh.clone()
        }
}

/// The one path from the pool to the tray and the window, so that they always agree.
pub async fn publish(app: AppHandle, mut tray: Tray) {
    let pool = app.state::<Pool>();
    let (mut changes, mut readings, clicks) =
        (pool.changes(), pool.memory_readings(), tray.clicks());
    let mut overview = Overview::of(&app);
    emit(&app, OverviewChanged(overview.clone()));
    let mut shown = MemoryReading::default();
    changes.mark_changed();
    loop {
        tokio::select! {
            _ = changes.changed() => {
                let fresh = Overview::of(&app);
                if fresh != overview {
                    emit(&app, OverviewChanged(fresh.clone()));
                    overview = fresh;
                }
            }
            () = clicks.notified() => tray.forget_checks(),
            _ = readings.changed() => {
                let fresh = readings.borrow().clone();
                if is_news(&fresh, &shown) {
                    emit(&app, MemoryChanged(fresh.clone()));
                    shown = fresh;
                }
            }
        }
        let reading = readings.borrow().clone();
        if let Err(error) =
            tokio::task::block_in_place(|| tray.show(&overview, &reading, pool.activity()))
        {
            tracing::warn!("the tray was not updated: {error}");
        }
        tokio::time::sleep(PACE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reading_that_has_moved_reaches_the_window() {
        let shown = MemoryReading { ceiling_bytes: 1000, ..MemoryReading::default() };
        assert!(!is_news(&MemoryReading { ceiling_bytes: 992, ..shown.clone() }, &shown));
        assert!(is_news(&MemoryReading { ceiling_bytes: 980, ..shown.clone() }, &shown));
        assert!(is_news(&MemoryReading { reserved_bytes: 1, ..shown.clone() }, &shown));
    }
}
