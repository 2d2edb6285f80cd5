//! Prompt prefixes and image features, in RAM and on disk. Entries are plain bytes, so there is no
//! MLX here, and any thread may store, fetch or evict.

mod claim;
mod disk;
mod file;
mod held;
mod index;
mod key;
mod prefix;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use perch_ledger::{GIB, Ledger, Reservation};

pub use claim::Claim;
pub use held::{Finished, State};
pub use key::{BLOCK_TOKENS, Chain, Key, Kind, Label};
pub use prefix::{Hit, Piece, Query};

use self::disk::{Disk, Task};
use self::held::Held;
use self::index::{Entry, Index};

/// How many evicted bytes may wait to be written. Past this, nothing new is stored until the disk
/// catches up.
const MAX_EVICTING_BYTES: u64 = 2 * GIB;

/// In bytes. Zero turns a tier off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Budgets {
    pub prefix_ram: u64,
    pub image_ram: u64,
    pub disk: u64,
    /// Nothing is written that would leave the volume with less than this free.
    pub disk_floor: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub budgets: Budgets,
    pub prefix_ram: u64,
    pub image_ram: u64,
    pub disk: u64,
    /// Bytes in RAM that are not on disk yet.
    pub unwritten: u64,
}

#[derive(Debug)]
pub struct Blob {
    pub bytes: Vec<u8>,
    _reservation: Reservation,
}

struct Shared {
    index: Mutex<Index>,
    ledger: Ledger,
}

/// Cheap to clone. The disk's thread ends with the last clone.
#[derive(Clone)]
pub struct Cache(Arc<Shared>, mpsc::Sender<Task>);

impl Shared {
    /// Reserves memory for an entry. If none is free, evicts entries that rank below `rank`.
    fn reserve(&self, label: &Label, bytes: u64, rank: u64) -> Option<Reservation> {
        let bytes = Entry::ram_bytes(label, bytes);
        let missing = match self.ledger.reserve(bytes) {
            Ok(reservation) => return Some(reservation),
            Err(shortfall) => shortfall.needed - shortfall.free,
        };
        self.index.lock().shed(missing, rank);
        self.ledger.reserve(bytes).ok()
    }
}

impl Cache {
    /// Reads the labels of the files in `dir` before it returns.
    pub fn open(dir: PathBuf, budgets: Budgets, ledger: Ledger) -> io::Result<Self> {
        let shared = Arc::new(Shared { index: Mutex::default(), ledger });
        shared.index.lock().budgets = budgets;
        let mut disk = Disk::new(dir, shared.clone());
        disk.rescan();
        let (tasks, inbox) = mpsc::channel();
        std::thread::Builder::new().name("cache".into()).spawn(move || disk.run(&inbox))?;
        Ok(Self(shared, tasks))
    }

    fn send(&self, task: Task) {
        drop(self.1.send(task));
    }

    pub fn set_budgets(&self, budgets: Budgets) {
        let mut index = self.0.index.lock();
        if std::mem::replace(&mut index.budgets, budgets) != budgets {
            index.trim();
            self.send(Task::Rescan);
        }
    }

    pub fn usage(&self) -> Usage {
        let index = self.0.index.lock();
        Usage {
            budgets: index.budgets,
            prefix_ram: index.prefix_bytes(),
            image_ram: index.images.bytes,
            disk: index.disk.bytes,
            unwritten: if index.has_disk() {
                index.unwritten.bytes + index.held_bytes(Held::is_unwritten)
            } else {
                0
            },
        }
    }

    /// Whether anything of this kind can be kept.
    pub fn keeps(&self, kind: Kind) -> bool {
        let Budgets { prefix_ram, image_ram, disk, .. } = self.0.index.lock().budgets;
        disk > 0
            || if matches!(kind, Kind::Block | Kind::Checkpoint) {
                prefix_ram > 0
            } else {
                image_ram > 0
            }
    }

    /// All the RAM that the cache takes, which [`Self::shed`] could free.
    pub fn ram_bytes(&self) -> u64 {
        self.0.index.lock().ram_bytes()
    }

    /// The part of [`Self::ram_bytes`] outside MLX's memory: everything but held states.
    pub fn entry_bytes(&self) -> u64 {
        let index = self.0.index.lock();
        index.ram_bytes() - index.held_bytes(|_| true)
    }

    /// Starts to free `bytes` of RAM, least recently used first. Entries are written to disk before
    /// they are freed. Returns the bytes that this call evicted.
    pub fn shed(&self, bytes: u64) -> u64 {
        let evicted = self.0.index.lock().shed(bytes, u64::MAX);
        self.send(Task::Wake);
        evicted
    }

    pub fn contains(&self, key: Key) -> bool {
        self.0.index.lock().get(&key).is_some()
    }

    /// Calls `deliver` at once, unless the entry has to be read from disk.
    pub fn fetch(&self, key: Key, deliver: impl FnOnce(Option<Arc<Blob>>) + Send + 'static) {
        let mut index = self.0.index.lock();
        if index.get(&key).is_some_and(|entry| !entry.label.is_prefix()) {
            let stamp = index.stamp();
            index.touch(key, stamp);
        }
        let found = index.get(&key).map(|entry| entry.blob.clone());
        drop(index);
        match found {
            Some(None) => self.send(Task::Read(key, Box::new(deliver))),
            found => deliver(found.flatten()),
        }
    }

    /// Stores an entry for an image or an attachment. `fill` appends `bytes` bytes; if it does not, nothing is stored.
    pub fn put(&self, label: Label, bytes: u64, fill: impl FnOnce(&mut Vec<u8>)) {
        let rank = self.0.index.lock().stamp();
        self.store(label, rank, bytes, fill);
    }

    fn store(&self, label: Label, rank: u64, bytes: u64, fill: impl FnOnce(&mut Vec<u8>)) -> bool {
        let key = label.key();
        {
            let mut index = self.0.index.lock();
            index.touch(key, rank);
            if index.get(&key).is_some_and(|entry| entry.blob.is_some()) {
                return true;
            }
            if index.evicting.bytes > MAX_EVICTING_BYTES {
                return false;
            }
        }
        let reservation =
            self.keeps(label.kind).then(|| self.0.reserve(&label, bytes, rank)).flatten();
        let blob = reservation.and_then(|reservation| {
            let mut filled = Vec::with_capacity(bytes as usize);
            fill(&mut filled);
            (filled.len() as u64 == bytes)
                .then(|| Arc::new(Blob { bytes: filled, _reservation: reservation }))
        });
        let mut index = self.0.index.lock();
        if blob.is_some() {
            // The caller had to compute this entry, so any file of it may be damaged.
            index.upsert(key, Entry::new(label, bytes, rank), |entry| {
                (entry.blob, entry.is_on_disk) = (blob, false)
            });
            index.trim();
        }
        self.send(Task::Wake);
        index.get(&key).is_some()
    }

    /// While the engine is busy, only evicted entries are written.
    pub fn set_busy(&self, is_busy: bool) {
        self.send(Task::Busy(is_busy));
    }

    /// Writes all that is not on disk yet. Blocks until that is done.
    pub fn flush(&self) {
        self.ask(Task::Flush);
    }

    /// Empties both tiers. Blocks until the files are gone.
    pub fn clear(&self) {
        self.ask(Task::Clear);
    }

    pub fn clear_prefixes(&self) {
        self.ask(|done| Task::ClearKinds(&[Kind::Block, Kind::Checkpoint], done));
    }

    pub fn clear_images(&self) {
        self.ask(|done| {
            Task::ClearKinds(&[Kind::Features, Kind::Identity, Kind::Attachment], done)
        });
    }

    fn ask(&self, task: fn(mpsc::Sender<()>) -> Task) {
        let (done, wait) = mpsc::channel();
        self.send(task(done));
        wait.recv().unwrap_or_default();
    }
}
