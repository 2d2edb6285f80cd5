//! The in-memory index: which entries exist, whether each is in RAM or on disk, and their eviction
//! order. It touches no file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use crate::held::Held;
use crate::{Blob, Budgets, Key, Kind, Label, file};

/// The least gap between two timestamps, in nanoseconds. It exceeds the block count of any chain,
/// so the ranks of two uses never interleave.
const STAMP_GAP: u64 = 100_000;
/// The index's own overhead for one entry, not counting its symbols.
const ENTRY_BYTES: u64 = 400;

pub(crate) struct Entry {
    pub label: Label,
    pub bytes: u64,
    /// The LRU rank: the time of last use minus the block's depth, so that a block is never evicted
    /// before the blocks that follow it. The lowest goes first.
    pub rank: u64,
    pub blob: Option<Arc<Blob>>,
    pub is_on_disk: bool,
    /// Evicted from RAM, and held only until it is written.
    pub is_evicting: bool,
    /// The disk had no room for it. No write is tried again until its next use.
    pub was_refused: bool,
}

impl Entry {
    pub fn new(label: Label, bytes: u64, rank: u64) -> Self {
        Self {
            label,
            bytes,
            rank,
            blob: None,
            is_on_disk: false,
            is_evicting: false,
            was_refused: false,
        }
    }

    pub fn ram_bytes(label: &Label, bytes: u64) -> u64 {
        bytes + 8 * label.symbols.len() as u64 + ENTRY_BYTES
    }

    fn is_unwritten(&self) -> bool {
        self.blob.is_some() && !self.is_on_disk && !self.was_refused
    }
}

/// Entries in eviction order, and their total size.
#[derive(Default)]
pub(crate) struct LruList {
    pub order: BTreeSet<(u64, Key)>,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Index {
    pub budgets: Budgets,
    entries: HashMap<Key, Entry>,
    children: HashMap<Key, Vec<Key>>,
    pub held: Vec<Held>,
    pub prefixes: LruList,
    pub images: LruList,
    pub evicting: LruList,
    pub unwritten: LruList,
    pub disk: LruList,
    /// Work for the disk thread: files to delete and, in `touched`, files whose modification time
    /// is older than their rank.
    pub to_delete: Vec<Key>,
    pub touched: HashSet<Key>,
    last_stamp: u64,
}

impl Index {
    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn children(&self, parent: &Key) -> impl Iterator<Item = (Key, &Entry)> {
        self.children.get(parent).into_iter().flatten().map(|key| (*key, &self.entries[key]))
    }

    pub fn stamp(&mut self) -> u64 {
        let now = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64);
        self.last_stamp = now.max(self.last_stamp + STAMP_GAP);
        self.last_stamp
    }

    pub fn has_disk(&self) -> bool {
        self.budgets.disk > 0
    }

    /// Adds the entry to the LRU lists that it belongs in, or removes it from them.
    fn update_lists(&mut self, key: Key, entry: &Entry, is_adding: bool) {
        let (in_ram, cost) = (entry.blob.is_some(), Entry::ram_bytes(&entry.label, entry.bytes));
        let stays = in_ram && !entry.is_evicting;
        for (list, belongs, bytes) in [
            (&mut self.prefixes, stays && entry.label.is_prefix(), cost),
            (&mut self.images, stays && !entry.label.is_prefix(), cost),
            (&mut self.evicting, in_ram && entry.is_evicting, cost),
            (&mut self.unwritten, entry.is_unwritten(), cost),
            (&mut self.disk, entry.is_on_disk, file::size_on_disk(&entry.label, entry.bytes)),
        ] {
            if belongs && is_adding {
                list.order.insert((entry.rank, key));
                list.bytes += bytes;
            } else if belongs {
                list.order.remove(&(entry.rank, key));
                list.bytes -= bytes;
            }
        }
    }

    /// Applies `change` and keeps the lists in step. An entry that ends up neither in RAM nor on
    /// disk is removed.
    pub fn update(&mut self, key: Key, change: impl FnOnce(&mut Entry)) {
        let Some(mut entry) = self.entries.remove(&key) else { return };
        self.update_lists(key, &entry, false);
        change(&mut entry);
        if entry.is_evicting && !(entry.is_unwritten() && self.has_disk()) {
            (entry.blob, entry.is_evicting) = (None, false);
        }
        if entry.blob.is_some() || entry.is_on_disk {
            self.update_lists(key, &entry, true);
            self.entries.insert(key, entry);
        } else if let Some(siblings) = self.children.get_mut(&entry.label.parent) {
            siblings.retain(|sibling| *sibling != key);
            if siblings.is_empty() {
                self.children.remove(&entry.label.parent);
            }
        }
    }

    /// Makes the entry if there is none, and then changes it.
    pub fn upsert(&mut self, key: Key, new: Entry, change: impl FnOnce(&mut Entry)) {
        if !self.entries.contains_key(&key) {
            if new.label.is_prefix() {
                self.children.entry(new.label.parent).or_default().push(key);
            }
            self.entries.insert(key, new);
        }
        self.update(key, change);
    }

    pub fn touch(&mut self, key: Key, rank: u64) {
        self.update(key, |entry| (entry.rank, entry.was_refused) = (rank, false));
        if self.get(&key).is_some_and(|entry| entry.is_on_disk) {
            self.touched.insert(key);
        }
    }

    pub fn evict_from_ram(&mut self, key: Key) {
        self.update(key, |entry| entry.is_evicting = true);
    }

    pub fn evict_from_disk(&mut self, key: Key) {
        self.to_delete.extend(self.get(&key).filter(|entry| entry.is_on_disk).map(|_| key));
        self.update(key, |entry| (entry.is_on_disk, entry.was_refused) = (false, true));
    }

    pub fn remove(&mut self, key: Key) {
        self.evict_from_disk(key);
        self.evict_from_ram(key);
    }

    pub fn clear(&mut self) {
        self.held.clear();
        self.entries
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| self.remove(key));
    }

    pub fn clear_kinds(&mut self, kinds: &[Kind]) {
        self.held.retain(|_| !kinds.contains(&Kind::Block));
        let matching = self.entries.iter().filter(|(_, entry)| kinds.contains(&entry.label.kind));
        let keys: Vec<Key> = matching.map(|(key, _)| *key).collect();
        keys.into_iter().for_each(|key| self.remove(key));
    }

    pub fn held_bytes(&self, which: impl Fn(&Held) -> bool) -> u64 {
        self.held.iter().filter(|held| which(held)).map(|held| held.bytes).sum()
    }

    /// Frees the evicted states that have nothing left to write.
    pub fn release_held(&mut self) {
        let has_disk = self.has_disk();
        self.held.retain(|held| !held.is_evicting || has_disk && held.is_unwritten());
    }

    /// The RAM that prefix entries and held states take, without those being evicted.
    pub fn prefix_bytes(&self) -> u64 {
        self.prefixes.bytes + self.held_bytes(|held| !held.is_evicting)
    }

    pub fn ram_bytes(&self) -> u64 {
        self.prefixes.bytes + self.images.bytes + self.evicting.bytes + self.held_bytes(|_| true)
    }

    /// Evicts whichever is older, `entry` or the oldest held state, if it ranks below `below`.
    fn evict_oldest(&mut self, entry: Option<(u64, Key)>, below: u64) -> bool {
        let entry = entry.filter(|(rank, _)| *rank < below);
        let below = entry.map_or(below, |(rank, _)| rank);
        let older = self.held.iter_mut().filter(|held| !held.is_evicting && held.rank < below);
        match (older.min_by_key(|held| held.rank), entry) {
            (Some(held), _) => {
                held.is_evicting = true;
                self.release_held();
            }
            (None, Some((_, key))) => self.evict_from_ram(key),
            (None, None) => return false,
        }
        true
    }

    /// Evicts until each tier in RAM is within its budget.
    pub fn trim(&mut self) {
        self.release_held();
        while self.prefix_bytes() > self.budgets.prefix_ram
            && self.evict_oldest(self.prefixes.order.first().copied(), u64::MAX)
        {}
        while let Some(&(_, key)) =
            self.images.order.first().filter(|_| self.images.bytes > self.budgets.image_ram)
        {
            self.evict_from_ram(key);
        }
    }

    /// Evicts entries that rank below `below`, until `bytes` are free or being evicted. Returns the
    /// bytes that this call evicted.
    pub fn shed(&mut self, bytes: u64, below: u64) -> u64 {
        let staying = |index: &Self| index.prefix_bytes() + index.images.bytes;
        let before = staying(self);
        let goal = bytes.saturating_sub(self.ram_bytes() - before);
        while before - staying(self) < goal {
            let oldest =
                self.prefixes.order.first().into_iter().chain(self.images.order.first()).min();
            if !self.evict_oldest(oldest.copied(), below) {
                break;
            }
        }
        before - staying(self)
    }

    /// Evicts files that rank below `below` to free `bytes`. If that is not possible, evicts none.
    pub fn free_disk(&mut self, bytes: u64, below: u64) -> bool {
        let (mut victims, mut freed) = (Vec::new(), 0);
        for (_, key) in self.disk.order.iter().take_while(|(rank, _)| *rank < below) {
            if freed >= bytes {
                break;
            }
            freed += file::size_on_disk(&self.entries[key].label, self.entries[key].bytes);
            victims.push(*key);
        }
        if freed >= bytes {
            victims.into_iter().for_each(|key| self.evict_from_disk(key));
        }
        freed >= bytes
    }
}
