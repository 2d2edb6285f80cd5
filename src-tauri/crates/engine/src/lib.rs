//! The one thread that owns MLX. Everything else talks to it in plain data, through [`Engine`].

mod batch;
mod command;
mod device;
mod embedding;
mod estimate;
mod expert_cache;
mod headroom;
mod job;
mod load;
mod measure;
mod options;
mod pipeline;
mod sampler;
mod schedule;
mod sequence;
mod side_task;
mod speculative;
mod speech;
mod status;
mod step;
mod supervisor;
#[cfg(test)]
mod tests;
mod weights;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use perch_cache::Cache;
use perch_ledger::{Ledger, Reservation, Shortfall};
use perch_models::KernelCheck;
use perch_peers::{Problem, ProblemKind};
use tokio::sync::{oneshot, watch};

pub use device::MlxMemory;
pub use embedding::{EmbeddingJob, Readout, embedding_bytes};
pub use estimate::RequestEstimate;
pub use headroom::ReclaimHook;
pub use job::{
    Event, Finish, Job, JobHandle, Lent, Logprob, PixelRequest, Receipt, Sampled, Sampling, Stats,
    StepWork, prefix_key,
};
pub use load::{Component, Source};
pub use options::{EngineOptions, Probe, Stage};
pub use perch_models::working_bytes;
pub use pipeline::{FromLender, Links};
pub use speech::{SpeechJob, WindowTokens};
pub use weights::Weights;

use self::command::Command;
use self::expert_cache::ExpertGauge;
use self::status::{FailureWatch, Status};
use self::supervisor::Supervisor;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] perch_checkpoint::Error),
    #[error("{0}")]
    Device(String),
    /// A disk or another Mac has gone away.
    #[error("{0}")]
    Outage(String),
    /// A Mac that runs other layers of the model has refused this request.
    #[error("{}", .0.message)]
    Peer(Problem),
    /// The reply's grammar could not be followed.
    #[error(transparent)]
    Grammar(#[from] perch_prompt::Error),
    /// The reply outgrew the memory.
    #[error(transparent)]
    OutOfMemory(Shortfall),
    #[error("the engine has stopped")]
    Stopped,
}

impl From<mlx_rs::error::Exception> for Error {
    fn from(exception: mlx_rs::error::Exception) -> Self {
        match perch_models::outage_cause(&exception) {
            Some(cause) => Self::Outage(cause.to_owned()),
            None => Self::Device(exception.what().to_owned()),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory(shortfall) => Self {
                bytes: Some((shortfall.needed, shortfall.free)),
                ..ProblemKind::OutOfMemory.because(format!("Its memory ran out: {shortfall}."))
            },
            other => ProblemKind::Passing.because(format!("A step failed there: {other}.")),
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Engine {
    commands: mpsc::Sender<Command>,
    buffer_bytes: Arc<AtomicU64>,
    experts: Arc<ExpertGauge>,
    is_stopping: Arc<AtomicBool>,
    status: watch::Receiver<Status>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    pub fn start(
        options: EngineOptions,
        ledger: Ledger,
        cache: Cache,
        relief: ReclaimHook,
    ) -> std::io::Result<Self> {
        // Before anything reads MLX's counters, since that starts Metal.
        #[cfg(target_os = "macos")]
        device::use_bundled_kernels();
        let (commands, inbox) = mpsc::channel();
        let (buffer_bytes, experts) = (Arc::<AtomicU64>::default(), Arc::<ExpertGauge>::default());
        let is_stopping = Arc::<AtomicBool>::default();
        let (publisher, status) = watch::channel(Status { restarts: 0, is_running: true });
        let shared = (commands.clone(), buffer_bytes.clone(), experts.clone(), is_stopping.clone());
        let supervise = move || {
            let (outbox, buffer_bytes, experts, is_stopping) = shared;
            let headroom = headroom::Headroom::new(ledger, cache, relief, buffer_bytes, experts);
            Supervisor { options, inbox, outbox, headroom, is_stopping, status: publisher }.run();
        };
        // MLX frees a graph recursively, which needs a large stack.
        let builder = std::thread::Builder::new().name("mlx".into()).stack_size(64 << 20);
        let thread = builder.spawn(supervise)?;
        let thread = Mutex::new(Some(thread));
        Ok(Self { commands, buffer_bytes, experts, is_stopping, status, thread })
    }

    /// How often the worker has panicked and been replaced. Each time, all requests fail and all
    /// weights are freed, so earlier [`Weights`] are of no use. It goes up before any request
    /// fails.
    pub fn restarts(&self) -> u64 {
        self.status.borrow().restarts
    }

    /// `false` from a panic until the new worker is up, and after shut-down. A request that is sent
    /// during a restart waits for the new worker.
    pub fn is_running(&self) -> bool {
        self.status.has_changed().is_ok() && self.status.borrow().is_running
    }

    /// `reservation` covers the peak of the load. Dropping the future cancels it.
    pub async fn load(
        &self,
        source: Source,
        reservation: Reservation,
        progress: impl Fn(f32) + Send + 'static,
    ) -> Result<Weights> {
        let progress = Box::new(progress);
        self.ask(|reply| Command::Load(load::Request { source, reservation, progress, reply }))
            .await?
    }

    /// Call it before the stage's first job. The links are dropped with the weights.
    pub fn link(&self, stage: &Weights, links: Links) {
        self.send(Command::Link(stage.id(), links));
    }

    pub fn wake(&self) {
        self.send(Command::Wake);
    }

    /// Returns a vector or scores for each passage. Dropping the future cancels it.
    pub async fn embed(&self, job: EmbeddingJob) -> Result<Vec<Vec<f32>>> {
        self.ask(|reply| Command::Embed(job, reply)).await?
    }

    /// Dropping the future cancels it.
    pub async fn transcribe(&self, job: SpeechJob) -> Result<WindowTokens> {
        self.ask(|reply| Command::Transcribe(job, reply)).await?
    }

    /// Compares each custom kernel with its reference implementation in MLX's own operations.
    pub async fn check_kernels(&self) -> Result<Vec<KernelCheck>> {
        self.ask(Command::CheckKernels).await?
    }

    /// Dropping the handle cancels the job.
    pub fn submit(&self, job: Job) -> JobHandle {
        let (events, receiver) = tokio::sync::mpsc::unbounded_channel();
        let wanted = Arc::new(AtomicUsize::new(usize::MAX));
        let client = job::Client {
            events,
            wanted: wanted.clone(),
            engine: command::waker(self.commands.clone()),
        };
        let failure = Some(FailureWatch::new(&self.status));
        self.send(Command::Generate(Box::new(job), client));
        JobHandle { events: receiver, wanted, failure }
    }

    /// Waits until weights whose handles were dropped before this call, and MLX's buffer cache, are
    /// freed.
    pub async fn wait_until_freed(&self) {
        self.ask(Command::WaitUntilFreed).await.unwrap_or_default();
    }

    /// The bytes reserved for MLX's buffer cache.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffer_bytes.load(Ordering::Relaxed)
    }

    /// The bytes reserved for experts that were read from disk.
    pub fn expert_bytes(&self) -> u64 {
        self.experts.held.load(Ordering::Relaxed)
    }

    /// With `None`, they may take whatever is free.
    pub fn set_expert_budget(&self, budget: Option<u64>) {
        let budget = budget.unwrap_or(u64::MAX);
        if self.experts.budget.swap(budget, Ordering::Relaxed) > budget {
            self.send(Command::ShedExperts(0, oneshot::channel().0));
        }
    }

    /// Frees at least this much of them, or all.
    pub async fn shed_experts(&self, bytes: u64) {
        self.ask(|reply| Command::ShedExperts(bytes, reply)).await.unwrap_or_default();
    }

    pub fn abort_newest(&self, shortfall: Shortfall) {
        self.send(Command::AbortNewest(shortfall));
    }

    /// Ends all jobs, frees all weights, and waits for the thread.
    pub fn shut_down(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.send(Command::ShutDown);
        if let Some(thread) = self.thread.lock().take()
            && thread.join().is_err()
        {
            tracing::error!("the engine thread panicked");
        }
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let mut failure = FailureWatch::new(&self.status);
        self.send(command(reply));
        match answer.await {
            Ok(answer) => Ok(answer),
            Err(_) => Err(failure.error().await),
        }
    }

    /// If the thread is gone the command is dropped, and its sender sees a closed channel.
    fn send(&self, command: Command) {
        drop(self.commands.send(command));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
