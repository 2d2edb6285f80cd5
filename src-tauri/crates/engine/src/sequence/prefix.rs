//! Starts a sequence from the longest cached prefix, and caches what it computes.

use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;

use perch_cache::{BLOCK_TOKENS, Chain, Hit, Kind, Piece};
use perch_ledger::MIB;

use super::delivery::Delivery;
use super::images::View;
use super::{Sequence, saved};
use crate::{Job, Result, schedule};

/// About a second of copying.
const RESTORE_BYTES_PER_STEP: u64 = 512 * MIB;
/// After this many restores have met a bad entry, the sequence starts cold.
const MAX_ATTEMPTS: usize = 3;
const CHECKPOINT_EVERY: usize = 4096;
/// The share of the RAM budget that one chat's checkpoints may take.
const CHECKPOINT_SHARE: u64 = 4;

pub(super) struct Prefix {
    pub chain: Chain,
    phase: Phase,
    attempts: usize,
    /// How far its blocks are in the cache, and where its last checkpoint is.
    saved: usize,
    checkpointed: usize,
    /// The cache turned a block down. It is not asked again until the sequence ends.
    was_refused: bool,
    /// Where chunks must end, for a checkpoint to be taken.
    marks: BTreeSet<usize>,
}

enum Phase {
    Unplanned,
    Restoring { goal: usize, restored: usize, pieces: VecDeque<(Delivery, Piece)> },
    Computing,
}

impl Prefix {
    pub fn new(job: &Job, views: &[View]) -> Self {
        let mut symbols: Vec<u64> = job.prompt.tokens.iter().map(|&token| token.into()).collect();
        views.iter().for_each(|view| symbols[view.slots.clone()].fill(view.key.symbol()));
        Self {
            chain: Chain::new(job.model_key, symbols),
            phase: Phase::Unplanned,
            attempts: 0,
            saved: 0,
            checkpointed: 0,
            was_refused: false,
            marks: BTreeSet::new(),
        }
    }

    pub fn next_mark(&self, done: usize) -> Option<usize> {
        self.marks.range(done + 1..).next().copied()
    }
}

impl Sequence {
    pub fn is_computing(&self) -> bool {
        matches!(self.prefix.phase, Phase::Computing)
    }

    fn needs_checkpoints(&self) -> bool {
        self.decoder.costs().needs_checkpoints()
    }

    fn checkpoints_kept(&self) -> usize {
        let each = self.decoder.costs().checkpoint_bytes(self.tokens.len()).max(1);
        (self.cache.usage().budgets.prefix_ram / CHECKPOINT_SHARE / each).clamp(4, 16) as usize
    }

    fn mark(&mut self, position: usize) {
        if self.needs_checkpoints() {
            self.prefix.marks.insert(position);
        }
    }

    /// Decides where to start from, unless one of the `older` sequences is about to compute a
    /// longer prefix of this one. Then it waits, and asks again at its next turn.
    pub fn plan(&mut self, older: &mut [&mut Sequence]) {
        if !matches!(self.prefix.phase, Phase::Unplanned) {
            return;
        }
        if !self.cache.keeps(Kind::Block) {
            self.prefix.phase = Phase::Computing;
            return;
        }
        // The last token always runs, for its logits.
        let limit = self.tokens.len() - 1;
        let hit = match self.prefix.attempts < MAX_ATTEMPTS {
            true => self.cache.find(&self.prefix.chain, limit, self.needs_checkpoints()),
            false => Hit::default(),
        };
        let others = older.iter().map(|other| {
            (
                other.done(),
                other
                    .prefix
                    .chain
                    .shared_with(&self.prefix.chain)
                    .min(other.prompt_tokens())
                    .min(limit),
            )
        });
        if let Some((leader, position)) = schedule::leader(hit.tokens, others) {
            return older[leader].mark(position);
        }

        let (prompt, kept) = (&self.job.prompt, self.checkpoints_kept());
        let parting =
            Some(hit.shared).filter(|&shared| shared >= hit.tokens + schedule::WORTH_SHARING);
        for position in
            schedule::checkpoint_marks(&prompt.turn_ends, prompt.reply_start.min(limit), kept)
                .into_iter()
                .chain(parting)
        {
            self.mark(position);
        }
        let pieces = hit.pieces.into_iter().map(|mut piece| {
            (
                piece
                    .blob
                    .take()
                    .map_or(Delivery::Unasked(piece.key), |blob| Delivery::Arrived(Some(blob))),
                piece,
            )
        });
        self.prefix.phase = match hit.tokens {
            0 => Phase::Computing,
            goal => Phase::Restoring { goal, restored: 0, pieces: pieces.collect() },
        };
    }

    /// Whether the next piece of its restore is here.
    pub fn can_restore(&mut self) -> bool {
        let Phase::Restoring { pieces, .. } = &mut self.prefix.phase else { return false };
        pieces
            .front_mut()
            .is_none_or(|(delivery, _)| delivery.poll(&self.cache, &self.client).is_ready())
    }

    pub fn restoring_price(&self) -> u64 {
        self.price.restoring().saturating_sub(self.state.bytes())
    }

    /// Copies the pieces that are here into the state.
    pub fn restore(&mut self) -> Result<()> {
        let Phase::Restoring { goal, restored, pieces } = &mut self.prefix.phase else {
            return Ok(());
        };
        let (decoder, reservation, mut copied) = (&self.decoder, &self.job.reservation, 0);
        while let Some((delivery, piece)) = pieces.front_mut() {
            let Poll::Ready(blob) = delivery.poll(&self.cache, &self.client) else { return Ok(()) };
            let size = match piece.kind {
                Kind::Block => decoder.costs().block_bytes(piece.stored),
                _ => decoder.costs().checkpoint_bytes(*goal),
            };
            let Some(blob) = blob.filter(|blob| blob.bytes.len() as u64 == size) else { break };
            match piece.kind {
                Kind::Block => decoder.read_block(
                    &mut self.state,
                    &blob.bytes,
                    piece.stored,
                    piece.used,
                    reservation,
                )?,
                _ => decoder.read_checkpoint(&mut self.state, &blob.bytes, *goal, reservation)?,
            }
            *restored += piece.used;
            pieces.pop_front();
            copied += size;
            if copied >= RESTORE_BYTES_PER_STEP {
                return Ok(());
            }
        }

        // Blocks are of use up to a bad one; without its checkpoint, none is.
        let tokens = *restored;
        if !pieces.is_empty() && self.needs_checkpoints() {
            self.state =
                perch_models::SequenceState::new(decoder.costs(), self.tokens.len(), reservation);
            (self.prefix.phase, self.prefix.attempts) =
                (Phase::Unplanned, self.prefix.attempts + 1);
            return Ok(());
        }
        decoder.resume(
            &mut self.state,
            tokens,
            self.job.prompt.images.iter().flat_map(|image| &image.slots),
        );
        (self.prefix.phase, self.prefix.saved, self.prefix.checkpointed) =
            (Phase::Computing, tokens, tokens);
        self.stats.cached_tokens = tokens;
        self.advanced();
        Ok(())
    }

    /// Stores what is due: every chunk of the prompt, each whole block of the reply, and at the
    /// end all the rest.
    pub fn save(&mut self, is_ending: bool) {
        let (done, costs) = (self.done(), self.decoder.costs());
        let checkpoint_is_due = self.needs_checkpoints()
            && done > self.prefix.checkpointed
            && (is_ending
                || self.prefix.marks.contains(&done)
                || done >= self.prefix.checkpointed + CHECKPOINT_EVERY);
        let is_due = is_ending
            || checkpoint_is_due
            || done <= self.prompt_tokens()
            || done / BLOCK_TOKENS > self.prefix.saved / BLOCK_TOKENS;
        if !is_due || !self.is_computing() || self.prefix.was_refused && !is_ending {
            return;
        }
        let kept = self.checkpoints_kept();
        let (prefix, state) = (&mut self.prefix, &self.state);
        while prefix.saved < done {
            let start = prefix.saved / BLOCK_TOKENS * BLOCK_TOKENS;
            let end = done.min(start + BLOCK_TOKENS);
            let bytes = costs.block_bytes(end - start);
            prefix.was_refused = !self.cache.put_block(&prefix.chain, end, bytes, |out| {
                saved(state.write_block(start..end, out))
            });
            if prefix.was_refused {
                return;
            }
            prefix.saved = end;
        }
        if checkpoint_is_due {
            let bytes = costs.checkpoint_bytes(done);
            self.cache.put_checkpoint(&prefix.chain, done, kept, bytes, |out| {
                saved(state.write_checkpoint(out))
            });
            prefix.checkpointed = done;
        }
    }
}
