//! What a borrower orders, and what a lender reports.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelIdentity {
    /// The borrower's name for it. The lender's copy may have another.
    pub name: String,
    pub tensor_bytes: u64,
    /// Of its config and its tensors.
    pub digest: String,
    pub precision: String,
}

/// One sequence's part of a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepRow {
    pub sequence: u64,
    pub tokens: Vec<u32>,
    /// Each token's rope position.
    pub positions: Vec<[u32; 3]>,
    pub image_spans: Vec<Range<usize>>,
    pub wants_logits: bool,
    /// Every stage saves its checkpoints at the same tokens.
    pub saves_checkpoint: bool,
}

/// A link begins with `Survey`, which also ends it, or with `Load`. The loan lasts as long as the link.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    /// Asks how much memory it could lend, for this model if one is given.
    Survey(Option<ModelIdentity>),
    Load {
        model: ModelIdentity,
        layers: Range<usize>,
        borrower: String,
    },
    /// The lender restores at most `limit` tokens of the prompt from its own prefix cache. `images` are
    /// each view's tokens, with the symbol that stands for them there.
    Start {
        sequence: u64,
        prompt: Vec<u32>,
        images: Vec<(Range<usize>, u64)>,
        kv_bits: Option<u32>,
        limit: usize,
    },
    /// Another stage could restore only this much.
    Rewind {
        sequence: u64,
        limit: usize,
    },
    /// Its activations follow.
    Step(Vec<StepRow>),
    /// Only the reply's first `tokens` are cached.
    Close {
        sequence: u64,
        tokens: usize,
    },
    /// The borrower has given a step up.
    End,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Offer {
        bytes: u64,
    },
    Loaded,
    /// The lender will not or cannot go on, and ends the link.
    Refused(Problem),
    /// The sequence stands after `past` tokens, and has memory reserved for a step of `tokens`.
    Ready {
        sequence: u64,
        past: usize,
        tokens: usize,
    },
    /// It is done with a step, and has reported those of its sequences that are ready for the next.
    Stepped,
    /// It keeps the sequence until that is closed, so a step that is under way can still end.
    Failed {
        sequence: u64,
        problem: Problem,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProblemKind {
    /// Trying again may help.
    Passing,
    /// The user has to change something.
    Lasting,
    /// A prompt could never fit.
    PromptTooLong,
    OutOfMemory,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    /// In sentences.
    pub message: String,
    /// For a lack of memory: the bytes needed, and the most that could have been had.
    pub bytes: Option<(u64, u64)>,
}

impl ProblemKind {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { kind: self, message: message.into(), bytes: None }
    }
}

impl Problem {
    pub fn of_peer(self, url: &str) -> Self {
        Self { message: format!("Peer {url}: {}", self.message), ..self }
    }
}
