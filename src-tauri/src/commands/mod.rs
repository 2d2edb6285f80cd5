//! The window's commands, each a call on the pool, the server or the desktop.

pub mod connect;
pub mod models;
pub mod settings;

use perch_pool::{CacheKind, Code, Failure, MemoryReading, Pool, Sample};
use tauri::{AppHandle, State, Url};

use crate::desktop;
use crate::overview::Overview;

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
pub fn memory_history(pool: State<'_, Pool>) -> Vec<Sample> {
    pool.memory_history()
}

/// All of them, if no kind is named.
#[tauri::command]
#[specta::specta]
pub async fn clear_caches(pool: State<'_, Pool>, kind: Option<CacheKind>) -> Result<(), Failure> {
    match kind {
        Some(kind) => pool.clear_cache(kind).await,
        None => pool.clear_caches().await,
    }
}

#[tauri::command]
#[specta::specta]
pub fn dismiss_notice(pool: State<'_, Pool>, id: u32) {
    pool.notifier().dismiss(|notice| notice.id == id);
}

/// In the user's browser. A model may have written it, so it must be a web address.
#[tauri::command(async)]
#[specta::specta]
pub fn open_link(address: String) -> Result<(), Failure> {
    let url = Url::parse(&address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| Code::InvalidRequest.because("Only web addresses are opened."))?;
    opener::open_browser(url.as_str()).map_err(desktop::failed("The browser did not open"))
}

#[tauri::command(async)]
#[specta::specta]
pub fn copy_text(text: String) -> Result<(), Failure> {
    desktop::copy(text)
}
