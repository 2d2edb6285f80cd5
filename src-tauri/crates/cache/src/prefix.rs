//! Finds the longest cached prefix of a sequence, and stores blocks and checkpoints.

use std::ops::Range;
use std::sync::Arc;

use crate::index::{Entry, Index};
use crate::key::common_length;
use crate::{BLOCK_TOKENS, Blob, Cache, Chain, Key, Kind, Label, State};

#[derive(Debug, Clone, Copy)]
pub struct Query<'a> {
    pub chain: &'a Chain,
    /// The most symbols that may be restored.
    pub limit: usize,
    pub needs_checkpoint: bool,
    /// How many symbols the caller already has the KV cache for.
    pub own: usize,
}

/// An entry to restore from. `blob` is set if it is in RAM, and keeps it from being freed.
#[derive(Debug)]
pub struct Piece {
    pub kind: Kind,
    pub key: Key,
    pub blob: Option<Arc<Blob>>,
    /// For a block: how many tokens it holds and, in `used`, how many of them match.
    pub stored: usize,
    pub used: usize,
}

#[derive(Debug, Default)]
pub struct Hit {
    /// The position at which the pieces start. The caller keeps its own KV cache up to there.
    pub start: usize,
    /// The position that a sequence reaches by restoring the pieces.
    pub tokens: usize,
    /// How far the blocks match. It exceeds `tokens` if there is no checkpoint at that position.
    pub shared: usize,
    /// The blocks in order, then the checkpoint if one is needed.
    pub pieces: Vec<Piece>,
}

fn piece((key, entry): (Key, &Entry), used: usize) -> Piece {
    Piece {
        kind: entry.label.kind,
        key,
        blob: entry.blob.clone(),
        stored: entry.label.symbols.len(),
        used,
    }
}

/// The cached entries along a chain.
#[derive(Default)]
struct Path {
    /// In order. A block may be missing where the caller has the KV cache itself.
    blocks: Vec<Option<Piece>>,
    /// Each with its position, in order.
    checkpoints: Vec<(usize, Piece)>,
    shared: usize,
}

impl Index {
    fn of_kind(&self, parent: &Key, kind: Kind) -> impl Iterator<Item = (Key, &Entry)> {
        self.children(parent).filter(move |(_, entry)| entry.label.kind == kind)
    }

    /// The child block of `parent` with the longest common prefix with `wanted`.
    pub(crate) fn best_block(&self, parent: &Key, wanted: &[u64]) -> Option<Piece> {
        let matching = |entry: &Entry| common_length(&entry.label.symbols, wanted);
        let blocks = self.of_kind(parent, Kind::Block);
        let best = blocks.max_by_key(|(_, entry)| (matching(entry), entry.blob.is_some()))?;
        Some(piece(best, matching(best.1))).filter(|piece| piece.used > 0)
    }

    /// Looks up the first `end` symbols. The first `own` count as cached, whether or not they are.
    fn walk(&self, chain: &Chain, end: usize, own: usize) -> Path {
        let mut path = Path::default();
        for (parent, wanted) in chain.blocks(end) {
            let (best, start) = (self.best_block(&parent, wanted), path.shared);
            let own = own.saturating_sub(start).min(wanted.len());
            let used = best.as_ref().map_or(0, |best| best.used).max(own);
            let within = self
                .of_kind(&parent, Kind::Checkpoint)
                .filter(|(_, entry)| wanted[..used].starts_with(&entry.label.symbols));
            path.checkpoints
                .extend(within.map(|found| (start + found.1.label.symbols.len(), piece(found, 0))));
            path.blocks.push(best);
            path.shared += used;
            if used < BLOCK_TOKENS {
                break;
            }
        }
        path.checkpoints.sort_by_key(|(position, _)| *position);
        path
    }

    /// How far stored blocks continue from `start`, up to `end`.
    pub(crate) fn stored(&self, chain: &Chain, start: usize, end: usize) -> usize {
        self.walk(chain, end, start).shared.max(start)
    }

    /// Marks the blocks as just used. Returns the rank for an entry that follows them.
    fn touch_all(&mut self, blocks: &[Option<Piece>]) -> u64 {
        let stamp = self.stamp();
        for (depth, block) in (0..).zip(blocks) {
            block.iter().for_each(|block| self.touch(block.key, stamp - depth));
        }
        stamp - blocks.len() as u64
    }

    /// Removes the partial blocks that are a prefix of this one.
    pub(crate) fn remove_superseded(&mut self, label: &Label) {
        let is_superseded = |(_, entry): &(Key, &Entry)| {
            let own = &entry.label.symbols;
            own.len() < label.symbols.len() && label.symbols.starts_with(own)
        };
        let superseded = self.of_kind(&label.parent, Kind::Block).filter(is_superseded);
        superseded
            .map(|(key, _)| key)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| self.remove(key));
    }
}

impl Cache {
    /// The longest prefix of the query that can be restored.
    pub fn find(&self, Query { chain, limit, needs_checkpoint, own }: Query) -> Hit {
        let mut index = self.0.index.lock();
        let Path { mut blocks, mut checkpoints, shared } = index.walk(chain, limit, own);
        let (tokens, checkpoint) = match checkpoints.pop() {
            _ if !needs_checkpoint => (shared, None),
            Some((position, piece)) => (position, Some(piece)),
            None => (0, None),
        };
        blocks.truncate(tokens.div_ceil(BLOCK_TOKENS));
        let rank = index.touch_all(&blocks);
        checkpoint.iter().for_each(|checkpoint| index.touch(checkpoint.key, rank));
        // A block is restored from its first token.
        let start = if tokens <= own { tokens } else { own / BLOCK_TOKENS * BLOCK_TOKENS };
        let mut pieces: Vec<Piece> =
            blocks.into_iter().skip(start.div_ceil(BLOCK_TOKENS)).flatten().collect();
        if let Some(last) = pieces.last_mut() {
            last.used = (tokens - 1) % BLOCK_TOKENS + 1;
        }
        pieces.extend(checkpoint);
        Hit { start, tokens, shared, pieces }
    }

    /// Copies out of `state` the blocks that give the query a longer hit. The state and the query
    /// have `shared` symbols in common.
    pub fn branch(&self, query: Query, shared: usize, state: &dyn State) {
        let with_state = self.find(Query { own: shared, ..query });
        if with_state.tokens > self.find(query).tokens {
            let stored = self.0.index.lock().stored(query.chain, query.own, shared);
            self.put_blocks(query.chain, stored..with_state.tokens.min(shared), state);
        }
    }

    /// Stores the blocks that cover `tokens`, each replacing any partial block that it extends.
    /// Stops and returns `false` if one cannot be kept, since later ones would be unreachable.
    pub fn put_blocks(&self, chain: &Chain, tokens: Range<usize>, state: &dyn State) -> bool {
        let first = tokens.start / BLOCK_TOKENS * BLOCK_TOKENS;
        let mut starts = (first..tokens.end).step_by(BLOCK_TOKENS).filter(|_| !tokens.is_empty());
        starts.all(|start| {
            let end = tokens.end.min(start + BLOCK_TOKENS);
            let (label, mut index) = (chain.label(Kind::Block, end), self.0.index.lock());
            let Path { mut blocks, shared, .. } = index.walk(chain, end, first);
            let rank = index.touch_all(&blocks);
            drop(index);
            if shared == end && blocks.pop().flatten().is_some_and(|last| last.blob.is_some()) {
                return true;
            }
            let is_kept = shared >= start
                && state
                    .block(start..end)
                    .is_some_and(|pieces| self.store_pieces(&label, rank, &pieces));
            if is_kept {
                self.0.index.lock().remove_superseded(&label);
            }
            is_kept
        })
    }

    /// Stores a checkpoint of `state`, which is at position `end`. At most `keep` checkpoints of
    /// the chain stay in RAM.
    pub fn put_checkpoint(&self, chain: &Chain, end: usize, keep: usize, state: &dyn State) {
        let rank = {
            let mut index = self.0.index.lock();
            let Path { blocks, mut checkpoints, .. } = index.walk(chain, end, end);
            checkpoints.retain(|(position, piece)| *position < end && piece.blob.is_some());
            let positions: Vec<usize> = checkpoints.iter().map(|(position, _)| *position).collect();
            if let Some(index_to_evict) =
                least_useful(&positions).filter(|_| positions.len() >= keep)
            {
                index.evict_from_ram(checkpoints[index_to_evict].1.key);
            }
            index.touch_all(&blocks)
        };
        if let Some(pieces) = state.checkpoint() {
            self.store_pieces(&chain.label(Kind::Checkpoint, end), rank, &pieces);
        }
    }

    fn store_pieces(&self, label: &Label, rank: u64, pieces: &[&[u8]]) -> bool {
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        let fill = |out: &mut Vec<u8>| pieces.iter().for_each(|piece| out.extend_from_slice(piece));
        self.store(label.clone(), rank, bytes, fill)
    }

    /// Called once a block is restored into a sequence. Its copy in RAM is freed if the disk has
    /// one.
    pub fn restored(&self, key: Key) {
        let mut index = self.0.index.lock();
        if index.get(&key).is_some_and(|entry| entry.is_on_disk) {
            index.evict_from_ram(key);
        }
    }
}

/// The checkpoint that is closest to the one before it; never the first or the last.
fn least_useful(positions: &[usize]) -> Option<usize> {
    (1..positions.len().saturating_sub(1))
        .min_by_key(|&index| positions[index] - positions[index - 1])
}
