//! Finds the longest stored prefix of a chain, and stores more of it.

use std::sync::Arc;

use crate::index::{Entry, Index};
use crate::key::common_length;
use crate::{BLOCK_TOKENS, Blob, Cache, Chain, Key, Kind};

/// An entry to restore from. One that is in RAM is held, so that it cannot go meanwhile.
#[derive(Debug)]
pub struct Piece {
    pub kind: Kind,
    pub key: Key,
    pub blob: Option<Arc<Blob>>,
    /// Of a block: the tokens that it holds, and how many of them match.
    pub stored: usize,
    pub used: usize,
}

#[derive(Debug, Default)]
pub struct Hit {
    /// How far the pieces bring a sequence.
    pub tokens: usize,
    /// How far the blocks match. A checkpoint there would serve the next such request.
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

impl Index {
    /// The blocks that match the first `end` symbols, and each checkpoint among them with its position.
    fn walk(&self, chain: &Chain, end: usize) -> (Vec<Piece>, Vec<(usize, Piece)>) {
        let (mut blocks, mut checkpoints) = (Vec::new(), Vec::new());
        for (parent, wanted) in chain.blocks(end) {
            let of_kind =
                |kind| self.children(&parent).filter(move |(_, entry)| entry.label.kind == kind);
            let matching = |entry: &Entry| common_length(&entry.label.symbols, wanted);
            let best = of_kind(Kind::Block)
                .max_by_key(|(_, entry)| (matching(entry), entry.blob.is_some()));
            let Some((best, used @ 1..)) = best.map(|best| (best, matching(best.1))) else { break };
            let within = of_kind(Kind::Checkpoint)
                .filter(|(_, entry)| wanted[..used].starts_with(&entry.label.symbols));
            checkpoints.extend(within.map(|found| {
                (blocks.len() * BLOCK_TOKENS + found.1.label.symbols.len(), piece(found, 0))
            }));
            blocks.push(piece(best, used));
            if used < BLOCK_TOKENS {
                break;
            }
        }
        checkpoints.sort_by_key(|(position, _)| *position);
        (blocks, checkpoints)
    }

    /// Gives the rank for what follows the last of `pieces`.
    fn touch_all(&mut self, pieces: &[Piece]) -> u64 {
        let stamp = self.stamp();
        (0..).zip(pieces).for_each(|(depth, piece)| self.touch(piece.key, stamp - depth));
        stamp - pieces.len() as u64
    }
}

impl Cache {
    /// The most of the first `limit` symbols that can be restored.
    pub fn find(&self, chain: &Chain, limit: usize, needs_checkpoint: bool) -> Hit {
        let mut index = self.0.index.lock();
        let (mut pieces, mut checkpoints) = index.walk(chain, limit);
        let shared = pieces.iter().map(|piece| piece.used).sum();
        let mut tokens = shared;
        if needs_checkpoint {
            let checkpoint = checkpoints.pop();
            tokens = checkpoint.as_ref().map_or(0, |(position, _)| *position);
            pieces.truncate(tokens.div_ceil(BLOCK_TOKENS));
            pieces
                .last_mut()
                .into_iter()
                .for_each(|last| last.used = (tokens - 1) % BLOCK_TOKENS + 1);
            pieces.extend(checkpoint.map(|(_, piece)| piece));
        }
        index.touch_all(&pieces);
        Hit { tokens, shared, pieces }
    }

    /// Stores the block that ends after `end` symbols, in place of any shorter start of it.
    /// `false` if it was not kept, and then the blocks after it would be of no use.
    pub fn put_block(
        &self,
        chain: &Chain,
        end: usize,
        bytes: u64,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> bool {
        let label = chain.label(Kind::Block, end);
        let rank = {
            let mut index = self.0.index.lock();
            let (blocks, _) = index.walk(chain, end);
            let (depth, rank) = ((end - 1) / BLOCK_TOKENS, index.touch_all(&blocks));
            if blocks
                .get(depth)
                .is_some_and(|last| last.used == label.symbols.len() && last.blob.is_some())
            {
                return true;
            }
            if blocks.iter().take(depth).filter(|block| block.used == BLOCK_TOKENS).count() < depth
            {
                return false;
            }
            rank
        };
        if !self.store(label.clone(), rank, bytes, fill) {
            return false;
        }
        let mut index = self.0.index.lock();
        let is_outgrown = |(_, entry): &(Key, &Entry)| {
            let own = &entry.label.symbols;
            entry.label.kind == Kind::Block
                && own.len() < label.symbols.len()
                && label.symbols.starts_with(own)
        };
        let outgrown: Vec<Key> =
            index.children(&label.parent).filter(is_outgrown).map(|(key, _)| key).collect();
        outgrown.into_iter().for_each(|key| index.remove(key));
        true
    }

    /// Stores the state at `end`, whose blocks must be stored already. At most `keep` checkpoints
    /// of the chain stay in RAM.
    pub fn put_checkpoint(
        &self,
        chain: &Chain,
        end: usize,
        keep: usize,
        bytes: u64,
        fill: impl FnOnce(&mut Vec<u8>),
    ) {
        let rank = {
            let mut index = self.0.index.lock();
            let (blocks, mut checkpoints) = index.walk(chain, end);
            if blocks.iter().map(|block| block.used).sum::<usize>() < end {
                return;
            }
            checkpoints.retain(|(position, piece)| *position < end && piece.blob.is_some());
            let positions: Vec<usize> = checkpoints.iter().map(|(position, _)| *position).collect();
            if let Some(crowded) = most_crowded(&positions).filter(|_| positions.len() >= keep) {
                index.evict_from_ram(checkpoints[crowded].1.key);
            }
            index.touch_all(&blocks)
        };
        self.store(chain.label(Kind::Checkpoint, end), rank, bytes, fill);
    }
}

/// The one that saves the least work over the one before it; never the first or the last.
fn most_crowded(positions: &[usize]) -> Option<usize> {
    (1..positions.len().saturating_sub(1))
        .min_by_key(|&index| positions[index] - positions[index - 1])
}
