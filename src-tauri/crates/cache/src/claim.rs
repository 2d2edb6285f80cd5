//! Puts finished states into the cache, and lets later requests take them over or branch from them.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_ledger::Reservation;

use crate::disk::Task;
use crate::held::{Finished, Held, State};
use crate::{BLOCK_TOKENS, Cache, Chain, Key, Kind, Query};

/// A finished state that one request may take over. Dropping it gives the state back.
pub struct Claim(Option<Held>, Cache);

impl Claim {
    fn held(&self) -> &Held {
        self.0.as_ref().expect("it is taken only as the claim ends")
    }

    /// The bytes reserved for the state.
    pub fn bytes(&self) -> u64 {
        self.held().bytes
    }

    /// Returns the state and its reservation. Any ending that `chain` does not share is first saved
    /// as blocks, because the new request will overwrite it.
    pub fn take<S: State>(mut self, chain: &Chain) -> Option<(S, Reservation, Finished)> {
        let held = self.0.take()?;
        let (state, reservation) = held.contents.lock().take()?;
        let shared = held.finished.chain.shared_with(chain);
        if shared < held.finished.chain.tokens() {
            self.1.store_as_blocks(&held, shared, &*state);
            self.1.send_to_disk(&held.finished.chain, shared);
        }
        let restored = held.verified_tokens().min(shared);
        let state = (state as Box<dyn Any>).downcast().ok()?;
        Some((*state, reservation, Finished { restored, ..held.finished }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|held| self.1.insert_held(held));
    }
}

impl Cache {
    /// Whether a state of this size would stay in RAM, or at least get to the disk.
    pub fn can_hold(&self, bytes: u64) -> bool {
        let index = self.0.index.lock();
        index.has_disk() || bytes <= index.budgets.prefix_ram
    }

    /// Keeps a finished request's state without copying it. `reservation` covers the state.
    pub fn hold(&self, finished: Finished, state: impl State, reservation: Reservation) {
        let bytes = reservation.bytes();
        let contents = Arc::new(Mutex::new(Some((Box::new(state) as _, reservation))));
        self.insert_held(Held {
            finished,
            contents,
            bytes,
            rank: 0,
            written: 0,
            is_evicting: false,
        });
    }

    fn insert_held(&self, held: Held) {
        let mut index = self.0.index.lock();
        // A state that exceeds the budget by itself is evicted at once, so that it does not push
        // everything else out first.
        let (rank, is_evicting) = (index.stamp(), held.bytes > index.budgets.prefix_ram);
        index.held.push(Held { rank, is_evicting, ..held });
        index.trim();
        self.send(Task::Wake);
    }

    /// Claims the finished state with the longest common prefix with `tokens`, if that is at least
    /// half of the state. With less, copying the prefix is cheaper than saving the rest. Images
    /// have no keys yet, so any image matches any other.
    pub fn claim(&self, model: Key, tokens: &[u32]) -> Option<Claim> {
        let mut index = self.0.index.lock();
        let chains = index.held.iter().map(|held| &held.finished.chain);
        let shares = chains.map(|chain| (chain.shared_with_tokens(model, tokens), chain.tokens()));
        let (place, _) = shares
            .enumerate()
            .filter(|(_, (shared, length))| 2 * shared >= *length)
            .max_by_key(|(_, (shared, length))| (*shared, usize::MAX - length))?;
        Some(Claim(Some(index.held.remove(place)), self.clone()))
    }

    /// Finds the finished state with the longest common prefix with the query, and stores the
    /// blocks that the query can use. Returns the length of that prefix.
    pub fn branch_from_held(&self, query: Query) -> usize {
        let share = |held: &Held| held.finished.chain.shared_with(query.chain).min(query.limit);
        let best = self.0.index.lock().held.iter().max_by_key(|held| share(held)).cloned();
        let Some(held) = best else { return 0 };
        let shared = share(&held);
        if let Some((state, _)) = &*held.contents.lock() {
            let Finished { chain, has_checkpoint, .. } = &held.finished;
            if *has_checkpoint && shared == chain.tokens() {
                self.put_checkpoint(chain, shared, usize::MAX, &**state);
            }
            self.branch(query, shared, &**state);
        }
        shared
    }

    /// Copies a model's finished states into blocks and frees them, when the model is unloaded.
    pub fn store_held_as_blocks(&self, model: Key) {
        let is_own = |held: &mut Held| held.finished.chain.model() == model && !held.is_evicting;
        let states: Vec<Held> = self.0.index.lock().held.extract_if(.., is_own).collect();
        for held in states {
            let contents = held.contents.lock().take();
            contents
                .into_iter()
                .for_each(|(state, _reservation)| self.store_as_blocks(&held, 0, &*state));
        }
    }

    /// Frees all finished states without saving them.
    pub fn drop_held(&self) {
        self.0.index.lock().held.clear();
    }

    /// Evicts the chain's entries after `start` from RAM, if there is a disk tier. A chat seldom
    /// returns to an ending that it has replaced.
    fn send_to_disk(&self, chain: &Chain, start: usize) {
        let (mut index, end) = (self.0.index.lock(), chain.tokens());
        let blocks = (start / BLOCK_TOKENS + 1..=end.div_ceil(BLOCK_TOKENS))
            .map(|count| chain.label(Kind::Block, end.min(count * BLOCK_TOKENS)));
        if index.has_disk() {
            let labels = blocks.chain([chain.label(Kind::Checkpoint, end)]);
            labels.for_each(|label| index.evict_from_ram(label.key()));
            self.send(Task::Wake);
        }
    }

    /// Stores the entries from the block of `start` on, unless they are stored already.
    fn store_as_blocks(&self, held: &Held, start: usize, state: &dyn State) {
        let Finished { chain, has_checkpoint, .. } = &held.finished;
        let stored = self.0.index.lock().stored(chain, start, held.verified_tokens());
        if self.put_blocks(chain, stored..chain.tokens(), state) && *has_checkpoint {
            let key = chain.label(Kind::Checkpoint, chain.tokens()).key();
            if held.is_unwritten() || !self.contains(key) {
                self.put_checkpoint(chain, chain.tokens(), usize::MAX, state);
            }
        }
    }
}
