//! Saves a sequence's state in the prefix cache.

use std::ops::Range;

use perch_cache::{BLOCK_TOKENS, Finished, Kind, State};
use perch_models::SequenceState;

use super::Sequence;
use crate::Error;

const CHECKPOINT_EVERY: usize = 4096;
/// One chat's checkpoints may take the RAM budget divided by this.
const CHECKPOINT_SHARE: u64 = 4;

/// A sequence's state, as the cache sees it.
pub(super) struct CacheableState(pub SequenceState);

fn ok_or_warn<T>(pieces: mlx_rs::error::Result<T>) -> Option<T> {
    pieces.inspect_err(|error| tracing::warn!("a cache entry was not saved: {}", error.what())).ok()
}

impl State for CacheableState {
    fn block(&self, tokens: Range<usize>) -> Option<Vec<&[u8]>> {
        ok_or_warn(self.0.block(tokens))
    }

    fn checkpoint(&self) -> Option<Vec<&[u8]>> {
        ok_or_warn(self.0.checkpoint())
    }
}

impl Sequence {
    pub(super) fn checkpoints_kept(&self) -> usize {
        let each = self.costs.checkpoint_bytes(self.tokens.len()).max(1);
        (self.cache.usage().budgets.prefix_ram / CHECKPOINT_SHARE / each).clamp(4, 16) as usize
    }

    /// Asked after each prefill chunk. Blocks can be copied from the state at any later time, but a
    /// checkpoint exists only at this position.
    pub fn checkpoint_is_due(&self) -> bool {
        let (computed, last) = (self.computed(), self.prefix.checkpointed);
        (last + 1..=self.prompt_tokens()).contains(&computed)
            && (self.prefix.checkpoint_positions.contains(&computed)
                || computed >= last + CHECKPOINT_EVERY)
            && self.needs_checkpoints()
            && self.cache.keeps(Kind::Checkpoint)
            && !self.is_broken()
    }

    pub fn save_checkpoint(&mut self) {
        self.prefix.checkpointed = self.computed();
        self.cache.put_checkpoint(
            &self.prefix.chain,
            self.computed(),
            self.checkpoints_kept(),
            &self.state,
        );
    }

    /// Whether a step failed, which may have left its state half updated.
    pub(super) fn is_broken(&self) -> bool {
        matches!(self.outcome, Some(Err(Error::Device(_) | Error::Outage(_))))
    }

    /// Called when the sequence ends. A short state is copied into the cache, and a long one is
    /// handed over with no copy.
    pub fn save(&mut self) {
        // Tokens after a stop string never reached the client, so no later prompt will have them.
        let shown = self.client.tokens_wanted().saturating_add(self.prompt_tokens());
        let (end, has_checkpoint) = match self.is_computing() {
            true => {
                (self.computed().min(shown), self.needs_checkpoints() && self.computed() <= shown)
            }
            false => (self.prefix.inherited, self.prefix.has_checkpoint),
        };
        let bytes = self.state.0.bytes();
        if end == 0 || self.is_broken() || !self.cache.keeps(Kind::Block) {
            return;
        }
        let chain = self.prefix.chain.first(end);
        if end > BLOCK_TOKENS && self.cache.can_hold(bytes) {
            // The cache's thread reads the arrays, and cannot evaluate them itself.
            ok_or_warn(self.state.0.arrays().try_for_each(|array| array.eval()));
            let finished = Finished { chain, has_checkpoint, restored: self.prefix.restored };
            let reservation = self.job.reservation.split_off(bytes);
            let state =
                std::mem::replace(&mut self.state, CacheableState(SequenceState::default()));
            return self.cache.hold(finished, state, reservation);
        }
        if self.cache.put_blocks(&chain, 0..end, &self.state) && has_checkpoint {
            self.cache.put_checkpoint(&chain, end, self.checkpoints_kept(), &self.state);
        }
    }
}
