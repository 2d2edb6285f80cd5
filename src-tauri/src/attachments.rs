//! The chat's images. Their bytes go into the history, and the window holds ids and thumbnails.

use std::path::PathBuf;

use perch_history::Attachment;
use perch_pool::{Failure, ImageFile, Pool, blocking, decode_base64};
use tauri::{AppHandle, Manager, State};

use crate::events::{FilesDropped, emit};
use crate::history::Chats;

/// Sharp on a Retina screen at the size that the chat shows.
const THUMBNAIL_SIDE: u32 = 480;

pub async fn image(chats: &Chats, id: u32) -> Result<ImageFile, Failure> {
    let bytes = chats.with(move |history| history.image(id)).await?;
    Ok(ImageFile::new(bytes)?)
}

async fn attach(
    app: &AppHandle,
    name: String,
    read: impl FnOnce() -> Result<ImageFile, Failure> + Send + 'static,
) -> Result<Attachment, Failure> {
    let named = |failure: Failure| failure.about(&name);
    let file = blocking(read).await?.map_err(named)?;
    let thumbnail =
        app.state::<Pool>().thumbnail(file.clone(), THUMBNAIL_SIDE).await.map_err(named)?;
    let size = file.size();
    let attachment = Attachment { id: 0, name, width: size.width, height: size.height, thumbnail };
    app.state::<Chats>().with(move |history| history.add_image(attachment, file.bytes())).await
}

/// Every path ends as an attachment or as a problem.
pub async fn attach_dropped(app: AppHandle, paths: Vec<PathBuf>) {
    let mut dropped = FilesDropped::default();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        match attach(&app, name, move || Ok(ImageFile::read(&path)?)).await {
            Ok(attachment) => dropped.attachments.push(attachment),
            Err(failure) => dropped.problems.push(failure.message),
        }
    }
    emit(&app, dropped);
}

#[tauri::command]
#[specta::specta]
pub async fn attach_image(
    app: AppHandle,
    name: String,
    base64: String,
) -> Result<Attachment, Failure> {
    attach(&app, name, move || Ok(ImageFile::new(decode_base64(&base64)?)?)).await
}

#[tauri::command]
#[specta::specta]
pub async fn release_attachments(chats: State<'_, Chats>, ids: Vec<u32>) -> Result<(), Failure> {
    chats.with(move |history| ids.into_iter().try_for_each(|id| history.discard_image(id))).await
}

#[tauri::command]
#[specta::specta]
pub async fn image_tokens(
    pool: State<'_, Pool>,
    chats: State<'_, Chats>,
    model: String,
    id: u32,
) -> Result<usize, Failure> {
    pool.image_tokens(&model, image(&chats, id).await?).await
}
