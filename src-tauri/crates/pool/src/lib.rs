//! Runs models. The app, the API and the command line each hold a [`Pool`]: it turns models on and
//! off, and takes a request from its prompt to its reply. What is on disk is the catalog's business,
//! and what fits in memory is residency's.

mod admitting;
mod caches;
mod chat;
mod checks;
mod configuring;
mod downloads;
mod error;
mod facts;
mod files;
mod fit;
mod guard;
mod keep_alive;
mod library;
mod logging;
mod mending;
mod notifier;
mod overview;
mod reserving;
mod retrieval;
mod sharing;
mod speech;
mod status;
mod switching;
mod watchers;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_catalog::Catalog;
use perch_hub::Hub;
use perch_settings::{Notify, Settings, Store};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use caches::{CacheKind, CacheStatus};
pub use chat::{
    ChatEvent, ChatRequest, FinishReason, Observer, ReasoningChoices, Reply, Summary, TokenChoice,
    TokenLogprob, placeholder,
};
pub use configuring::Imported;
pub use error::{Code, Failure, Result, blocking};
pub use facts::ModelFacts;
pub use files::{FileContents, FileCost};
pub use fit::{Fit, Preview, Room};
pub use guard::{Hold, Sample, Ticket};
pub use keep_alive::KeepAliveGuard;
pub use library::LATEST_TAG;
pub use logging::start_logging;
pub use notifier::{Alert, Decision, Notice, Notifier, Topic};
pub use overview::{ModelInfo, ModelState};
pub use perch_catalog::{Folder, Origin, OtherApps};
pub use perch_engine::{EngineOptions, Stats};
pub use perch_hub::{Download, HubHit, HubOverrides, Source, Starter, without_hub_host};
pub use perch_ledger::{Bytes, Reservation};
pub use perch_media::{CappedAllocator, serve_if_asked as serve_reader_if_asked};
pub use perch_models::{DeviceKind, KernelCheck, Precision};
pub use perch_peers::{PATH as SHARE_PATH, PROTOCOL as SHARE_PROTOCOL};
pub use perch_prompt::{
    AttachedFile, Conversation, Delta, Demands, FileFacts, FileFormat, FileOptions, ImageFile,
    Language, MAX_FILE_BYTES, MAX_IMAGE_BYTES, MAX_TEXT_BYTES, Message, OutputFormat, PageRanges,
    Part, RawInput, Role, SpeechOptions, Tool, ToolChoice, decode_base64, decode_base64_file,
};
pub use perch_residency::KeepAlive;
pub use perch_settings::{
    Announcement, CacheSettings, Home, HubSettings, Instance, Kind, MemorySettings, ModelSettings,
    PeerSettings, ResourceSettings, ServerSettings, Tier,
};
pub use retrieval::{EmbedRequest, RerankRequest, Retrieved, normalise};
pub use sharing::{Loan, PeerCheck, Stage};
pub use speech::{Segment, TranscribeRequest, Transcript};
pub use status::{Activity, MemoryReading, Status};

use self::guard::Guard;

#[derive(Clone, Default)]
pub struct PoolOptions {
    /// If there are any, no other folder is searched.
    pub model_dirs: Vec<PathBuf>,
    /// What is set here beats the stored settings.
    pub resources: ResourceSettings,
    pub peers: PeerSettings,
    /// A chat with an unknown model goes to the default one, whatever the settings say.
    pub falls_back_to_default: bool,
    pub precision: Precision,
    pub engine: EngineOptions,
}

/// Cheap to clone. It lives until [`Pool::shut_down`].
#[derive(Clone)]
pub struct Pool {
    guard: Arc<Guard>,
    shared: Arc<Shared>,
}

struct Shared {
    home: Home,
    options: PoolOptions,
    hub: Hub,
    tally: caches::Tally,
    file_locks: files::KeyLocks,
    readings: watch::Sender<MemoryReading>,
    tasks: Mutex<JoinSet<()>>,
}

impl Pool {
    /// Lists the models, and starts the engine and the watchers.
    pub async fn open(home: Home, mut options: PoolOptions) -> io::Result<Self> {
        DeviceKind::from_env().and(Precision::from_env()).map_err(io::Error::other)?;
        for dir in &mut options.model_dirs {
            *dir =
                std::fs::canonicalize(&dir).ok().filter(|dir| dir.is_dir()).ok_or_else(|| {
                    io::Error::other(format!("the model folder {} does not exist", dir.display()))
                })?;
        }
        let (notifier, dirs) = (Arc::new(Notifier::new()), options.model_dirs.clone());
        let (poster, changes) = (notifier.clone(), notifier.changes.clone());
        let notify: Notify = Arc::new(move |text| poster.post(text));
        let settings = Arc::new(Store::<Settings>::open(&home, notify.clone()));
        if !options.peers.urls.is_empty() {
            let peers = options.peers.over(&settings.get().peers).checked();
            options.peers.urls = peers.map_err(io::Error::other)?.urls;
        }
        let hub = Hub::new(&home, settings.clone(), dirs.first().cloned(), changes);
        let catalog = Catalog::new(&home, dirs, options.precision, settings.clone(), notify);
        let guard = Guard::start(&home, catalog, settings, notifier, &options)?;
        let (tally, file_locks, readings, tasks) = Default::default();
        let pool = Self {
            guard,
            shared: Arc::new(Shared { home, options, hub, tally, file_locks, readings, tasks }),
        };
        pool.rescan().await.map_err(io::Error::other)?;
        pool.read_memory();
        let mut tasks = pool.shared.tasks.lock();
        tasks.spawn(watchers::watch_folders(pool.clone()));
        tasks.spawn(watchers::watch_memory(pool.clone()));
        drop(tasks);
        Ok(pool)
    }

    /// Ends all requests, frees all models, and writes the caches out.
    pub async fn shut_down(&self) {
        self.guard.core().session.close();
        self.hub().cancel_download();
        self.shared.tasks.lock().abort_all();
        let guard = self.guard.clone();
        let stop = move || {
            guard.engine.shut_down();
            guard.cache.flush();
        };
        if let Err(failure) = blocking(stop).await {
            tracing::error!("the engine did not stop cleanly: {failure}");
        }
    }

    pub fn home(&self) -> &Home {
        &self.shared.home
    }

    pub fn catalog(&self) -> &Catalog {
        &self.guard.catalog
    }

    pub fn hub(&self) -> &Hub {
        &self.shared.hub
    }

    pub fn notifier(&self) -> &Notifier {
        &self.guard.notifier
    }

    /// As they are stored.
    pub fn settings(&self) -> Arc<Settings> {
        self.guard.settings.get()
    }

    /// What the command line has set, and so what the stored settings cannot change.
    pub fn resource_flags(&self) -> ResourceSettings {
        self.guard.flags
    }

    /// Requests that run at once on one model.
    pub fn max_running(&self) -> usize {
        self.guard.resources().max_running()
    }

    /// False while the engine restarts after a failure.
    pub fn is_healthy(&self) -> bool {
        self.guard.engine.is_running()
    }

    /// Compares each custom kernel with its reference implementation.
    pub async fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        Ok(self.guard.engine.check_kernels().await?)
    }
}
