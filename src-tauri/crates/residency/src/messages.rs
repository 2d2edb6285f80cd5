//! What goes into [`crate::step`], and what comes out. Models are named by their catalog keys.

use std::collections::BTreeMap;
use std::time::Duration;

use perch_ledger::{Ceiling, Shortfall};

use crate::ceiling::{Limits, SystemReading};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    Tokenizer,
    /// The language model. A model is on while this is in memory.
    Text,
    Tower,
    Drafter,
}

/// A piece of a model that is loaded and freed by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub component: Component,
    /// Differs between models, and changes with a model's files.
    pub version: u64,
    /// The bytes reserved while it loads, and afterwards.
    pub peak: u64,
    pub resident: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A request's body or image files. It is the only memory that a request holds while it waits.
    Input(u64),
    /// Memory for a short piece of work, such as tokenizing.
    Scratch(u64),
    /// The tokenizer, to write a prompt with.
    Prepare,
    /// The parts alone.
    Load,
    /// The parts, and the KV cache and activations of a prefill. A cached state that the request
    /// will take over stands in for `credit` of the `bytes`.
    Run { bytes: u64, credit: u64 },
}

/// One thing that a request wants. It waits or is held until it is released.
#[derive(Debug, Clone, PartialEq)]
pub struct Ask {
    pub id: u64,
    /// Shared by all the asks of a request. Tickets are numbered in order of arrival.
    pub ticket: u64,
    /// Empty for work that needs none.
    pub model: String,
    pub need: Need,
    pub parts: Vec<Part>,
    /// It is refused rather than have a model unloaded for it.
    pub spares_models: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Config {
    pub limits: Limits,
    /// Requests that run at once on one model.
    pub max_running: usize,
    /// How old the system's figures may be.
    pub lag: Duration,
    /// Those of [`crate::State::models_in_play`] that are on disk.
    pub models: BTreeMap<String, ModelConfig>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModelConfig {
    /// What its files and settings call for now.
    pub parts: Vec<Part>,
    pub is_pinned: bool,
    pub ttl: Option<Duration>,
}

/// How long a client wants a model to stay in memory after its last request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    /// Since any fixed moment.
    pub now: Duration,
    pub system: SystemReading,
    /// What MLX and the caches hold. Unlike the system's figures, it never lags.
    pub allocated: u64,
    /// Set aside for a step's working memory, and for what nothing estimates.
    pub headroom: u64,
    /// The ledger's total.
    pub reserved: u64,
    /// The part of `reserved` that the caches would give up.
    pub cached: u64,
}

#[derive(Debug, Clone)]
pub enum Event {
    Asked(Ask),
    /// An input that was granted now takes only this much.
    Shrunk {
        ask: u64,
        bytes: u64,
    },
    /// Its work ended, or was cancelled.
    Released(u64),
    Loaded(Part),
    LoadFailed(Part),
    TurnedOff(String),
    /// Replaces the model's `ttl` until it is unloaded. Nothing happens if it is not in memory.
    KeptAlive(String, KeepAlive),
    /// One [`Action::Unload`] or [`Action::ShrinkCaches`] is complete.
    Freed,
    /// The settings or the catalog changed.
    Configured(Config),
    /// No running reply can grow until this many bytes are free.
    ReplyStalled(u64),
    /// A memory reading, which is also the clock's tick.
    Read(Reading),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Reserve `bytes` for the ask, and let it go on.
    Admit {
        ask: u64,
        bytes: u64,
    },
    Refuse {
        ask: u64,
        refusal: Refusal,
    },
    /// Reserve the part's peak, and start loading it.
    Load {
        ask: u64,
        part: Part,
    },
    /// Free the parts, or cancel their loads.
    Unload {
        model: String,
        parts: Vec<Part>,
        cause: Cause,
    },
    ShrinkCaches {
        bytes: u64,
        cause: Cause,
    },
    /// Perch is over its ceiling, with nothing idle left to give up.
    Pause(Shortfall),
    Resume,
    AbortNewest(Shortfall),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Cause {
    /// To make room for this ask.
    Room(u64),
    Pressure,
    StalledReply,
    Expired(Duration),
    /// Its files changed or went away while it was on.
    Outdated,
    /// It was turned off or failed, or no setting or request calls for it any more.
    Unwanted,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Refusal {
    /// It would not fit even with all other requests over and all unpinned models unloaded.
    TooLarge(Shortage),
    /// It would fit, but for the memory that other programs hold.
    Crowded(Shortage),
    /// It held an input that others were waiting for, or nothing that ran could free its memory.
    Stuck,
    QueueFull,
    TimedOut,
    TurnedOff,
    /// The model's files changed while it waited.
    Outdated,
    LoadFailed(Part),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Shortage {
    /// The parts that are not loaded, and what the ask needs beside them.
    pub missing: Vec<Part>,
    pub work: u64,
    /// The most that could be free for those.
    pub most: u64,
    pub ceiling: Ceiling,
}

impl Action {
    /// What must be reserved before any other thread can take it.
    pub fn reserves(&self) -> u64 {
        match self {
            Self::Admit { bytes, .. } => *bytes,
            Self::Load { part, .. } => part.peak,
            _ => 0,
        }
    }
}

impl Part {
    pub fn peak_of(parts: &[Self]) -> u64 {
        parts.iter().map(|part| part.peak).sum()
    }

    pub fn resident_of(parts: &[Self]) -> u64 {
        parts.iter().map(|part| part.resident).sum()
    }

    /// The most that is held, first to load them and then to do `work`.
    pub fn with_work(parts: &[Self], work: u64) -> u64 {
        Self::peak_of(parts).max(Self::resident_of(parts).saturating_add(work))
    }
}

impl Need {
    pub(crate) fn bytes(self) -> u64 {
        match self {
            Self::Input(bytes) | Self::Scratch(bytes) | Self::Run { bytes, .. } => bytes,
            Self::Prepare | Self::Load => 0,
        }
    }

    pub(crate) fn is_input(self) -> bool {
        matches!(self, Self::Input(_))
    }

    pub(crate) fn is_run(self) -> bool {
        matches!(self, Self::Run { .. })
    }

    pub(crate) fn uses_weights(self) -> bool {
        matches!(self, Self::Load | Self::Run { .. })
    }
}
