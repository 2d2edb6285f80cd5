//! Finds models on a Hugging Face endpoint, and downloads them into the Hugging Face cache's own
//! layout, so that other tools share them.

mod browse;
mod overrides;
mod repo_id;
mod repository;
mod starter;
mod transfer;
mod unfinished;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use perch_checkpoint::{read_config, read_processor_config, sentence};
use perch_models::check_config;
use perch_settings::{Home, Settings, Store};
use serde::Serialize;
use tokio::sync::{Notify, watch};

pub use browse::{HubHit, RepoPreview};
pub use overrides::{HubOverride, HubOverrides};
pub use repo_id::without_hub_host;
pub use starter::{Starter, starters};

use self::repo_id::repo_id;
use self::repository::{RemoteFile, Repository};
use self::unfinished::RepoFolder;

const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Each is a sentence for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
    #[error("The download was cancelled.")]
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Download {
    pub repo: String,
    pub done_bytes: u64,
    /// 0 while it is not known.
    pub total_bytes: u64,
}

struct Running {
    progress: Download,
    reported: Instant,
    cancel: Arc<Notify>,
}

pub struct Hub {
    home: Home,
    settings: Arc<Store<Settings>>,
    /// Takes the place of the Hugging Face cache.
    destination: Option<PathBuf>,
    running: Mutex<Option<Running>>,
    /// As of the last look at the cache.
    unfinished: Mutex<Vec<Download>>,
    changes: watch::Sender<()>,
}

/// Clears the running download, however it ends.
struct ClearOnDrop<'a>(&'a Hub);

impl Drop for ClearOnDrop<'_> {
    fn drop(&mut self) {
        self.0.find_unfinished();
        self.0.running.lock().take();
        self.0.changes.send_replace(());
    }
}

fn failed(message: impl Into<String>) -> Error {
    Error::Failed(message.into())
}

fn unwritable(error: std::io::Error) -> Error {
    failed(format!("The download cannot be saved: {error}."))
}

impl Hub {
    /// `changes` fires as a download moves on.
    pub fn new(
        home: &Home,
        settings: Arc<Store<Settings>>,
        destination: Option<PathBuf>,
        changes: watch::Sender<()>,
    ) -> Self {
        let (running, unfinished) = Default::default();
        Self { home: home.clone(), settings, destination, running, unfinished, changes }
    }

    pub fn download_progress(&self) -> Option<Download> {
        self.running.lock().as_ref().map(|running| running.progress.clone())
    }

    /// Those that can be resumed, from this launch or an earlier one.
    pub fn unfinished(&self) -> Vec<Download> {
        let (running, mut found) = (self.download_progress(), self.unfinished.lock().clone());
        found.retain(|own| running.as_ref().is_none_or(|running| running.repo != own.repo));
        found
    }

    /// Reads the cache's folders, to bring [`Hub::unfinished`] up to date.
    pub fn find_unfinished(&self) {
        // Held meanwhile, so that an older look cannot replace a newer one.
        let mut known = self.unfinished.lock();
        let found = unfinished::list(&self.cache());
        if *known != found {
            *known = found;
            self.changes.send_replace(());
        }
    }

    /// Deletes the bytes of an unfinished download.
    pub fn discard(&self, repo: &str) -> Result<()> {
        let repo = repo_id(repo)?;
        if self.download_progress().is_some_and(|running| running.repo == repo) {
            return Err(failed(format!("{repo} is still downloading. Cancel it first.")));
        }
        let discarded = RepoFolder::new(&self.cache(), &repo).discard();
        self.find_unfinished();
        discarded
    }

    /// What has arrived is kept, and the next download goes on from there.
    pub fn cancel_download(&self) {
        self.running.lock().as_ref().inspect(|running| running.cancel.notify_one());
    }

    /// Gives the repository's id. One download runs at a time.
    pub async fn download(&self, repo: &str) -> Result<String> {
        self.run(repo, &self.cache(), false).await
    }

    /// Downloads again each file of the copy in `cache` that cannot be shown to match the Hub's.
    pub async fn repair(&self, repo: &str, cache: &Path) -> Result<String> {
        self.run(repo, cache, true).await
    }

    async fn run(&self, repo: &str, cache: &Path, is_repair: bool) -> Result<String> {
        let repo = &repo_id(repo)?;
        let cancel = Arc::new(Notify::new());
        {
            let mut current = self.running.lock();
            if let Some(running) = &*current {
                return Err(failed(format!("{} is still downloading.", running.progress.repo)));
            }
            let progress = Download { repo: repo.into(), done_bytes: 0, total_bytes: 0 };
            *current = Some(Running { progress, reported: Instant::now(), cancel: cancel.clone() });
        }
        let _running = ClearOnDrop(self);
        self.changes.send_replace(());
        tokio::select! {
            outcome = self.fetch(repo, cache, is_repair) => outcome?,
            () = cancel.notified() => return Err(Error::Cancelled),
        }
        tracing::info!("downloaded {repo}");
        Ok(repo.clone())
    }

    /// Where downloads go.
    fn cache(&self) -> PathBuf {
        let stored = || self.settings.get().hub.cache_in_force(&self.home);
        self.destination.clone().unwrap_or_else(stored)
    }

    fn repository(&self, repo: &str, cache: &Path) -> Result<Repository> {
        let hub = &self.settings.get().hub;
        Repository::new(repo, hub.endpoint_in_force(), hub.token_in_force(&self.home), cache)
    }

    async fn fetch(&self, repo: &str, cache: &Path, is_repair: bool) -> Result<()> {
        let (remote, folder) = (self.repository(repo, cache)?, RepoFolder::new(cache, repo));
        let is_repair = is_repair || folder.is_under_repair();
        let (commit, files) = remote.list().await?;
        if let Some(problem) = transfer::lack_of_space(&remote, &files) {
            return Err(failed(format!("{repo}: {problem}")));
        }
        folder.begin(&files, is_repair).map_err(unwritable)?;
        let total_bytes = transfer::total_bytes(&files);
        let mut done_bytes = 0;
        let mut fetch = async |file: &RemoteFile| {
            let report = |bytes| self.report(done_bytes + bytes, total_bytes);
            transfer::fetch(&remote, file, is_repair, &report).await?;
            done_bytes += file.size;
            Ok::<_, Error>(())
        };

        let (weights, small): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_weights());
        for file in &small {
            fetch(file).await?;
        }
        if let Err(error) = check_supported(&remote, &small) {
            // Resuming it could only fail again.
            folder.discard().unwrap_or_else(|error| tracing::warn!("{repo}: {error}"));
            return Err(failed(format!("{repo}: {error}")));
        }
        for file in weights {
            fetch(file).await?;
        }
        // Only now does it become a model, so nobody sees half of one.
        link(&remote, &files.iter().collect::<Vec<_>>(), &remote.cache.pointer_path(&commit), true)
            .map_err(unwritable)?;
        remote.cache.create_ref(&commit).and_then(|()| folder.finish()).map_err(unwritable)
    }

    fn report(&self, done_bytes: u64, total_bytes: u64) {
        let Some(running) = &mut *self.running.lock() else { return };
        let is_first = running.progress.total_bytes == 0;
        (running.progress.done_bytes, running.progress.total_bytes) = (done_bytes, total_bytes);
        if is_first || running.reported.elapsed() >= REPORT_EVERY {
            running.reported = Instant::now();
            self.changes.send_replace(());
        }
    }
}

fn check_supported(remote: &Repository, configs: &[&RemoteFile]) -> Result<()> {
    let dir = tempfile::tempdir().map_err(unwritable)?;
    link(remote, configs, dir.path(), false).map_err(unwritable)?;
    let spec = read_config(dir.path())
        .and_then(|config| check_config(&config, || read_processor_config(dir.path())));
    spec.map_err(|cause| failed(sentence(cause)))
}

/// `config.json` comes last, because it is what makes a folder a model.
fn link(
    remote: &Repository,
    files: &[&RemoteFile],
    dir: &Path,
    is_snapshot: bool,
) -> std::io::Result<()> {
    let (config, rest): (Vec<&RemoteFile>, Vec<_>) =
        files.iter().partition(|file| file.path == "config.json");
    for file in rest.into_iter().chain(config) {
        let path = dir.join(&file.path);
        // Relative, so that the cache can be moved.
        let up = "../".repeat(1 + file.path.split('/').count());
        let target = match is_snapshot {
            true => PathBuf::from(format!("{up}blobs/{}", file.blob)),
            false => std::path::absolute(remote.cache.blob_path(&file.blob))?,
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
