//! The window's commands on images.

use std::collections::HashMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use perch_chat::Chats;
use perch_history::Attachment;
use perch_pool::{Code, Failure, ImageFile, Pool, decode_base64};
use tauri::{AppHandle, Manager, State};

use crate::events::{DroppedFile, FilesDropped, emit};

/// Dropped files that the window has not asked for yet, with the last number given out. The window
/// names them by number, so it can have no other file read.
#[derive(Default)]
pub struct Dropped(Mutex<(u32, HashMap<u32, PathBuf>)>);

pub fn announce_dropped(app: &AppHandle, paths: &[PathBuf]) {
    let dropped = app.state::<Dropped>();
    let file = |path: &PathBuf| {
        let (last, waiting) = &mut *dropped.0.lock();
        *last += 1;
        waiting.insert(*last, path.clone());
        DroppedFile { number: *last, name: name_of(path) }
    };
    emit(app, FilesDropped(paths.iter().map(file).collect()));
}

fn name_of(path: &std::path::Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[tauri::command]
#[specta::specta]
pub async fn attach_dropped(
    chats: State<'_, Chats>,
    dropped: State<'_, Dropped>,
    chat: u32,
    number: u32,
) -> Result<Attachment, Failure> {
    let path = dropped.0.lock().1.remove(&number);
    let path = path.ok_or_else(|| Code::InvalidRequest.because("Drop the file again."))?;
    chats.attach(chat, name_of(&path), move || Ok(ImageFile::read(&path)?)).await
}

#[tauri::command]
#[specta::specta]
pub async fn attach_image(
    chats: State<'_, Chats>,
    chat: u32,
    name: String,
    base64: String,
) -> Result<Attachment, Failure> {
    chats.attach(chat, name, move || Ok(ImageFile::new(decode_base64(&base64)?)?)).await
}

#[tauri::command]
#[specta::specta]
pub async fn attachment(chats: State<'_, Chats>, id: u32) -> Result<Attachment, Failure> {
    chats.stored(move |history| history.attachment(id)).await
}

/// Deletes an image that was attached and not sent.
#[tauri::command]
#[specta::specta]
pub async fn release_attachment(chats: State<'_, Chats>, id: u32) -> Result<(), Failure> {
    chats.stored(move |history| history.discard_image(id)).await
}

#[tauri::command]
#[specta::specta]
pub async fn image_tokens(
    pool: State<'_, Pool>,
    chats: State<'_, Chats>,
    model: String,
    id: u32,
) -> Result<usize, Failure> {
    pool.image_tokens(&model, chats.image(id).await?).await
}
