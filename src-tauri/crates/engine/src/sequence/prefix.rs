//! Starts a sequence from the longest cached prefix.

use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;

use perch_cache::{BLOCK_TOKENS, Chain, Hit, Kind, Piece, Query};
use perch_ledger::MIB;

use super::Sequence;
use super::delivery::Delivery;
use super::images::View;
use super::saving::Stored;
use crate::{Job, Result, schedule};

/// About a second of copying.
const RESTORE_BYTES_PER_STEP: u64 = 512 * MIB;
/// After this many restores have met a bad entry, the sequence starts cold.
const MAX_ATTEMPTS: usize = 3;

pub(super) struct Prefix {
    pub chain: Chain,
    phase: Phase,
    attempts: usize,
    /// How many of its tokens have their blocks in a state that it took over, and whether the rest
    /// of that state stands there too.
    pub inherited: usize,
    pub has_checkpoint: bool,
    /// How far its blocks are known to be sound in the cache, and where its last checkpoint is.
    pub restored: usize,
    pub checkpointed: usize,
    /// Where chunks must end, for a checkpoint to be taken.
    pub marks: BTreeSet<usize>,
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
            inherited: 0,
            has_checkpoint: false,
            restored: 0,
            checkpointed: 0,
            marks: BTreeSet::new(),
        }
    }

    /// Takes the finished state that the job has claimed, with its memory.
    pub fn take_over(&mut self, job: &mut Job) -> Option<Stored> {
        let (state, reservation, finished) = job.claim.take()?.take(&self.chain)?;
        job.reservation.merge(reservation);
        self.inherited = finished.chain.shared_with(&self.chain);
        self.has_checkpoint = finished.has_checkpoint && self.inherited == finished.chain.tokens();
        self.restored = finished.restored;
        Some(state)
    }

    pub fn next_mark(&self, done: usize) -> Option<usize> {
        self.marks.range(done + 1..).next().copied()
    }
}

impl Sequence {
    pub fn is_computing(&self) -> bool {
        matches!(self.prefix.phase, Phase::Computing)
    }

    pub fn is_unplanned(&self) -> bool {
        matches!(self.prefix.phase, Phase::Unplanned)
    }

    pub(super) fn needs_checkpoints(&self) -> bool {
        self.decoder.costs().needs_checkpoints()
    }

    fn mark(&mut self, position: usize) {
        if self.needs_checkpoints() {
            self.prefix.marks.insert(position);
        }
    }

    /// Has the cache cut what finished and running sequences can add to the query, and looks it up.
    fn look_up(&self, query: Query, others: &[&mut Sequence]) -> Hit {
        let mut shared = self.cache.branch_from_held(query);
        let sharing = others.iter().filter(|other| !other.is_broken()).map(|other| {
            (other.prefix.chain.shared_with(query.chain).min(other.done()).min(query.limit), other)
        });
        // Reading a running state may mean waiting for its step.
        if let Some((own, other)) = sharing.max_by_key(|(own, _)| *own)
            && own >= self.cache.find(query).tokens + schedule::WORTH_SHARING
        {
            self.cache.branch(query, own, &other.state);
            shared = shared.max(own);
        }
        let hit = self.cache.find(query);
        Hit { shared: hit.shared.max(shared), ..hit }
    }

    /// What [`Self::plan`] may add to MLX's memory, as it grows a state that was taken over.
    pub fn planning_estimate(&self) -> u64 {
        if self.state.0.tokens() > 0 {
            self.restoring_estimate() + self.estimate.taking_over()
        } else {
            0
        }
    }

    /// Decides where to start from, unless one of the first `older` of the `others` is about to
    /// compute a longer prefix of this one. Then it waits, and asks again at its next turn.
    pub fn plan(&mut self, others: &mut [&mut Sequence], older: usize) -> Result<()> {
        // The last token always runs, for its logits.
        let (limit, needs_checkpoint) = (self.tokens.len() - 1, self.needs_checkpoints());
        let (chain, own) = (&self.prefix.chain, self.prefix.inherited.min(limit));
        let is_cached = self.cache.keeps(Kind::Block);
        let mut hit = match is_cached && self.prefix.attempts < MAX_ATTEMPTS {
            true => self.look_up(Query { chain, limit, needs_checkpoint, own }, others),
            false => Hit::default(),
        };
        let continues =
            self.prefix.has_checkpoint && (hit.tokens..=limit).contains(&self.prefix.inherited);
        if continues {
            hit = Hit { start: own, tokens: own, pieces: Vec::new(), ..hit };
        }
        let ahead = others[..older].iter().map(|other| {
            let shared =
                other.prefix.chain.shared_with(chain).min(other.prompt_tokens()).min(limit);
            (other.done(), if is_cached && other.is_live() { shared } else { 0 })
        });
        if let Some((leader, position)) = schedule::leader(hit.tokens, ahead) {
            others[leader].mark(position);
            return Ok(());
        }

        if !continues {
            self.state.0.truncate(hit.start);
        }
        self.state.0.make_room(self.tokens.len(), self.decoder.costs())?;
        (self.prefix.inherited, self.prefix.has_checkpoint) = (hit.start, continues);
        self.prefix.restored = self.prefix.restored.min(hit.start);
        if !is_cached {
            self.prefix.phase = Phase::Computing;
            return Ok(());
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
            goal => Phase::Restoring { goal, restored: hit.start, pieces: pieces.collect() },
        };
        Ok(())
    }

    /// Whether the next piece of its restore is here.
    pub fn can_restore(&mut self) -> bool {
        let Phase::Restoring { pieces, .. } = &mut self.prefix.phase else { return false };
        pieces
            .front_mut()
            .is_none_or(|(delivery, _)| delivery.poll(&self.cache, &self.client).is_ready())
    }

    pub fn restoring_estimate(&self) -> u64 {
        self.estimate.restoring().saturating_sub(self.state.0.bytes())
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
                    &mut self.state.0,
                    &blob.bytes,
                    piece.stored,
                    piece.used,
                    reservation,
                )?,
                _ => decoder.read_checkpoint(&mut self.state.0, &blob.bytes, *goal, reservation)?,
            }
            if piece.kind == Kind::Block {
                if self.prefix.restored >= *restored {
                    self.prefix.restored = *restored + piece.used;
                }
                if *goal > BLOCK_TOKENS {
                    self.cache.restored(piece.key);
                }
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
            (self.prefix.phase, self.prefix.attempts) =
                (Phase::Unplanned, self.prefix.attempts + 1);
            return Ok(());
        }
        decoder.resume(
            &mut self.state.0,
            tokens,
            self.job.prompt.images.iter().flat_map(|image| &image.slots),
        );
        (self.prefix.phase, self.prefix.checkpointed) = (Phase::Computing, tokens);
        self.stats.cached_tokens = tokens;
        self.advanced();
        Ok(())
    }
}
