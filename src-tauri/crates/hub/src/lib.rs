//! Finds models on a Hugging Face endpoint, and downloads them into the Hugging Face cache's own
//! layout, so that other tools share them.

mod browse;
mod listing;
mod outline;
mod overrides;
mod progress;
mod refusal;
mod repository;
mod retry;
mod source;
mod starter;
mod stream;
mod transfer;
mod unfinished;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use perch_settings::{Home, Settings, Store};
use tokio::sync::watch;

pub use browse::{HubHit, RepoPreview};
pub use outline::Outline;
pub use overrides::{HubOverride, HubOverrides};
pub use progress::Download;
pub use source::{Source, without_hub_host};
pub use starter::{Starter, speech_starter, starters};

use self::listing::RemoteFile;
use self::progress::Progress;
use self::repository::Repository;
use self::unfinished::RepoFolder;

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

pub struct Hub {
    home: Home,
    settings: Arc<Store<Settings>>,
    /// Takes the place of the Hugging Face cache.
    destination: Option<PathBuf>,
    progress: Arc<Progress>,
    /// As of the last look at the cache.
    unfinished: Mutex<Vec<Download>>,
}

/// Clears the running download, however it ends.
struct ClearOnDrop<'a>(&'a Hub);

impl Drop for ClearOnDrop<'_> {
    fn drop(&mut self) {
        self.0.find_unfinished();
        self.0.progress.end();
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
        let (progress, unfinished) = (Arc::new(Progress::new(changes)), Mutex::default());
        Self { home: home.clone(), settings, destination, progress, unfinished }
    }

    pub fn download_progress(&self) -> Option<Download> {
        self.progress.current()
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
            self.progress.changed();
        }
    }

    /// Deletes the bytes of the repository's unfinished download.
    pub fn discard(&self, address: &str) -> Result<()> {
        let Source { repo, .. } = Source::parse(address)?;
        let running = self.download_progress().and_then(|own| Source::parse(&own.repo).ok());
        if running.is_some_and(|running| running.repo == repo) {
            return Err(failed(format!("{repo} is still downloading. Cancel it first.")));
        }
        let discarded = RepoFolder::new(&self.cache(), &repo).discard();
        self.find_unfinished();
        discarded
    }

    /// What has arrived is kept, and the next download goes on from there.
    pub fn cancel_download(&self) {
        self.progress.cancel();
    }

    /// One download runs at a time. `find_problem` is called before any weights are fetched, and a
    /// sentence from it refuses the model. A repair downloads again each file in `cache` that cannot
    /// be shown to match the Hub's.
    pub async fn download<F: Future<Output = Option<String>>>(
        &self,
        source: &Source,
        cache: &Path,
        is_repair: bool,
        find_problem: impl FnOnce(Outline) -> F,
    ) -> Result<()> {
        let cancel = self.progress.start(source)?;
        let _running = ClearOnDrop(self);
        tokio::select! {
            outcome = self.fetch(source, cache, is_repair, find_problem) => outcome?,
            () = cancel.notified() => return Err(Error::Cancelled),
        }
        tracing::info!("downloaded {source}");
        Ok(())
    }

    /// Where downloads go.
    pub fn cache(&self) -> PathBuf {
        let stored = || self.settings.get().hub.cache_in_force(&self.home);
        self.destination.clone().unwrap_or_else(stored)
    }

    fn repository(
        &self,
        source: Source,
        cache: &Path,
        progress: Option<Arc<Progress>>,
    ) -> Result<Repository> {
        let hub = &self.settings.get().hub;
        let (endpoint, token) = (hub.endpoint_in_force(), hub.token_in_force(&self.home));
        Repository::new(source, endpoint, token, cache, progress)
    }

    async fn fetch<F: Future<Output = Option<String>>>(
        &self,
        source: &Source,
        cache: &Path,
        is_repair: bool,
        find_problem: impl FnOnce(Outline) -> F,
    ) -> Result<()> {
        let remote = self.repository(source.clone(), cache, Some(self.progress.clone()))?;
        let folder = RepoFolder::new(cache, &source.repo);
        let is_repair = is_repair || folder.is_under_repair();
        let listing = remote.list().await?;
        let (commit, files) = (&listing.commit, &listing.files);
        if let Some(problem) = transfer::lack_of_space(&remote, files) {
            return Err(failed(format!("{source}: {problem}")));
        }
        folder.begin(source, files, is_repair).map_err(unwritable)?;
        let total_bytes = transfer::total_bytes(files);
        let mut done_bytes = 0;
        let mut fetch = async |file: &RemoteFile| {
            let report = |bytes| self.progress.report(done_bytes + bytes, total_bytes);
            transfer::fetch(&remote, file, is_repair, &report).await?;
            done_bytes += file.size;
            Ok::<_, Error>(())
        };

        let (weights, small): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_weights());
        for file in &small {
            fetch(file).await?;
        }
        let mut outline = Outline::new(&remote, &small).map_err(unwritable)?;
        let mut problem = outline::problem_in_configs(outline.dir(), &listing);
        if problem.is_none() {
            outline.add_weights(&remote, &weights).await?;
            problem = find_problem(outline).await;
        }
        if let Some(problem) = problem {
            // Resuming it could only fail again.
            folder.discard().unwrap_or_else(|error| tracing::warn!("{source}: {error}"));
            return Err(failed(format!("{source}: {problem}")));
        }
        for file in weights {
            fetch(file).await?;
        }
        // Only now does it become a model, so nobody sees half of one.
        link(files, &remote.cache.pointer_path(commit)).map_err(unwritable)?;
        if source.revision != *commit {
            remote.cache.create_ref(commit).map_err(unwritable)?;
        }
        folder.finish().map_err(unwritable)
    }
}

/// `config.json` comes last, because it is what makes a folder a model.
fn link(files: &[RemoteFile], snapshot: &Path) -> std::io::Result<()> {
    let (config, rest): (Vec<_>, Vec<_>) =
        files.iter().partition(|file| file.path == "config.json");
    for file in rest.into_iter().chain(config) {
        let path = snapshot.join(&file.path);
        // Relative, so that the cache can be moved.
        let up = "../".repeat(1 + file.path.split('/').count());
        let target = PathBuf::from(format!("{up}blobs/{}", file.blob));
        if std::fs::read_link(&path).is_ok_and(|existing| existing == target) {
            continue;
        }
        std::fs::create_dir_all(path.parent().unwrap_or(snapshot))?;
        if path.symlink_metadata().is_ok() {
            std::fs::remove_file(&path)?;
        }
        std::os::unix::fs::symlink(target, path)?;
    }
    Ok(())
}
