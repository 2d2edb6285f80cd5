//! Commands about the models that are here, and those that could be.

use std::collections::BTreeMap;

use perch_pool::{
    Code, Failure, Fit, HubHit, Imported, Kind, ModelSettings, OtherApps, Pool, Preview, blocking,
};
use serde_json::{Map, json};
use tauri::State;

use crate::desktop;

const KIND_FIELD: &str = "model_type_override";

#[tauri::command(async)]
#[specta::specta]
pub fn fits(pool: State<'_, Pool>) -> BTreeMap<String, Fit> {
    pool.fits()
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
    let (mut patch, shown) = (settings.fields(), pool.model_settings(&id).await?.fields());
    // Only what was edited, so that another process's changes stay.
    patch.retain(|field, value| field != KIND_FIELD && shown[field] != *value);
    pool.patch_model_settings(&id, patch).await.map(drop)
}

/// Makes it if there is none. Without `settings`, it changes nothing in one that there is.
#[tauri::command]
#[specta::specta]
pub async fn save_profile(
    pool: State<'_, Pool>,
    id: String,
    name: String,
    settings: Option<ModelSettings>,
) -> Result<(), Failure> {
    pool.patch_profile(&id, name, settings.map(|settings| settings.fields()).unwrap_or_default())
        .await
        .map(drop)
}

#[tauri::command]
#[specta::specta]
pub async fn delete_profile(
    pool: State<'_, Pool>,
    id: String,
    name: String,
) -> Result<(), Failure> {
    pool.delete_profile(&format!("{id}:{name}")).await
}

#[tauri::command]
#[specta::specta]
pub async fn reveal_model(pool: State<'_, Pool>, id: String) -> Result<(), Failure> {
    let path = pool.model(&id).await?.path;
    blocking(move || opener::reveal(path).map_err(desktop::failed("The folder was not shown")))
        .await?
}

/// Its settings stay, in case it is put back.
#[tauri::command]
#[specta::specta]
pub async fn trash_model(pool: State<'_, Pool>, id: String) -> Result<(), Failure> {
    let files = pool.model_files(&id).await?;
    pool.unload(&id).await?;
    let moved = blocking(move || perch_catalog::move_to_trash(&files)).await?;
    moved.map_err(desktop::failed("It was not moved to the Trash"))?;
    pool.rescan().await
}

#[tauri::command]
#[specta::specta]
pub async fn search_hub(
    pool: State<'_, Pool>,
    text: String,
    only_mlx: bool,
) -> Result<Vec<HubHit>, Failure> {
    Ok(pool.hub().search_hub(&text, only_mlx).await?)
}

#[tauri::command]
#[specta::specta]
pub async fn preview_model(pool: State<'_, Pool>, repo: String) -> Result<Preview, Failure> {
    pool.preview(&repo).await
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
    pool.hub().cancel_download();
}

#[tauri::command]
#[specta::specta]
pub async fn other_apps(pool: State<'_, Pool>) -> Result<OtherApps, Failure> {
    let pool = pool.inner().clone();
    blocking(move || pool.catalog().other_apps()).await
}

#[tauri::command]
#[specta::specta]
pub async fn import_omlx_settings(pool: State<'_, Pool>) -> Result<Imported, Failure> {
    pool.import_omlx_settings().await
}

#[tauri::command]
#[specta::specta]
pub async fn discard_download(pool: State<'_, Pool>, repo: String) -> Result<(), Failure> {
    pool.discard_download(repo).await
}

/// Replaces those of a model's files that differ from the Hub's. Gives its id.
#[tauri::command]
#[specta::specta]
pub async fn download_again(pool: State<'_, Pool>, id: String) -> Result<String, Failure> {
    pool.download_again(&id).await
}
