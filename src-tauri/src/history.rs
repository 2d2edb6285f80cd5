//! The window's commands on stored chats.

use std::sync::Arc;

use parking_lot::Mutex;
use perch_history::{Chat, ChatEntry, History, NewMessage};
use perch_pool::{Code, Failure, Pool, blocking};
use serde::Deserialize;
use tauri::{AppHandle, State};

use crate::desktop;

pub struct Chats(Arc<Mutex<History>>);

impl Chats {
    /// The chat works even if its file does not.
    pub fn open(pool: &Pool) -> perch_history::Result<Self> {
        let history = match History::open(&pool.home().dir().join("chats.sqlite")) {
            Ok((history, None)) => history,
            Ok((history, Some(aside))) => {
                pool.notifier().post(format!(
                    "The chat history is damaged. It was set aside as {}.",
                    aside.display()
                ));
                history
            }
            Err(error) => {
                pool.notifier()
                    .post(format!("{error} It is left as it is, and new chats will not be kept."));
                History::in_memory()?
            }
        };
        Ok(Self(Arc::new(Mutex::new(history))))
    }

    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut History) -> perch_history::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let history = self.0.clone();
        blocking(move || work(&mut history.lock()))
            .await?
            .map_err(|error| Code::StorageError.because(error.to_string()))
    }
}

#[derive(Clone, Copy, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    Markdown,
    Json,
}

#[tauri::command]
#[specta::specta]
pub async fn list_chats(chats: State<'_, Chats>, query: String) -> Result<Vec<ChatEntry>, Failure> {
    chats.with(move |history| history.list(&query)).await
}

#[tauri::command]
#[specta::specta]
pub async fn open_chat(chats: State<'_, Chats>, id: u32) -> Result<Chat, Failure> {
    chats.with(move |history| history.chat(id)).await
}

/// Gives the chat's id.
#[tauri::command]
#[specta::specta]
pub async fn put_message(chats: State<'_, Chats>, message: NewMessage) -> Result<u32, Failure> {
    chats.with(move |history| history.put_message(&message)).await
}

#[tauri::command]
#[specta::specta]
pub async fn rename_chat(chats: State<'_, Chats>, id: u32, title: String) -> Result<(), Failure> {
    chats.with(move |history| history.rename(id, &title)).await
}

#[tauri::command]
#[specta::specta]
pub async fn set_system_prompt(
    chats: State<'_, Chats>,
    id: u32,
    text: String,
) -> Result<(), Failure> {
    chats.with(move |history| history.set_system_prompt(id, &text)).await
}

#[tauri::command]
#[specta::specta]
pub async fn delete_chat(chats: State<'_, Chats>, id: u32) -> Result<(), Failure> {
    chats.with(move |history| history.delete(id)).await
}

/// Asks where to save it.
#[tauri::command]
#[specta::specta]
pub async fn export_chat(
    app: AppHandle,
    chats: State<'_, Chats>,
    id: u32,
    format: ExportFormat,
) -> Result<(), Failure> {
    let export = move |history: &mut History| match format {
        ExportFormat::Markdown => Ok((history.chat(id)?.title, "md", history.markdown(id)?)),
        ExportFormat::Json => Ok((history.chat(id)?.title, "json", history.json(id)?)),
    };
    let (title, extension, text) = chats.with(export).await?;
    let stem = title.replace(|letter: char| !letter.is_alphanumeric(), " ");
    let name = format!(
        "{:.60}.{extension}",
        Some(stem.trim()).filter(|stem| !stem.is_empty()).unwrap_or("Chat")
    );
    let dialog =
        || rfd::AsyncFileDialog::new().set_title("Export Chat").set_file_name(name).save_file();
    let Some(file) = desktop::on_main_thread(&app, dialog).await?.await else { return Ok(()) };
    tokio::fs::write(file.path(), text).await.map_err(desktop::failed("The chat was not exported"))
}
