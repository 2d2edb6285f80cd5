//! A *held* state is the KV cache and recurrent state of a finished request, left in MLX's memory
//! and counted as cache. A request that continues it takes it over with no copy. It is split into
//! blocks only to be written to disk, or for a request that branches from it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_ledger::Reservation;

use crate::{BLOCK_TOKENS, Chain, Kind, Label};

/// A sequence's state, seen as the bytes of cache entries. An entry is its slices, concatenated.
pub trait State: Any + Send {
    fn block(&self, tokens: Range<usize>) -> Option<Vec<&[u8]>>;
    fn checkpoint(&self) -> Option<Vec<&[u8]>>;
}

/// What is known of a finished request's state.
#[derive(Debug, Clone)]
pub struct Finished {
    /// The tokens and images that the state covers.
    pub chain: Chain,
    /// The model also has sliding-window or recurrent state, and that is valid at the chain's end.
    pub has_checkpoint: bool,
    /// How many tokens were restored from the cache, which proves their files good. Later tokens
    /// had to be computed, so any files for them are written again.
    pub restored: usize,
}

/// `None` once it has been taken over.
type Contents = Mutex<Option<(Box<dyn State>, Reservation)>>;

#[derive(Clone)]
pub(crate) struct Held {
    pub finished: Finished,
    pub contents: Arc<Contents>,
    pub bytes: u64,
    pub rank: u64,
    /// How many of its entries the disk thread has written or skipped.
    pub written: usize,
    /// Evicted, and kept only until it is written.
    pub is_evicting: bool,
}

impl Held {
    fn blocks(&self) -> usize {
        self.finished.chain.tokens().div_ceil(BLOCK_TOKENS)
    }

    pub fn is_unwritten(&self) -> bool {
        self.written < self.blocks() + usize::from(self.finished.has_checkpoint)
    }

    /// The label of the next entry to write and, if that is a block, its range of tokens.
    pub fn next_entry(&self) -> (Label, Option<Range<usize>>) {
        let (chain, start) = (&self.finished.chain, self.written * BLOCK_TOKENS);
        let end = chain.tokens().min(start + BLOCK_TOKENS);
        match self.written < self.blocks() {
            true => (chain.label(Kind::Block, end), Some(start..end)),
            false => (chain.label(Kind::Checkpoint, end), None),
        }
    }

    /// How many of its first tokens are known to have good blocks on disk or in RAM.
    pub fn verified_tokens(&self) -> usize {
        self.finished
            .restored
            .max(self.written.saturating_mul(BLOCK_TOKENS))
            .min(self.finished.chain.tokens())
    }
}
