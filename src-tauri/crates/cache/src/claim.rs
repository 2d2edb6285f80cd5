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

    /// What is reserved for it.
    pub fn bytes(&self) -> u64 {
        self.held().bytes
    }

    /// Gives the state and its memory. What `chain` does not share with it is first cut into blocks.
    pub fn take<S: State>(mut self, chain: &Chain) -> Option<(S, Reservation, Finished)> {
        let held = self.0.take()?;
        let (state, reservation) = held.contents.lock().take()?;
        let shared = held.finished.chain.shared_with(chain);
        if shared < held.finished.chain.tokens() {
            self.1.cut(&held, shared, &*state);
            self.1.send_to_disk(&held.finished.chain, shared);
        }
        let restored = held.sound().min(shared);
        let state = (state as Box<dyn Any>).downcast().ok()?;
        Some((*state, reservation, Finished { restored, ..held.finished }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|held| self.1.shelve(held));
    }
}

impl Cache {
    /// Whether a state of this size would stay in RAM, or at least get to the disk.
    pub fn can_hold(&self, bytes: u64) -> bool {
        let index = self.0.index.lock();
        index.has_disk() || bytes <= index.budgets.prefix_ram
    }

    /// `reservation` covers the state.
    pub fn hold(&self, finished: Finished, state: impl State, reservation: Reservation) {
        let bytes = reservation.bytes();
        let contents = Arc::new(Mutex::new(Some((Box::new(state) as _, reservation))));
        self.shelve(Held { finished, contents, bytes, rank: 0, written: 0, is_leaving: false });
    }

    fn shelve(&self, held: Held) {
        let mut index = self.0.index.lock();
        // One that is over the budget by itself must not push everything else out first.
        let (rank, is_leaving) = (index.stamp(), held.bytes > index.budgets.prefix_ram);
        index.held.push(Held { rank, is_leaving, ..held });
        index.trim();
        self.send(Task::Wake);
    }

    /// The finished state that shares the most with `tokens`, if that is at least half of it. With
    /// less, copying the shared part is cheaper than saving the rest. Any image matches any other here.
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

    /// Stores what the query can use of the finished state that shares the most with it. Gives how
    /// much that shares.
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

    /// Cuts a model's finished states into blocks, so that none outlives the model.
    pub fn cut_held(&self, model: Key) {
        let is_own = |held: &mut Held| held.finished.chain.model() == model && !held.is_leaving;
        let states: Vec<Held> = self.0.index.lock().held.extract_if(.., is_own).collect();
        for held in states {
            let contents = held.contents.lock().take();
            contents.into_iter().for_each(|(state, _reservation)| self.cut(&held, 0, &*state));
        }
    }

    /// Frees all finished states without saving them.
    pub fn drop_held(&self) {
        self.0.index.lock().held.clear();
    }

    /// A chat seldom goes back to an ending that it has left, so that needs no RAM if there is a disk.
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
    fn cut(&self, held: &Held, start: usize, state: &dyn State) {
        let Finished { chain, has_checkpoint, .. } = &held.finished;
        let stored = self.0.index.lock().stored(chain, start, held.sound());
        if self.put_blocks(chain, stored..chain.tokens(), state) && *has_checkpoint {
            let key = chain.label(Kind::Checkpoint, chain.tokens()).key();
            if held.is_unwritten() || !self.contains(key) {
                self.put_checkpoint(chain, chain.tokens(), usize::MAX, state);
            }
        }
    }
}
