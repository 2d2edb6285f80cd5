//! Models that are split over several Macs. This Mac may borrow for some and lend for others at once.

mod lending;
mod linking;
mod planning;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use perch_catalog::Model;
use perch_models::Blueprint;
use perch_peers::{ModelIdentity, Problem, ProblemKind, ring};
use perch_residency::Part;
use serde::Serialize;

pub use planning::PeerCheck;

use crate::guard::Guard;
use crate::{Code, Failure, Kind, ModelSettings, PeerSettings, Pool, Result, Ticket};

/// How a model is split. It lasts for as long as the model is loaded that way, or a request wants it.
pub(crate) struct Split {
    /// The model's own version, and that of its first stage.
    model_version: u64,
    pub version: u64,
    identity: ModelIdentity,
    pub first_stage: Arc<Blueprint>,
    pub own_layers: Range<usize>,
    /// In order, each with its layers.
    lenders: Vec<(String, Range<usize>)>,
    key: String,
    is_lost: AtomicBool,
}

/// Some of a model's layers, counted from 1, and the other Mac concerned.
#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Stage {
    /// `None` for this Mac's own part of a model that it has split.
    pub peer: Option<String>,
    pub first_layer: usize,
    pub last_layer: usize,
}

impl Stage {
    fn new(peer: Option<&str>, layers: &Range<usize>) -> Self {
        Self { peer: peer.map(Into::into), first_layer: layers.start + 1, last_layer: layers.end }
    }
}

impl Split {
    pub fn stages(&self) -> Vec<Stage> {
        let lent = self.lenders.iter().map(|(url, layers)| Stage::new(Some(url), layers));
        [Stage::new(None, &self.own_layers)].into_iter().chain(lent).collect()
    }
}

/// Layers that this Mac runs for another.
#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Loan {
    pub model: String,
    #[serde(flatten)]
    pub stage: Stage,
    pub memory_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Sharing {
    /// From the command line. They beat the stored settings.
    pub flags: PeerSettings,
    /// By model key.
    splits: Mutex<HashMap<String, Weak<Split>>>,
    surveys: Mutex<HashMap<String, Arc<planning::LastSurvey>>>,
    /// By the name that residency knows each under.
    pub loans: Mutex<BTreeMap<String, (Loan, Vec<Part>)>>,
}

impl Sharing {
    pub fn new(flags: PeerSettings) -> Self {
        Self { flags, ..Self::default() }
    }
}

/// Residency knows a loan as a pinned model, under a name that no folder can give.
const LOAN_PREFIX: &str = "\0loan ";

pub(crate) fn is_loan(key: &str) -> bool {
    key.starts_with(LOAN_PREFIX)
}

fn may_split(model: &Model, settings: &ModelSettings) -> bool {
    matches!(model.kind(settings), Kind::Llm | Kind::Vlm)
        && settings.use_peers != Some(false)
        && model.streamed(settings).is_none()
}

impl Guard {
    pub fn peers(&self) -> PeerSettings {
        let peers = self.sharing.flags.over(&self.settings.get().peers);
        // Only a file that was edited by hand can fail this.
        peers.clone().checked().unwrap_or(peers)
    }

    /// The split that the model has, if its files, its settings and its peers still allow that.
    pub fn split_of(&self, model: &Model, settings: &ModelSettings) -> Option<Arc<Split>> {
        let split = self.sharing.splits.lock().get(&model.key)?.upgrade()?;
        let urls = self.peers().urls;
        let is_valid = split.model_version == model.version
            && !split.is_lost.load(Ordering::Relaxed)
            && split.lenders.iter().all(|(url, _)| urls.contains(url));
        (is_valid && may_split(model, settings)).then_some(split)
    }
}

impl Pool {
    /// Those in force, flags included.
    pub fn peers(&self) -> PeerSettings {
        self.guard.peers()
    }

    pub fn peer_flags(&self) -> &PeerSettings {
        &self.guard.sharing.flags
    }

    pub fn loans(&self) -> Vec<Loan> {
        self.guard.sharing.loans.lock().values().map(|(loan, _)| loan.clone()).collect()
    }

    async fn open_ring(&self) -> Result<()> {
        let (ticket, bytes @ 1..) = (Ticket::default(), ring::bytes_to_open()) else {
            return Ok(());
        };
        let opened = self.with_scratch(&ticket, None, bytes, "MLX's ring", ring::open).await?;
        opened.map_err(|error| {
            Code::DeviceError.because(format!("MLX's ring did not open: {error}."))
        })
    }
}

impl From<Problem> for Failure {
    fn from(Problem { kind, message, bytes }: Problem) -> Self {
        let code = match kind {
            ProblemKind::Passing | ProblemKind::Lasting => Code::DeviceError,
            ProblemKind::PromptTooLong => Code::PrefillMemoryExceeded,
            ProblemKind::OutOfMemory => Code::InsufficientMemory,
        };
        Self { code, message, bytes }
    }
}

impl From<Failure> for Problem {
    fn from(Failure { code, message, bytes }: Failure) -> Self {
        let kind = match code {
            Code::Overloaded | Code::DeviceError | Code::Cancelled => ProblemKind::Passing,
            Code::PrefillMemoryExceeded => ProblemKind::PromptTooLong,
            Code::InsufficientMemory => ProblemKind::OutOfMemory,
            _ => ProblemKind::Lasting,
        };
        Self { kind, message, bytes }
    }
}
