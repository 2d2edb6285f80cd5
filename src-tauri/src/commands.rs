//! The window's commands, each a call on the pool.

use std::path::PathBuf;

use perch_pool::{
    Code, Failure, HubSettings, Kind, MemoryReading, ModelSettings, Pool, ResourceSettings,
};
use serde_json::{Map, json};
use tauri::{AppHandle, State};

use crate::events::Overview;

const KIND_FIELD: &str = "model_type_override";

#[tauri::command(async)]
#[specta::specta]
pub fn overview(app: AppHandle) -> Overview {
    Overview::of(&app)
}

#[tauri::command]
#[specta::specta]
pub fn memory(pool: State<'_, Pool>) -> MemoryReading {
    pool.memory_readings().borrow().clone()
}

#[tauri::command]
#[specta::specta]
pub async fn set_model_on(pool: State<'_, Pool>, id: String, on: bool) -> Result<(), Failure> {
    match if on { pool.load(&id).await } else { pool.unload(&id).await } {
        // The user turned it off again.
        Err(failure) if failure.code == Code::Cancelled => Ok(()),
        outcome => outcome,
    }
}

#[tauri::command]
#[specta::specta]
pub async fn treat_as(
    pool: State<'_, Pool>,
    id: String,
    kind: Option<Kind>,
) -> Result<(), Failure> {
    pool.patch_model_settings(&id, Map::from_iter([(KIND_FIELD.into(), json!(kind))]))
        .await
        .map(drop)
}

/// The kind has its own control, and is left as it is.
#[tauri::command]
#[specta::specta]
pub async fn save_model_settings(
    pool: State<'_, Pool>,
    id: String,
    settings: ModelSettings,
) -> Result<(), Failure> {
    let mut patch = settings.fields();
    patch.remove(KIND_FIELD);
    pool.patch_model_settings(&id, patch).await.map(drop)
}

#[tauri::command]
#[specta::specta]
pub async fn add_folder(app: AppHandle, pool: State<'_, Pool>) -> Result<(), Failure> {
    let (opened, dialog) = tokio::sync::oneshot::channel();
    // AppKit and GTK both want a dialog opened on the main thread.
    let open =
        move || {
            drop(opened.send(
                rfd::AsyncFileDialog::new().set_title("Add a Folder of Models").pick_folder(),
            ))
        };
    let unopened = |cause: String| {
        Code::InvalidRequest.because(format!("The folder dialog did not open: {cause}."))
    };
    app.run_on_main_thread(open).map_err(|error| unopened(error.to_string()))?;
    match dialog.await.map_err(|error| unopened(error.to_string()))?.await {
        Some(folder) => pool.add_folder(folder.path().to_owned()).await,
        None => Ok(()),
    }
}

#[tauri::command]
#[specta::specta]
pub async fn remove_folder(pool: State<'_, Pool>, path: PathBuf) -> Result<(), Failure> {
    pool.remove_folder(path).await
}

/// Gives the new model's id.
#[tauri::command]
#[specta::specta]
pub async fn download(pool: State<'_, Pool>, repo: String) -> Result<String, Failure> {
    pool.download(&repo).await
}

#[tauri::command]
#[specta::specta]
pub fn cancel_download(pool: State<'_, Pool>) {
    pool.cancel_download();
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
pub async fn clear_caches(pool: State<'_, Pool>) -> Result<(), Failure> {
    pool.clear_caches().await
}

#[tauri::command]
#[specta::specta]
pub fn dismiss_notice(pool: State<'_, Pool>, id: u32) {
    pool.dismiss_notice(id);
}
