//! Starts a sequence from the longest cached prefix.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Poll;

use perch_cache::{BLOCK_TOKENS, Chain, Hit, Kind, Piece, Query};
use perch_ledger::MIB;

use super::Sequence;
use super::fetch::CacheFetch;
use super::images::View;
use super::saving::CacheableState;
use crate::{Job, Result, prefix_key, schedule};

/// About a second of copying.
const RESTORE_BYTES_PER_STEP: u64 = 512 * MIB;
/// After this many restores have hit a missing or damaged entry, the sequence prefills from the
/// start.
const MAX_ATTEMPTS: usize = 3;

pub(super) struct Prefix {
    pub chain: Chain,
    phase: Phase,
    attempts: usize,
    /// The most tokens to restore, if another stage of a split model has no more.
    limit: usize,
    /// How many tokens of its KV cache came with a held state that it took over. `has_checkpoint`
    /// says whether that state's sliding-window and recurrent parts are at the same position.
    pub inherited: usize,
    pub has_checkpoint: bool,
    /// How many tokens have blocks in the cache that are known to be good. `checkpointed` is the
    /// position of its last checkpoint.
    pub restored: usize,
    pub checkpointed: usize,
    /// Positions at which a prefill chunk must end, so that a checkpoint can be saved.
    pub checkpoint_positions: BTreeSet<usize>,
}

enum Phase {
    Unplanned,
    Restoring { goal: usize, restored: usize, pieces: VecDeque<(CacheFetch, Piece)> },
    Computing,
}

impl Prefix {
    pub fn new(job: &Job, images: &[(Range<usize>, u64)]) -> Self {
        let mut symbols: Vec<u64> = job.prompt.tokens.iter().map(|&token| token.into()).collect();
        images.iter().for_each(|(slots, symbol)| symbols[slots.clone()].fill(*symbol));
        Self {
            chain: Chain::new(prefix_key(job.model_key, job.kv_bits), symbols),
            phase: Phase::Unplanned,
            attempts: 0,
            limit: job.lent.as_ref().map_or(usize::MAX, |lent| lent.limit),
            inherited: 0,
            has_checkpoint: false,
            restored: 0,
            checkpointed: 0,
            checkpoint_positions: BTreeSet::new(),
        }
    }

    /// Takes the finished state that the job has claimed, with its memory.
    pub fn take_over(&mut self, job: &mut Job) -> Option<CacheableState> {
        let (state, reservation, finished) = job.claim.take()?.take(&self.chain)?;
        job.reservation.merge(reservation);
        self.inherited = finished.chain.shared_with(&self.chain);
        self.has_checkpoint = finished.has_checkpoint && self.inherited == finished.chain.tokens();
        self.restored = finished.restored;
        Some(state)
    }

    pub fn next_checkpoint(&self, computed: usize) -> Option<usize> {
        self.checkpoint_positions.range(computed + 1..).next().copied()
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
        self.costs.needs_checkpoints()
    }

    fn checkpoint_at(&mut self, position: usize) {
        if self.needs_checkpoints() {
            self.prefix.checkpoint_positions.insert(position);
        }
    }

    /// Looks the query up, after copying into the cache any blocks that it can use from held states
    /// and running sequences.
    fn look_up(&self, query: Query, others: &[&mut Sequence]) -> Hit {
        let mut shared = self.cache.branch_from_held(query);
        let sharing = others.iter().filter(|other| !other.is_broken()).map(|other| {
            (
                other.prefix.chain.shared_with(query.chain).min(other.computed()).min(query.limit),
                other,
            )
        });
        // Reading a running sequence's state may wait for the device, so it has to gain enough.
        if let Some((own, other)) = sharing.max_by_key(|(own, _)| *own)
            && own >= self.cache.find(query).tokens + schedule::MIN_SHARED_TOKENS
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
            self.restoring_estimate() + self.estimate.takeover_bytes()
        } else {
            0
        }
    }

    /// Chooses the cached prefix to start from. If an older sequence (one of the first `older` in
    /// `others`) is about to compute a longer one, it stays unplanned and tries again next round.
    pub fn plan(&mut self, others: &mut [&mut Sequence], older: usize) -> Result<()> {
        // The last token always runs, for its logits.
        let (limit, needs_checkpoint) =
            (self.prefix.limit.min(self.tokens.len() - 1), self.needs_checkpoints());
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
        // On a lender it is the borrower that has waited.
        let ahead = others[..older].iter().filter(|_| !self.is_lent()).map(|other| {
            let shared =
                other.prefix.chain.shared_with(chain).min(other.prompt_tokens()).min(limit);
            (other.computed(), if is_cached && other.is_live() { shared } else { 0 })
        });
        if let Some((leader, position)) = schedule::leader(hit.tokens, ahead) {
            others[leader].checkpoint_at(position);
            return Ok(());
        }

        if !continues {
            self.state.0.truncate(hit.start);
        }
        self.state.0.make_room(self.tokens.len(), &self.costs)?;
        (self.prefix.inherited, self.prefix.has_checkpoint) = (hit.start, continues);
        self.prefix.restored = self.prefix.restored.min(hit.start);
        if !is_cached {
            self.prefix.phase = Phase::Computing;
            return Ok(());
        }
        let (prompt, kept) = (&self.job.prompt, self.checkpoints_kept());
        let branch_point =
            Some(hit.shared).filter(|&shared| shared >= hit.tokens + schedule::MIN_SHARED_TOKENS);
        for position in schedule::checkpoint_positions(
            &prompt.turn_ends,
            prompt.reply_start.min(self.tokens.len() - 1),
            kept,
        )
        .into_iter()
        .chain(branch_point)
        {
            self.checkpoint_at(position);
        }
        let pieces = hit.pieces.into_iter().map(|mut piece| {
            (
                piece
                    .blob
                    .take()
                    .map_or(CacheFetch::NotStarted(piece.key), |blob| CacheFetch::Done(Some(blob))),
                piece,
            )
        });
        self.prefix.phase = match hit.tokens {
            0 => Phase::Computing,
            goal => Phase::Restoring { goal, restored: hit.start, pieces: pieces.collect() },
        };
        Ok(())
    }

    /// Gives up a restored prefix, and plans again for one of at most `limit` tokens.
    pub fn rewind(&mut self, limit: usize) {
        let (inherited, has_checkpoint) = (self.computed(), self.needs_checkpoints());
        let prefix = &mut self.prefix;
        (prefix.phase, prefix.limit, prefix.checkpointed) = (Phase::Unplanned, limit, 0);
        (prefix.inherited, prefix.has_checkpoint) = (inherited, has_checkpoint);
        (self.views, self.stats.cached_tokens) = (View::all_of(&self.job), 0);
        self.set_lent_ready(false);
    }

    /// Whether the next cache entry to restore has been read.
    pub fn can_restore(&mut self) -> bool {
        let Phase::Restoring { pieces, .. } = &mut self.prefix.phase else { return false };
        pieces.front_mut().is_none_or(|(fetch, _)| fetch.poll(&self.cache, &self.client).is_ready())
    }

    pub fn restoring_estimate(&self) -> u64 {
        self.estimate.restore_bytes().saturating_sub(self.state.0.bytes())
    }

    /// Copies the cache entries that have been read into the state.
    pub fn restore(&mut self) -> Result<()> {
        let Phase::Restoring { goal, restored, pieces } = &mut self.prefix.phase else {
            return Ok(());
        };
        let (decoder, reservation, mut copied) = (&self.decoder, &self.job.reservation, 0);
        while let Some((fetch, piece)) = pieces.front_mut() {
            let Poll::Ready(blob) = fetch.poll(&self.cache, &self.client) else { return Ok(()) };
            let size = match piece.kind {
                Kind::Block => self.costs.block_bytes(piece.stored),
                _ => self.costs.checkpoint_bytes(*goal),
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

        // The blocks before a bad entry are still usable, unless the model needs the checkpoint
        // too.
        let tokens = *restored;
        if !pieces.is_empty() && self.needs_checkpoints() {
            (self.prefix.phase, self.prefix.attempts) =
                (Phase::Unplanned, self.prefix.attempts + 1);
            return Ok(());
        }
        decoder.resume(&mut self.state.0, tokens, &self.job.prompt.images);
        (self.prefix.phase, self.prefix.checkpointed) = (Phase::Computing, tokens);
        self.stats.cached_tokens = tokens;
        self.advanced();
        Ok(())
    }
}
