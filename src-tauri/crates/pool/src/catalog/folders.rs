//! The folders that are searched for models, and watching them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notify::{EventKind, RecursiveMode, Watcher};
use serde::Serialize;
use tokio::sync::Notify;

use crate::error::blocking;
use crate::{Code, Pool, Result};

/// A copy or a download fires many events; they are taken together.
const SETTLE: Duration = Duration::from_millis(500);
/// For a folder that is missing, such as one on a disk that is not plugged in.
const RETRY: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Perch,
    Added,
    Hub,
    Flag,
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Folder {
    pub path: PathBuf,
    pub origin: Origin,
}

impl Pool {
    pub fn folders(&self) -> Vec<Folder> {
        let from = |origin| move |path: &PathBuf| Folder { path: path.clone(), origin };
        if !self.0.options.model_dirs.is_empty() {
            return self.0.options.model_dirs.iter().map(from(Origin::Flag)).collect();
        }
        let mut folders = vec![from(Origin::Perch)(&self.home().models())];
        folders.extend(self.0.settings.get().model_dirs.iter().map(from(Origin::Added)));
        folders.push(from(Origin::Hub)(&self.hub_cache()));
        folders
    }

    pub async fn add_folder(&self, path: PathBuf) -> Result<()> {
        let refusal = match () {
            _ if !self.0.options.model_dirs.is_empty() => {
                "Perch was started with --model-dir, so only those folders are listed."
            }
            _ if !path.is_dir() => "That is not a folder.",
            _ if path.to_str().is_none() => "The folder's name is not valid Unicode; rename it.",
            _ if self.folders().iter().any(|folder| folder.path == path) => return Ok(()),
            _ => {
                self.change_settings(|settings| settings.model_dirs.push(path)).await?;
                return self.rescan().await;
            }
        };
        Err(Code::InvalidRequest.because(refusal))
    }

    pub async fn remove_folder(&self, path: PathBuf) -> Result<()> {
        self.change_settings(move |settings| settings.model_dirs.retain(|dir| *dir != path))
            .await?;
        self.rescan().await
    }

    fn existing_folders(&self) -> Vec<PathBuf> {
        self.folders().into_iter().map(|folder| folder.path).filter(|path| path.is_dir()).collect()
    }

    pub(crate) async fn watch_folders(self) {
        let stirred = Arc::new(Notify::new());
        loop {
            let watched = self.existing_folders();
            let (paths, signal) = (watched.clone(), stirred.clone());
            let _watcher = blocking(move || watch(&paths, signal)).await;
            // Something may have changed before the watch began.
            stirred.notify_one();
            while self.existing_folders() == watched {
                if tokio::time::timeout(RETRY, stirred.notified()).await.is_ok() {
                    tokio::time::sleep(SETTLE).await;
                    if let Err(failure) = self.rescan().await {
                        tracing::warn!("the model folders were not scanned: {failure}");
                    }
                }
            }
        }
    }
}

fn watch(paths: &[PathBuf], stirred: Arc<Notify>) -> Option<notify::RecommendedWatcher> {
    let handler = move |event: notify::Result<notify::Event>| {
        // A scan opens files, and must not set off the next one.
        if !event.is_ok_and(|event| matches!(event.kind, EventKind::Access(_))) {
            stirred.notify_one();
        }
    };
    let warn = |path: &Path, error| tracing::warn!("{} is not watched: {error}", path.display());
    let mut watcher = notify::recommended_watcher(handler)
        .map_err(|error| tracing::warn!("the model folders are not watched: {error}"))
        .ok()?;
    for path in paths {
        watcher.watch(path, RecursiveMode::Recursive).unwrap_or_else(|error| warn(path, error));
    }
    Some(watcher)
}
