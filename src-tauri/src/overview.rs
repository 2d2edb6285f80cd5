//! All that the tray and the window show, apart from memory and chats.

use perch_api::Server;
use perch_pool::{
    Decision, Download, Folder, HubOverrides, HubSettings, Loan, ModelInfo, Notice, PeerSettings,
    Pool, ResourceSettings, ServerSettings, Starter,
};
use serde::Serialize;
use specta::Type;
use tauri::{AppHandle, Manager};

use crate::desktop::login;

#[derive(Clone, PartialEq, Serialize, Type)]
pub struct Overview {
    pub models: Vec<ModelInfo>,
    folders: Vec<Folder>,
    notices: Vec<Notice>,
    pub download: Option<Download>,
    pub unfinished_downloads: Vec<Download>,
    starters: Vec<Starter>,
    speech_starter: Starter,
    hub: HubSettings,
    hub_overrides: HubOverrides,
    resources: ResourceSettings,
    resource_flags: ResourceSettings,
    server: ServerSettings,
    peers: PeerSettings,
    peer_flags: PeerSettings,
    pub loans: Vec<Loan>,
    decisions: Vec<Decision>,
    /// Set while the pinned models leave no memory for any request.
    pin_warning: Option<String>,
    pub api_address: Option<String>,
    pub launches_at_login: bool,
    chat_shortcut: String,
    is_mac: bool,
}

impl Overview {
    pub fn of(app: &AppHandle) -> Self {
        let pool = app.state::<Pool>();
        let settings = pool.settings();
        Self {
            models: pool.models(),
            folders: pool.catalog().folders(),
            notices: pool.notifier().notices(),
            download: pool.hub().download_progress(),
            unfinished_downloads: pool.hub().unfinished(),
            hub_overrides: pool.hub().overrides(),
            starters: pool.starters(),
            speech_starter: pool.speech_starter(),
            hub: settings.hub.clone(),
            resources: settings.resources,
            decisions: pool.notifier().decisions(),
            pin_warning: pool.pin_warning(),
            resource_flags: pool.resource_flags(),
            server: app.state::<Server>().settings(),
            peers: settings.peers.clone(),
            peer_flags: pool.peer_flags().clone(),
            loans: pool.loans(),
            api_address: api_address(app),
            launches_at_login: login::is_enabled(),
            chat_shortcut: settings.chat_shortcut().into(),
            is_mac: cfg!(target_os = "macos"),
        }
    }
}

pub fn api_address(app: &AppHandle) -> Option<String> {
    app.state::<Server>().url().map(|url| format!("{url}/v1"))
}
