//! The one facade over the catalog, settings, downloads and the engine. The app, the API and the
//! command line each hold a [`Pool`], and know nothing below it.

mod admission;
mod catalog;
mod chat;
mod download;
mod drafting;
mod error;
mod fit;
mod home;
mod instance;
mod lifecycle;
mod logging;
mod memory;
mod neighbours;
mod overview;
mod part;
mod profiles;
mod recall;
mod retrieval;
mod settings;
mod state;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, MutexGuard};
use perch_cache::Cache;
use perch_engine::Engine;
use perch_ledger::Ledger;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;

pub use catalog::{Folder, Origin};
pub use chat::{
    ChatEvent, ChatRequest, FinishReason, Observer, Reply, Summary, TokenChoice, TokenLogprob,
};
pub use download::{Download, HubHit, Preview, Starter};
pub use error::{Code, Failure, Result, blocking};
pub use fit::{Fit, Room};
pub use home::Home;
pub use instance::{Announcement, Instance};
pub use logging::start_logging;
pub use memory::{
    CacheKind, CacheSettings, CacheStatus, Decision, MemoryReading, Sample, Status, Tier,
};
pub use neighbours::{Imported, NeighbourFolder, Neighbours};
pub use overview::{Activity, Alert, ModelInfo, ModelState, Notice};
pub use perch_engine::{EngineOptions, Stats};
pub use perch_ledger::{Bytes, Reservation};
pub use perch_models::{DeviceKind, KernelCheck, Precision};
pub use perch_prompt::{
    Conversation, ImageFile, MAX_IMAGE_BYTES, Message, Part, Role, decode_base64,
};
pub use perch_prompt::{Delta, Demands, OutputFormat, RawInput, Tool, ToolChoice};
pub use retrieval::{EmbedRequest, RerankRequest, Retrieved};
pub use settings::{
    HubSettings, Kind, MemorySettings, ModelSettings, ResourceSettings, ServerSettings,
};

use self::state::State;

#[derive(Clone, Default)]
pub struct PoolOptions {
    /// If there are any, no other folder is searched.
    pub model_dirs: Vec<PathBuf>,
    /// What is set here beats the stored settings.
    pub resources: ResourceSettings,
    /// A chat with an unknown model goes to the default one, whatever the settings say.
    pub falls_back_to_default: bool,
    pub precision: Precision,
    pub engine: EngineOptions,
}

/// Cheap to clone. It lives until [`Pool::shut_down`].
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    home: Home,
    options: PoolOptions,
    settings: settings::Store,
    state: Mutex<State>,
    scanning: Mutex<()>,
    ledger: Ledger,
    engine: Engine,
    cache: Cache,
    tally: memory::Tally,
    recall: Mutex<Option<recall::Recall>>,
    meter: memory::Meter,
    decisions: memory::Decisions,
    notices: overview::Notices,
    alerts: broadcast::Sender<Alert>,
    download: Mutex<Option<download::Running>>,
    changes: watch::Sender<()>,
    runtime: tokio::runtime::Handle,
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
        let (notices, meter) = (overview::Notices::default(), memory::Meter::new()?);
        options.engine.working_set = meter.working_set();
        let (settings, ledger) =
            (settings::Store::open(&home, notices.clone()), Ledger::unlimited());
        let budgets = options.resources.cache.budgets(settings.get().resources.cache, 0);
        let cache = Cache::open(home.join("cache"), budgets, ledger.clone())?;
        let changes = watch::Sender::new(());
        let handle = Arc::new(OnceLock::<Weak<Shared>>::new());
        let owner = handle.clone();
        let relief = move |bytes| {
            owner.get().and_then(Weak::upgrade).is_some_and(|pool| Self(pool).relieve(bytes))
        };
        let pool = Self(Arc::new(Shared {
            settings,
            state: Mutex::default(),
            scanning: Mutex::default(),
            engine: Engine::start(
                options.engine.clone(),
                ledger.clone(),
                cache.clone(),
                Box::new(relief),
            )?,
            ledger,
            cache,
            tally: memory::Tally::default(),
            recall: Mutex::default(),
            meter,
            decisions: memory::Decisions::new(changes.clone()),
            download: Mutex::default(),
            changes,
            runtime: tokio::runtime::Handle::current(),
            tasks: Mutex::default(),
            notices,
            alerts: broadcast::Sender::new(overview::MAX_NOTICES),
            home,
            options,
        }));
        handle.get_or_init(|| Arc::downgrade(&pool.0));
        pool.read_memory();
        pool.rescan().await.map_err(io::Error::other)?;
        let mut tasks = pool.0.tasks.lock();
        tasks.spawn(pool.clone().watch_folders());
        tasks.spawn(pool.clone().watch_memory());
        drop(tasks);
        Ok(pool)
    }

    /// Ends all requests, frees all models, and writes the caches out.
    pub async fn shut_down(&self) {
        self.remember_clean_exit();
        self.cancel_download();
        self.0.tasks.lock().abort_all();
        let pool = self.clone();
        let stop = move || {
            pool.0.engine.shut_down();
            pool.0.cache.flush();
        };
        if let Err(failure) = error::blocking(stop).await {
            tracing::error!("the engine did not stop cleanly: {failure}");
        }
    }

    pub fn home(&self) -> &Home {
        &self.0.home
    }

    /// Compares each custom kernel with its twin in plain operations.
    pub async fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        Ok(self.0.engine.check_kernels().await?)
    }

    pub fn hub_settings(&self) -> HubSettings {
        self.0.settings.get().hub.clone()
    }

    /// Fires when a model, a setting, a notice or the download may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    /// Also for the shell, when something that it shows beside the pool has changed.
    pub fn changed(&self) {
        self.0.changes.send_replace(());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }
}
