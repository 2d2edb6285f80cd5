//! A long request's state stays where it is when the request ends, and counts as cache. A request
//! that continues it takes it over. It is cut into blocks only on its way to disk, or for a request
//! that branches from it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_ledger::Reservation;

use crate::{BLOCK_TOKENS, Chain, Kind, Label};

/// A sequence's state, as the bytes of cache entries. The pieces of each are laid end to end.
pub trait State: Any + Send {
    fn block(&self, tokens: Range<usize>) -> Option<Vec<&[u8]>>;
    fn checkpoint(&self) -> Option<Vec<&[u8]>>;
}

/// What is known of a finished request's state.
#[derive(Debug, Clone)]
pub struct Finished {
    /// It holds the state of all these symbols.
    pub chain: Chain,
    /// It has state beside its blocks, and that is valid at the chain's end.
    pub has_checkpoint: bool,
    /// Files of the tokens before this are known to be sound. Later ones had to be computed, so any
    /// files of them are written again.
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
    /// How many of its entries the disk's thread is done with.
    pub written: usize,
    /// Evicted, and kept only until it is written.
    pub is_leaving: bool,
}

impl Held {
    fn blocks(&self) -> usize {
        self.finished.chain.tokens().div_ceil(BLOCK_TOKENS)
    }

    pub fn is_unwritten(&self) -> bool {
        self.written < self.blocks() + usize::from(self.finished.has_checkpoint)
    }

    /// The next entry to write, and the tokens that it has if it is a block.
    pub fn next_entry(&self) -> (Label, Option<Range<usize>>) {
        let (chain, start) = (&self.finished.chain, self.written * BLOCK_TOKENS);
        let end = chain.tokens().min(start + BLOCK_TOKENS);
        match self.written < self.blocks() {
            true => (chain.label(Kind::Block, end), Some(start..end)),
            false => (chain.label(Kind::Checkpoint, end), None),
        }
    }

    /// Where its blocks stop being known to be on disk or in RAM.
    pub fn sound(&self) -> usize {
        self.finished
            .restored
            .max(self.written.saturating_mul(BLOCK_TOKENS))
            .min(self.finished.chain.tokens())
    }
}
