//! The memory guard. It feeds the residency state machine with events and readings, and carries out
//! its actions. It decides nothing itself.

mod history;
mod loading;
mod parts;
mod refusal;
mod session;
#[cfg_attr(target_os = "macos", path = "system_macos.rs")]
mod system;
mod ticket;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use perch_cache::{Budgets, Cache};
use perch_catalog::Catalog;
use perch_engine::{Engine, MlxMemory};
use perch_ledger::{Bytes, GIB, Ledger, Reservation};
use perch_residency::{
    Action, Cause, Config, Event, Limits, ModelConfig, Part, Reading, State, step,
};
use perch_settings::{CacheSettings, Home, ResourceSettings, Settings, Store};
use tokio::sync::oneshot;

pub use history::Sample;
pub(crate) use parts::{Parts, TOKENIZER_EXPANSION};
pub(crate) use refusal::Purpose;
pub use ticket::{Hold, Ticket};

use self::loading::Slot;
use self::parts::Contents;
use crate::PoolOptions;
use crate::error::{Failure, Result};
use crate::notifier::Notifier;
use crate::sharing::Sharing;

/// For what the process takes between two readings and nothing estimates: stacks, code as it is
/// paged in, connections.
const UNCOUNTED_BYTES: u64 = 24 << 20;

pub(crate) struct Guard {
    pub catalog: Catalog,
    pub settings: Arc<Store<Settings>>,
    pub notifier: Arc<Notifier>,
    pub engine: Engine,
    pub cache: Cache,
    pub history: history::History,
    /// From the command line. They beat the stored settings.
    pub flags: ResourceSettings,
    pub sharing: Sharing,
    ledger: Ledger,
    pub runtime: tokio::runtime::Handle,
    started: Instant,
    core: Mutex<Core>,
}

/// Its lock is never held across a wait.
pub(crate) struct Core {
    pub state: State,
    pub session: session::Session,
    /// The latest.
    pub reading: Reading,
    pub mlx: MlxMemory,
    probe: system::Probe,
    waiters: HashMap<u64, Waiter>,
    slots: BTreeMap<Part, Slot>,
    engine_restarts: u64,
}

struct Waiter {
    purpose: Purpose,
    parts: Parts,
    spares_models: bool,
    /// Why one of its parts did not load.
    failure: Option<Failure>,
    reply: oneshot::Sender<Result<Grant>>,
}

type Grant = (Reservation, Vec<(Part, Contents)>);

impl Guard {
    pub fn start(
        home: &Home,
        catalog: Catalog,
        settings: Arc<Store<Settings>>,
        notifier: Arc<Notifier>,
        options: &PoolOptions,
    ) -> io::Result<Arc<Self>> {
        let (flags, mut engine) = (options.resources, options.engine.clone());
        let (mut probe, ledger) = (system::Probe::new()?, Ledger::unlimited());
        engine.working_set = probe.read().working_set;
        let budgets = budgets(flags.over(settings.get().resources).cache, 0);
        let cache = Cache::open(home.join("cache"), budgets, ledger.clone())?;
        let handle = Arc::new(OnceLock::<Weak<Self>>::new());
        let owner = handle.clone();
        let relief = move |bytes| {
            owner.get().and_then(Weak::upgrade).is_some_and(|guard| {
                guard.report(Event::ReplyStalled(bytes));
                guard.core().state.may_recover(bytes)
            })
        };
        let guard = Arc::new(Self {
            engine: Engine::start(engine, ledger.clone(), cache.clone(), Box::new(relief))?,
            history: history::History::default(),
            runtime: tokio::runtime::Handle::current(),
            started: Instant::now(),
            core: Mutex::new(Core {
                state: State::default(),
                session: session::Session::default(),
                reading: Reading::default(),
                mlx: MlxMemory::read(),
                waiters: HashMap::new(),
                slots: BTreeMap::new(),
                engine_restarts: 0,
                probe,
            }),
            catalog,
            settings,
            notifier,
            cache,
            flags,
            sharing: Sharing::new(options.peers.clone()),
            ledger,
        });
        handle.get_or_init(|| Arc::downgrade(&guard));
        guard.tick();
        Ok(guard)
    }

    pub fn core(&self) -> MutexGuard<'_, Core> {
        self.core.lock()
    }

    pub fn resources(&self) -> ResourceSettings {
        self.flags.over(self.settings.get().resources)
    }

    /// Takes a reading, and acts on it and on any change in the settings or the catalog.
    pub fn tick(self: &Arc<Self>) {
        self.dispatch(&mut self.core(), None);
    }

    pub fn report(self: &Arc<Self>, event: Event) {
        self.dispatch(&mut self.core(), Some(event));
        self.notifier.changed();
    }

    /// Waits until all that was unloaded has been freed.
    pub async fn settle(&self) {
        let mut changes = self.notifier.changes();
        while self.core().state.is_reclaiming() && changes.changed().await.is_ok() {}
    }

    fn dispatch(self: &Arc<Self>, core: &mut Core, event: Option<Event>) {
        if core.state.running() == 0 && !matches!(event, Some(Event::Asked(_))) {
            core.probe.trim();
        }
        let mut actions = event.map(|event| step(&mut core.state, event)).unwrap_or_default();
        let config = self.config(core);
        step(&mut core.state, Event::Configured(config));
        let reading = self.read(core);
        let mut granted = self.ledger.grant(|reserved| {
            actions.extend(step(&mut core.state, Event::Read(Reading { reserved, ..reading })));
            actions.iter().map(Action::reserves).sum()
        });
        let capacity = core.state.capacity();
        self.ledger.update(capacity.sustained, capacity.overhead);
        core.reading = Reading { reserved: self.ledger.reserved(), ..reading };
        core.probe.keep_awake(!core.state.is_idle());
        // First, so that a load or a request that kills the process is on record.
        core.session.save(&core.state, &self.notifier);
        for action in actions {
            let reservation = granted.split_off(action.reserves());
            self.carry_out(core, action, reservation);
        }
    }

    fn config(&self, core: &mut Core) -> Config {
        let restarts = self.engine.restarts();
        if std::mem::replace(&mut core.engine_restarts, restarts) != restarts {
            self.notifier
                .post("The engine failed and was restarted. The log has the cause.".into());
        }
        let (settings, resources) = (self.settings.get(), self.resources());
        let configure = |key: &str| {
            if let Some((_, parts)) = self.sharing.loans.lock().get(key) {
                let config = ModelConfig { parts: parts.clone(), is_pinned: true, ttl: None };
                return Some((key.to_owned(), config));
            }
            let (model, own) = (self.catalog.by_key(key)?, settings.model(key));
            let config = ModelConfig {
                parts: self.parts(&model, &own).list(),
                is_pinned: own.is_pinned == Some(true),
                ttl: own.ttl_seconds.map(|seconds| Duration::from_secs(seconds.into())),
            };
            Some((key.to_owned(), config))
        };
        Config {
            limits: Limits {
                margin_percent: resources.memory.tier.unwrap_or_default().margin_percent(),
                limit: resources.memory.limit_bytes,
            },
            max_running: resources.max_running(),
            lag: system::LAG,
            models: core.state.models_in_play().into_iter().filter_map(configure).collect(),
        }
    }

    fn read(&self, core: &mut Core) -> Reading {
        // A buffer may be freed while the system is read, and must not pass for overhead.
        let allocated = |mlx: MlxMemory| mlx.active + mlx.cache + self.cache.entry_bytes();
        let (before, system) = (allocated(MlxMemory::read()), core.probe.read());
        core.mlx = MlxMemory::read();
        let resources = self.resources();
        let limits = [resources.memory.limit_bytes, system.group_limit].into_iter().flatten();
        self.cache.set_budgets(budgets(resources.cache, limits.fold(system.total, u64::min)));
        self.engine.set_expert_budget(resources.cache.expert_ram_bytes);
        Reading {
            now: self.started.elapsed(),
            system,
            allocated: before.max(allocated(core.mlx)),
            headroom: perch_engine::working_bytes() + UNCOUNTED_BYTES,
            reserved: 0,
            cached: self.engine.buffer_bytes()
                + self.engine.expert_bytes()
                + self.cache.ram_bytes(),
        }
    }

    fn carry_out(self: &Arc<Self>, core: &mut Core, action: Action, reservation: Reservation) {
        match action {
            Action::Admit { ask, .. } => {
                let Some(waiter) = core.waiters.remove(&ask) else { return };
                let loaded = |part| Some((part, core.slots.get(&part)?.contents.clone()?));
                let contents = waiter.parts.list().into_iter().filter_map(loaded).collect();
                drop(waiter.reply.send(Ok((reservation, contents))));
            }
            Action::Refuse { ask, refusal } => {
                let Some(waiter) = core.waiters.remove(&ask) else { return };
                let failure = self.explain(&core.state, &waiter, refusal);
                drop(waiter.reply.send(Err(failure)));
            }
            Action::Load { ask, part } => self.load(core, ask, part, reservation),
            Action::Unload { parts, cause, .. } => self.unload(core, &parts, cause),
            Action::ShrinkCaches { bytes, cause } => {
                self.runtime.spawn(self.clone().shrink_caches(bytes, cause));
            }
            Action::Pause(shortfall) => self.notifier.record(format!(
                "Paused new requests: Perch is {} over its ceiling, set by {}.",
                Bytes(shortfall.needed),
                shortfall.ceiling.source
            )),
            Action::Resume => {
                self.notifier.record("Memory recovered; requests are admitted again.".into());
            }
            Action::AbortNewest(shortfall) => self.engine.abort_newest(shortfall),
        }
    }

    /// MLX's spare buffers go first, then experts. If that is not enough, the state machine asks again.
    async fn shrink_caches(self: Arc<Self>, bytes: u64, cause: Cause) {
        if self.engine.buffer_bytes() > 0 {
            self.engine.wait_until_freed().await;
        } else if self.engine.expert_bytes() > 0 {
            self.engine.shed_experts(bytes).await;
        } else if let freed @ 1.. = self.cache.shed(bytes) {
            let why =
                if cause == Cause::Pressure { "because memory was short" } else { "to make room" };
            self.notifier.record(format!("Shrank the caches by {} {why}.", Bytes(freed)));
        } else {
            // What was evicted earlier is still being written to disk.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.report(Event::Freed);
    }
}

/// `memory` is the machine's, or a lower limit.
fn budgets(settings: CacheSettings, memory: u64) -> Budgets {
    Budgets {
        prefix_ram: settings.prefix_ram_bytes.unwrap_or(memory / 8),
        image_ram: settings.image_ram_bytes.unwrap_or(GIB.min(memory / 16)),
        disk: settings.disk_bytes.unwrap_or(10 * GIB),
        disk_floor: settings.disk_floor_bytes.unwrap_or(2 * GIB),
    }
}
