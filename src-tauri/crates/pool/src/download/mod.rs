//! Downloads a model into the Hugging Face cache's own layout, so that other tools share it.

mod browse;
mod hub;
mod repo_id;
mod starter;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use perch_checkpoint::{read_config, read_processor_config};
use perch_models::check_config;
use serde::Serialize;
use tokio::sync::Notify;

pub use browse::{HubHit, Preview};
pub use starter::Starter;

use self::hub::{Hub, RemoteFile};
use self::repo_id::repo_id;
use crate::error::sentence;
use crate::home::variable;
use crate::{Code, Failure, Pool, Result};

const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Download {
    pub repo: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

pub(crate) struct Running {
    progress: Download,
    reported: Instant,
    cancel: Arc<Notify>,
}

/// Clears the pool's download, however it ends.
struct Turn<'a>(&'a Pool);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.0.download.lock().take();
        self.0.changed();
    }
}

fn failed(message: impl Into<String>) -> Failure {
    Code::DownloadFailed.because(message)
}

fn unwritable(error: std::io::Error) -> Failure {
    failed(format!("The download cannot be saved: {error}."))
}

impl Pool {
    pub(crate) fn hub_cache(&self) -> PathBuf {
        let named = variable("HF_HUB_CACHE").map(PathBuf::from);
        let set = || self.hub_settings().cache_dir.map(PathBuf::from);
        named
            .or_else(|| set().filter(|_| variable("HF_HOME").is_none()))
            .unwrap_or_else(|| self.hub_home().join("hub"))
    }

    fn hub_home(&self) -> PathBuf {
        let caches = || {
            variable("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(dirs::home_dir()?.join(".cache")))
        };
        let usual = || caches().unwrap_or_else(|| self.home().dir().to_owned()).join("huggingface");
        variable("HF_HOME").map_or_else(usual, PathBuf::from)
    }

    pub fn download_progress(&self) -> Option<Download> {
        self.0.download.lock().as_ref().map(|running| running.progress.clone())
    }

    /// What has arrived is kept, and the next download goes on from there.
    pub fn cancel_download(&self) {
        self.0.download.lock().as_ref().inspect(|running| running.cancel.notify_one());
    }

    /// Gives the model's id. One download runs at a time.
    pub async fn download(&self, repo: &str) -> Result<String> {
        let repo = &repo_id(repo)?;
        let cancel = Arc::new(Notify::new());
        {
            let mut current = self.0.download.lock();
            if let Some(running) = &*current {
                return Err(failed(format!("{} is still downloading.", running.progress.repo)));
            }
            let progress = Download { repo: repo.into(), done_bytes: 0, total_bytes: 0 };
            *current = Some(Running { progress, reported: Instant::now(), cancel: cancel.clone() });
        }
        let _turn = Turn(self);
        self.changed();
        tokio::select! {
            outcome = self.fetch(repo) => outcome?,
            () = cancel.notified() => return Err(Code::Cancelled.because("The download was cancelled.")),
        }
        tracing::info!("downloaded {repo}");
        self.rescan().await?;
        Ok(self.find(&repo.replace('/', "--")).await?.id.clone())
    }

    fn hub(&self, repo: &str) -> Result<Hub> {
        let settings = self.hub_settings();
        let saved_token = || std::fs::read_to_string(self.hub_home().join("token")).ok();
        let token = variable("HF_TOKEN").or(settings.token).or_else(saved_token);
        let cache = self.0.options.model_dirs.first().cloned().unwrap_or_else(|| self.hub_cache());
        Hub::new(repo, variable("HF_ENDPOINT").or(settings.endpoint), token, &cache)
    }

    async fn fetch(&self, repo: &str) -> Result<()> {
        let hub = self.hub(repo)?;
        let (commit, files) = hub.list().await?;
        if let Some(problem) = transfer::lack_of_space(&hub, &files) {
            return Err(failed(problem).about(repo));
        }
        let total_bytes = transfer::total_bytes(&files);
        let mut done_bytes = 0;
        let mut fetch = async |file: &RemoteFile| {
            transfer::fetch(&hub, file, &|bytes| self.report(done_bytes + bytes, total_bytes))
                .await?;
            done_bytes += file.size;
            Ok::<_, Failure>(())
        };

        let (weights, small): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_weights());
        for file in &small {
            fetch(file).await?;
        }
        check_supported(&hub, &small).map_err(|failure| failure.about(repo))?;
        for file in weights {
            fetch(file).await?;
        }
        // Only now does it become a model, so nobody sees half of one.
        link(&hub, &files.iter().collect::<Vec<_>>(), &hub.cache.pointer_path(&commit), true)
            .map_err(unwritable)?;
        hub.cache.create_ref(&commit).map_err(unwritable)
    }

    fn report(&self, done_bytes: u64, total_bytes: u64) {
        let Some(running) = &mut *self.0.download.lock() else { return };
        let is_first = running.progress.total_bytes == 0;
        (running.progress.done_bytes, running.progress.total_bytes) = (done_bytes, total_bytes);
        if is_first || running.reported.elapsed() >= REPORT_EVERY {
            running.reported = Instant::now();
            self.changed();
        }
    }
}

fn check_supported(hub: &Hub, configs: &[&RemoteFile]) -> Result<()> {
    let dir = tempfile::tempdir().map_err(unwritable)?;
    link(hub, configs, dir.path(), false).map_err(unwritable)?;
    let spec = read_config(dir.path())
        .and_then(|config| check_config(&config, || read_processor_config(dir.path())));
    spec.map_err(|cause| failed(sentence(cause)))
}

/// `config.json` comes last, because it is what makes a folder a model.
fn link(hub: &Hub, files: &[&RemoteFile], dir: &Path, is_snapshot: bool) -> std::io::Result<()> {
    let (config, rest): (Vec<&RemoteFile>, Vec<_>) =
        files.iter().partition(|file| file.path == "config.json");
    for file in rest.into_iter().chain(config) {
        let path = dir.join(&file.path);
        // Relative, so that the cache can be moved.
        let up = "../".repeat(1 + file.path.split('/').count());
        let target = match is_snapshot {
            true => PathBuf::from(format!("{up}blobs/{}", file.blob)),
            false => std::path::absolute(hub.cache.blob_path(&file.blob))?,
        };
        if std::fs::read_link(&path).is_ok_and(|existing| existing == target) {
            continue;
        }
        std::fs::create_dir_all(path.parent().unwrap_or(dir))?;
        if path.symlink_metadata().is_ok() {
            std::fs::remove_file(&path)?;
        }
        std::os::unix::fs::symlink(target, path)?;
    }
    Ok(())
}
