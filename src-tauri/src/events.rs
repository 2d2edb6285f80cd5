//! What the back end tells the window and the tray, unasked.

use std::time::Duration;

use perch_api::Server;
use perch_pool::{
    Decision, Download, Folder, HubSettings, MemoryReading, ModelInfo, Notice, Pool,
    ResourceSettings, Starter,
};
use serde::Serialize;
use specta::Type;
use tauri::{AppHandle, Manager};
use tauri_specta::Event;

use crate::attachments::Attachment;
use crate::tray::Tray;

/// Changes that come faster than this are published together.
const PACE: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Serialize, Type)]
pub struct Overview {
    pub models: Vec<ModelInfo>,
    folders: Vec<Folder>,
    notices: Vec<Notice>,
    download: Option<Download>,
    starter: Starter,
    hub: HubSettings,
    resources: ResourceSettings,
    decisions: Vec<Decision>,
    api_address: Option<String>,
}

impl Overview {
    pub fn of(app: &AppHandle) -> Self {
        let pool = app.state::<Pool>();
        Self {
            models: pool.models(),
            folders: pool.folders(),
            notices: pool.notices(),
            download: pool.download_progress(),
            starter: pool.starter(),
            hub: pool.hub_settings(),
            resources: pool.resource_settings(),
            decisions: pool.decisions(),
            api_address: app.try_state::<Server>().map(|server| format!("{}/v1", server.url)),
        }
    }
}

#[derive(Clone, Serialize, Type, Event)]
pub struct OverviewChanged(Overview);

#[derive(Clone, Serialize, Type, Event)]
pub struct MemoryChanged(MemoryReading);

#[derive(Clone, Serialize, Type, Event)]
pub struct ChatRequested;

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

/// The one path from the pool to the tray and the window, so that they always agree.
pub async fn publish(app: AppHandle, mut tray: Tray) {
    let pool = app.state::<Pool>();
    let (mut changes, mut readings, clicks) =
        (pool.changes(), pool.memory_readings(), tray.clicks());
    let mut published = None;
    changes.mark_changed();
    loop {
        let drawn = tokio::select! {
            _ = changes.changed() => {
                let overview = Overview::of(&app);
                if published.as_ref() == Some(&overview) {
                    continue;
                }
                emit(&app, OverviewChanged(overview.clone()));
                tray.show_models(&published.insert(overview).models)
            }
            () = clicks.notified() => tray.show_models(&pool.models()),
            _ = readings.changed() => {
                let reading = readings.borrow().clone();
                emit(&app, MemoryChanged(reading.clone()));
                tray.show_memory(&reading)
            }
        };
        if let Err(error) = drawn {
            tracing::warn!("the tray was not updated: {error}");
        }
        tokio::time::sleep(PACE).await;
    }
}
