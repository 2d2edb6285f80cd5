//! Commands of the Settings screen. Each applies at once.

use std::path::PathBuf;

use perch_api::{RequestRecord, Server};
use perch_pool::{
    Failure, HubSettings, PeerCheck, PeerSettings, Pool, ResourceSettings, ServerSettings,
};
use tauri::{AppHandle, State};

use crate::desktop::{self, login, shortcut};

/// Starts the notice that is dismissed once the settings are corrected.
pub const API_IS_OFF: &str = "The API is off:";

/// Asks for a folder if none is given.
#[tauri::command]
#[specta::specta]
pub async fn add_folder(
    app: AppHandle,
    pool: State<'_, Pool>,
    path: Option<PathBuf>,
) -> Result<(), Failure> {
    let path = match path {
        None => pick_folder(app, "Add a Folder of Models".into()).await?,
        given => given,
    };
    match path {
        Some(path) => pool.add_folder(path).await,
        None => Ok(()),
    }
}

#[tauri::command]
#[specta::specta]
pub async fn remove_folder(pool: State<'_, Pool>, path: PathBuf) -> Result<(), Failure> {
    pool.remove_folder(path).await
}

#[tauri::command]
#[specta::specta]
pub async fn pick_folder(app: AppHandle, title: String) -> Result<Option<PathBuf>, Failure> {
    let dialog = desktop::on_main_thread(&app, || {
        rfd::AsyncFileDialog::new().set_title(title).pick_folder()
    });
    Ok(dialog.await?.await.map(|folder| folder.path().to_owned()))
}

#[tauri::command]
#[specta::specta]
pub async fn save_hub_settings(pool: State<'_, Pool>, hub: HubSettings) -> Result<(), Failure> {
    pool.set_hub_settings(hub).await
}

#[tauri::command]
#[specta::specta]
pub async fn save_resource_settings(
    pool: State<'_, Pool>,
    resources: ResourceSettings,
) -> Result<(), Failure> {
    pool.set_resource_settings(resources).await
}

#[tauri::command]
#[specta::specta]
pub async fn save_server_settings(
    pool: State<'_, Pool>,
    server: State<'_, Server>,
    settings: ServerSettings,
) -> Result<(), Failure> {
    server.configure(settings).await?;
    pool.notifier().dismiss(|notice| notice.text.starts_with(API_IS_OFF));
    Ok(())
}

#[tauri::command]
#[specta::specta]
pub async fn save_peer_settings(pool: State<'_, Pool>, peers: PeerSettings) -> Result<(), Failure> {
    pool.set_peer_settings(peers).await
}

#[tauri::command]
#[specta::specta]
pub async fn check_peers(pool: State<'_, Pool>) -> Result<Vec<PeerCheck>, Failure> {
    Ok(pool.check_peers().await)
}

#[tauri::command]
#[specta::specta]
pub fn recent_requests(server: State<'_, Server>) -> Vec<RequestRecord> {
    server.requests()
}

#[tauri::command(async)]
#[specta::specta]
pub fn set_launch_at_login(pool: State<'_, Pool>, on: bool) -> Result<(), Failure> {
    login::set(on)?;
    pool.notifier().resolve(&login::TOPIC);
    pool.notifier().changed();
    Ok(())
}

/// An empty one turns it off.
#[tauri::command]
#[specta::specta]
pub async fn set_chat_shortcut(
    app: AppHandle,
    pool: State<'_, Pool>,
    keys: String,
) -> Result<(), Failure> {
    let wanted = keys.clone();
    desktop::on_main_thread(&app, move || shortcut::replace(&wanted)).await??;
    pool.notifier().resolve(&shortcut::TOPIC);
    pool.edit_settings(|settings| settings.chat_shortcut = Some(keys)).await
}
