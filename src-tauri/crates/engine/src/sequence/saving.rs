//! Gives the cache what a sequence has computed.

use std::ops::Range;

use perch_cache::{BLOCK_TOKENS, Finished, Kind, State};
use perch_models::SequenceState;

use super::Sequence;
use crate::Error;

const CHECKPOINT_EVERY: usize = 4096;
/// The share of the RAM budget that one chat's checkpoints may take.
const CHECKPOINT_SHARE: u64 = 4;

/// A sequence's state, as the cache sees it.
pub(super) struct Stored(pub SequenceState);

fn readable<T>(pieces: mlx_rs::error::Result<T>) -> Option<T> {
    pieces.inspect_err(|error| tracing::warn!("a cache entry was not saved: {}", error.what())).ok()
}

impl State for Stored {
    fn block(&self, tokens: Range<usize>) -> Option<Vec<&[u8]>> {
        readable(self.0.block(tokens))
    }

    fn checkpoint(&self) -> Option<Vec<&[u8]>> {
        readable(self.0.checkpoint())
    }
}

impl Sequence {
    pub(super) fn checkpoints_kept(&self) -> usize {
        let each = self.decoder.costs().checkpoint_bytes(self.tokens.len()).max(1);
        (self.cache.usage().budgets.prefix_ram / CHECKPOINT_SHARE / each).clamp(4, 16) as usize
    }

    /// After a chunk of the prompt. Blocks can be cut from the state at any later time, but a
    /// checkpoint has to be taken now.
    pub fn checkpoint_is_due(&self) -> bool {
        let (done, last) = (self.done(), self.prefix.checkpointed);
        (last + 1..=self.prompt_tokens()).contains(&done)
            && (self.prefix.marks.contains(&done) || done >= last + CHECKPOINT_EVERY)
            && self.needs_checkpoints()
            && self.cache.keeps(Kind::Checkpoint)
            && !self.is_broken()
    }

    pub fn save_checkpoint(&mut self) {
        self.prefix.checkpointed = self.done();
        self.cache.put_checkpoint(
            &self.prefix.chain,
            self.done(),
            self.checkpoints_kept(),
            &self.state,
        );
    }

    /// Whether its state cannot be trusted.
    pub(super) fn is_broken(&self) -> bool {
        matches!(self.outcome, Some(Err(Error::Device(_))))
    }

    /// At its end. A short state is copied into the cache, and a long one is handed over as it is.
    pub fn save(&mut self) {
        // What came after a stop string was never shown.
        let shown = self.client.tokens_wanted().saturating_add(self.prompt_tokens());
        let (end, has_checkpoint) = match self.is_computing() {
            true => (self.done().min(shown), self.needs_checkpoints() && self.done() <= shown),
            false => (self.prefix.inherited, self.prefix.has_checkpoint),
        };
        let bytes = self.state.0.bytes();
        if end == 0 || self.is_broken() || !self.cache.keeps(Kind::Block) {
            return;
        }
        let chain = self.prefix.chain.first(end);
        if end > BLOCK_TOKENS && self.cache.can_hold(bytes) {
            // The cache's thread reads it, and must find it complete.
            readable(self.state.0.arrays().try_for_each(|array| array.eval()));
            let finished = Finished { chain, has_checkpoint, restored: self.prefix.restored };
            let reservation = self.job.reservation.split_off(bytes);
            let state = std::mem::replace(&mut self.state, Stored(SequenceState::default()));
            return self.cache.hold(finished, state, reservation);
        }
        if self.cache.put_blocks(&chain, 0..end, &self.state) && has_checkpoint {
            self.cache.put_checkpoint(&chain, end, self.checkpoints_kept(), &self.state);
        }
    }
}
