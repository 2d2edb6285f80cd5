//! The one facade over the catalog, settings, downloads and the engine. The app, the API and the
//! command line each hold a [`Pool`], and know nothing below it.

mod admission;
mod catalog;
mod chat;
mod download;
mod error;
mod home;
mod instance;
mod lifecycle;
mod logging;
mod memory;
mod overview;
mod part;
mod settings;
mod state;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use perch_engine::Engine;
use perch_ledger::Ledger;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use catalog::{Folder, Origin};
pub use chat::{ChatEvent, ChatRequest, FinishReason, Reply, Summary, TokenChoice, TokenLogprob};
pub use download::{Download, Starter};
pub use error::{Code, Failure, Result, blocking};
pub use home::Home;
pub use instance::{Announcement, Instance};
pub use logging::start_logging;
pub use memory::{Decision, MemoryReading, Status, Tier};
pub use overview::{ModelInfo, ModelState, Notice};
pub use perch_engine::{EngineOptions, Stats};
pub use perch_ledger::{Bytes, Reservation};
pub use perch_models::Precision;
pub use perch_prompt::{
    Conversation, ImageFile, MAX_IMAGE_BYTES, Message, Part, Role, decode_base64,
};
pub use settings::{HubSettings, Kind, MemorySettings, ModelSettings};

use self::state::State;

#[derive(Debug, Clone)]
pub struct PoolOptions {
    /// If there are any, no other folder is searched.
    pub model_dirs: Vec<PathBuf>,
    pub memory_limit: Option<u64>,
    /// Requests that run at once on one model.
    pub max_running: usize,
    pub precision: Precision,
    pub engine: EngineOptions,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            model_dirs: Vec::new(),
            memory_limit: None,
            max_running: 8,
            precision: Precision::default(),
            engine: EngineOptions::default(),
        }
    }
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
    meter: memory::Meter,
    decisions: memory::Decisions,
    notices: overview::Notices,
    download: Mutex<Option<download::Running>>,
    changes: watch::Sender<()>,
    runtime: tokio::runtime::Handle,
    tasks: Mutex<JoinSet<()>>,
}

impl Pool {
    /// Lists the models, and starts the engine and the watchers.
    pub async fn open(home: Home, mut options: PoolOptions) -> io::Result<Self> {
        for dir in &mut options.model_dirs {
            *dir =
                std::fs::canonicalize(&dir).ok().filter(|dir| dir.is_dir()).ok_or_else(|| {
                    io::Error::other(format!("the model folder {} does not exist", dir.display()))
                })?;
        }
        let (notices, meter) = (overview::Notices::default(), memory::Meter::new()?);
        options.engine.working_set = meter.working_set();
        let pool = Self(Arc::new(Shared {
            settings: settings::Store::open(&home, notices.clone()),
            state: Mutex::default(),
            scanning: Mutex::default(),
            ledger: Ledger::unlimited(),
            engine: Engine::start(options.engine.clone())?,
            meter,
            decisions: memory::Decisions::default(),
            download: Mutex::default(),
            changes: watch::Sender::new(()),
            runtime: tokio::runtime::Handle::current(),
            tasks: Mutex::default(),
            notices,
            home,
            options,
        }));
        pool.read_memory();
        pool.rescan().await.map_err(io::Error::other)?;
        let mut tasks = pool.0.tasks.lock();
        tasks.spawn(pool.clone().watch_folders());
        tasks.spawn(pool.clone().watch_memory());
        drop(tasks);
        Ok(pool)
    }

    /// Ends all requests and frees all models.
    pub async fn shut_down(&self) {
        self.cancel_download();
        self.0.tasks.lock().abort_all();
        let pool = self.clone();
        if let Err(failure) = error::blocking(move || pool.0.engine.shut_down()).await {
            tracing::error!("the engine did not stop cleanly: {failure}");
        }
    }

    pub fn home(&self) -> &Home {
        &self.0.home
    }

    pub fn hub_settings(&self) -> HubSettings {
        self.0.settings.get().hub.clone()
    }

    /// Fires when a model, a setting, a notice or the download may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    fn changed(&self) {
        self.0.changes.send_replace(());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }
}
