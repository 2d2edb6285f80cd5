//! Files on their way into a chat. One that is dropped on Linux comes as a path. One that the
//! webview holds comes in pieces, since it may be larger than the memory that is free.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use parking_lot::Mutex;
use perch_chat::{Attached, Chats};
use perch_pool::{AttachedFile, Code, Failure, decode_base64_file};
use tauri::{AppHandle, Manager, State};
use tempfile::NamedTempFile;

use crate::events::{DroppedFile, FilesDropped, emit};

enum Source {
    Dropped(PathBuf),
    Uploaded(NamedTempFile),
}

/// Files that the window has not attached yet, with the last number given out. The window names
/// them by number, so it can have no other file read.
#[derive(Default)]
pub struct Incoming(Mutex<(u32, HashMap<u32, Source>)>);

impl Incoming {
    fn add(&self, source: Source) -> u32 {
        let (last, waiting) = &mut *self.0.lock();
        *last += 1;
        waiting.insert(*last, source);
        *last
    }

    fn take(&self, number: u32) -> Result<Source, Failure> {
        self.0.lock().1.remove(&number).ok_or_else(gone)
    }
}

fn gone() -> Failure {
    Code::InvalidRequest.because("Drop the file again.")
}

pub fn announce_dropped(app: &AppHandle, paths: &[PathBuf]) {
    let file = |path: &PathBuf| DroppedFile {
        number: app.state::<Incoming>().add(Source::Dropped(path.clone())),
        name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
    };
    emit(app, FilesDropped(paths.iter().map(file).collect()));
}

/// Adds to the file that has this number, or begins one. Gives the number for the next call.
#[tauri::command(async)]
#[specta::specta]
pub fn upload_piece(
    incoming: State<'_, Incoming>,
    number: Option<u32>,
    base64: String,
) -> Result<u32, Failure> {
    let mut file = match number.map(|number| incoming.take(number)).transpose()? {
        None => AttachedFile::temporary()?,
        Some(Source::Uploaded(file)) => file,
        Some(Source::Dropped(_)) => return Err(gone()),
    };
    file.write_all(&decode_base64_file(&base64)?).map_err(AttachedFile::unsaved)?;
    Ok(incoming.add(Source::Uploaded(file)))
}

#[tauri::command]
#[specta::specta]
pub async fn attach_incoming(
    chats: State<'_, Chats>,
    incoming: State<'_, Incoming>,
    chat: u32,
    number: u32,
    name: String,
) -> Result<Attached, Failure> {
    match incoming.take(number)? {
        Source::Dropped(path) => chats.attach_path(chat, name, path).await,
        Source::Uploaded(file) => chats.attach_path(chat, name, file.path().into()).await,
    }
}
