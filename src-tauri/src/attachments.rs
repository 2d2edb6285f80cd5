//! The window's commands on attached images and files.

use perch_chat::Chats;
use perch_history::{Attachment, FileChoice, FileInfo};
use perch_pool::{Failure, FileCost, ImageFile, Pool, decode_base64};
use tauri::State;
use tauri::ipc::Channel;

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

#[tauri::command]
#[specta::specta]
pub async fn file_info(chats: State<'_, Chats>, id: u32) -> Result<FileInfo, Failure> {
    Ok(chats.stored(move |history| history.file(id)).await?.info)
}

#[tauri::command]
#[specta::specta]
pub async fn file_cost(
    chats: State<'_, Chats>,
    model: String,
    id: u32,
) -> Result<FileCost, Failure> {
    chats.file_cost(&model, id).await
}

#[tauri::command]
#[specta::specta]
pub async fn choose_of_file(
    chats: State<'_, Chats>,
    id: u32,
    choice: FileChoice,
) -> Result<FileInfo, Failure> {
    chats.choose_of_file(id, choice).await
}

/// `progress` is told the percentage that is done.
#[tauri::command]
#[specta::specta]
pub async fn transcribe_file(
    chats: State<'_, Chats>,
    id: u32,
    progress: Channel<u8>,
) -> Result<FileInfo, Failure> {
    chats.transcribe(id, |share| drop(progress.send((100.0 * share) as u8))).await
}

/// Deletes a file that was attached and not sent.
#[tauri::command]
#[specta::specta]
pub async fn release_file(chats: State<'_, Chats>, id: u32) -> Result<(), Failure> {
    chats.discard_file(id).await
}
