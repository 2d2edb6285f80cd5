//! The chat's images. Their bytes stay here, and the window holds ids and thumbnails.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use perch_pool::{Code, Failure, ImageFile, Pool, blocking, decode_base64};
use serde::Serialize;
use tauri::{AppHandle, Manager, State};

use crate::events::{FilesDropped, emit};

/// Sharp on a Retina screen at the size that the chat shows.
const THUMBNAIL_SIDE: u32 = 480;

#[derive(Clone, Serialize, specta::Type)]
pub struct Attachment {
    id: u32,
    name: String,
    width: u32,
    height: u32,
    /// A data URL.
    thumbnail: String,
}

#[derive(Default)]
pub struct Attachments {
    files: Mutex<HashMap<u32, ImageFile>>,
    next_id: AtomicU32,
}

impl Attachments {
    pub fn get(&self, id: u32) -> Result<ImageFile, Failure> {
        let file = self.files.lock().get(&id).cloned();
        file.ok_or_else(|| {
            Code::InvalidImage.because("An image of this chat is no longer here. Add it again.")
        })
    }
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
    let (attachments, size) = (app.state::<Attachments>(), file.size());
    let id = attachments.next_id.fetch_add(1, Ordering::Relaxed);
    attachments.files.lock().insert(id, file);
    Ok(Attachment { id, name, width: size.width, height: size.height, thumbnail })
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
pub fn release_attachments(attachments: State<'_, Attachments>, ids: Vec<u32>) {
    attachments.files.lock().retain(|id, _| !ids.contains(id));
}
