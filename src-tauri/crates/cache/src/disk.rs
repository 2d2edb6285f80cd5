//! The thread that reads and writes the cache's files. Whatever goes wrong here is a miss.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::held::Held;
use crate::index::Entry;
use crate::{Blob, Key, Label, Shared, file};

/// How long the engine must have been idle before entries that are still in RAM are written.
const IDLE: Duration = Duration::from_secs(1);
/// Another process may write here too, so the folder is scanned again after this long.
const RESCAN_AFTER: Duration = Duration::from_secs(1);
/// Bounds the index and the time that a launch takes.
const MAX_FILES: usize = 20_000;

pub(crate) enum Task {
    Read(Key, Box<dyn FnOnce(Option<Arc<Blob>>) + Send>),
    /// `Flush`, `Clear` and `ClearKinds` signal that they are done by dropping the sender.
    Flush(Sender<()>),
    Clear(Sender<()>),
    ClearKinds(&'static [crate::Kind], Sender<()>),
    Rescan,
    Busy(bool),
    Wake,
}

pub(crate) struct Disk {
    dir: PathBuf,
    shared: Arc<Shared>,
    last_scan: Instant,
    /// `None` while the engine is busy.
    idle_since: Option<Instant>,
    /// The last write failed. This keeps a full disk from being logged again and again.
    is_failing: bool,
}

impl Disk {
    pub fn new(dir: PathBuf, shared: Arc<Shared>) -> Self {
        Self {
            dir,
            shared,
            last_scan: Instant::now(),
            idle_since: Some(Instant::now()),
            is_failing: false,
        }
    }

    pub fn run(mut self, inbox: &Receiver<Task>) {
        let mut timeout = Duration::MAX;
        loop {
            // Reads come before writes, because a request waits for them.
            match inbox.recv_timeout(timeout) {
                Ok(task) => {
                    self.perform(task);
                    timeout = Duration::ZERO;
                }
                Err(RecvTimeoutError::Timeout) => {
                    let until_idle = self
                        .idle_since
                        .map_or(Duration::MAX, |since| IDLE.saturating_sub(since.elapsed()));
                    timeout = match self.write_next(until_idle.is_zero()) {
                        true => Duration::ZERO,
                        false if until_idle.is_zero() => Duration::MAX,
                        false => until_idle,
                    };
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Read(key, deliver) => deliver(self.read(key)),
            Task::Flush(_done) => {
                while self.write_next(true) {}
                self.rescan();
            }
            Task::Clear(_done) => {
                self.shared.index.lock().clear();
                let keys = self.list();
                self.shared.index.lock().to_delete.extend(keys);
                self.delete_pending();
            }
            Task::ClearKinds(kinds, _done) => {
                self.rescan();
                self.shared.index.lock().clear_kinds(kinds);
                self.delete_pending();
            }
            Task::Rescan => self.rescan(),
            Task::Busy(is_busy) => self.idle_since = (!is_busy).then(Instant::now),
            Task::Wake => {}
        }
    }

    fn read(&self, key: Key) -> Option<Arc<Blob>> {
        let (blob, rank) =
            self.shared.index.lock().get(&key).map(|entry| (entry.blob.clone(), entry.rank))?;
        if blob.is_some() {
            return blob;
        }
        let discard = |error: io::Error| {
            tracing::warn!("a cache file was discarded: {error}");
            self.shared.index.lock().evict_from_disk(key);
        };
        let opened = file::open(&self.dir, key).map_err(discard).ok()?;
        let (size, reservation) =
            (opened.bytes, self.shared.reserve(&opened.label, opened.bytes, u64::MAX)?);
        let blob = Arc::new(Blob {
            bytes: opened.read().map_err(discard).ok()?,
            _reservation: reservation,
        });
        let mut index = self.shared.index.lock();
        index.update(key, |entry| {
            (entry.blob, entry.bytes, entry.rank) = (Some(blob.clone()), size, rank)
        });
        index.trim();
        Some(blob)
    }

    /// Writes one evicted entry or, if `any`, the most recently used unwritten one. Returns `false`
    /// if there is nothing to write.
    fn write_next(&mut self, any: bool) -> bool {
        self.delete_pending();
        let held = {
            let index = self.shared.index.lock();
            // A held state goes before other entries, since its blocks are what make later
            // checkpoints usable. Evicted entries go before both, to free their RAM.
            let may_wait = !any || !index.evicting.order.is_empty();
            let is_due = |held: &&Held| held.is_unwritten() && (held.is_evicting || !may_wait);
            let due = index.held.iter().filter(is_due).filter(|_| index.has_disk());
            due.max_by_key(|held| (held.is_evicting, held.rank)).cloned()
        };
        if let Some(held) = held {
            self.write_from(held);
            return true;
        }
        let next = {
            let index = self.shared.index.lock();
            let unwritten = index.unwritten.order.last().filter(|_| any && index.has_disk());
            index.evicting.order.last().or(unwritten).and_then(|(_, key)| {
                index
                    .get(key)
                    .map(|entry| (*key, entry.label.clone(), entry.blob.clone(), entry.rank))
            })
        };
        let Some((key, label, Some(blob), rank)) = next else {
            if any {
                self.write_ranks();
            }
            return false;
        };
        let is_written = self.write(&label, &[&blob.bytes], rank);
        let mut index = self.shared.index.lock();
        index
            .update(key, |entry| (entry.is_on_disk, entry.was_refused) = (is_written, !is_written));
        if index.get(&key).is_none() {
            index.to_delete.push(key);
        }
        true
    }

    /// Writes a finished state's next entry, straight from its memory.
    fn write_from(&mut self, held: Held) {
        let ((label, tokens), rank) = (held.next_entry(), held.rank - held.written as u64);
        let stored = tokens.as_ref().and_then(|tokens| {
            let block = self.shared.index.lock().best_block(&label.parent, &label.symbols)?;
            let is_verified = block.blob.is_some() || tokens.end <= held.finished.restored;
            (block.used == tokens.len() && is_verified).then_some(block.key)
        });
        let mut write = || {
            let contents = held.contents.lock();
            let (state, _) = contents.as_ref()?;
            let pieces =
                tokens.clone().map_or_else(|| state.checkpoint(), |own| state.block(own))?;
            self.write(&label, &pieces, rank)
                .then(|| pieces.iter().map(|own| own.len() as u64).sum())
        };
        let bytes = stored.is_none().then(&mut write).flatten();
        let mut index = self.shared.index.lock();
        stored.into_iter().for_each(|key| index.touch(key, rank));
        if let Some(bytes) = bytes {
            let entry = Entry::new(label.clone(), bytes, rank);
            index.upsert(label.key(), entry, |entry| (entry.is_on_disk, entry.rank) = (true, rank));
            tokens.iter().for_each(|_| index.remove_superseded(&label));
        }
        // If one block did not fit, the blocks after it could never be restored.
        let written =
            if stored.is_some() || bytes.is_some() { held.written + 1 } else { usize::MAX };
        let own = index.held.iter_mut().find(|own| Arc::ptr_eq(&own.contents, &held.contents));
        own.into_iter().for_each(|own| own.written = written);
        drop(held);
        index.release_held();
    }

    fn write(&mut self, label: &Label, pieces: &[&[u8]], rank: u64) -> bool {
        if self.last_scan.elapsed() > RESCAN_AFTER {
            self.rescan();
        }
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        let written = self.make_room(file::size_on_disk(label, bytes), rank).and_then(|has_room| {
            has_room.then(|| file::write(&self.dir, label, pieces, rank)).transpose()
        });
        if let (Err(error), false) =
            (&written, std::mem::replace(&mut self.is_failing, written.is_err()))
        {
            tracing::warn!("the cache cannot be written to {}: {error}", self.dir.display());
        }
        matches!(written, Ok(Some(())))
    }

    fn make_room(&self, size: u64, rank: u64) -> io::Result<bool> {
        if !self.shared.index.lock().has_disk() {
            return Ok(false);
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let volume = rustix::fs::statvfs(&self.dir)?;
        let mut index = self.shared.index.lock();
        let over_budget = (index.disk.bytes + size).saturating_sub(index.budgets.disk);
        let under_floor = index
            .budgets
            .disk_floor
            .saturating_add(size)
            .saturating_sub(volume.f_bavail * volume.f_frsize);
        let too_many = u64::from(index.disk.order.len() >= MAX_FILES);
        let has_room = index.free_disk(over_budget.max(under_floor).max(too_many), rank);
        drop(index);
        self.delete_pending();
        Ok(has_room)
    }

    fn delete_pending(&self) {
        let to_delete = std::mem::take(&mut self.shared.index.lock().to_delete);
        to_delete.into_iter().for_each(|key| drop(fs::remove_file(file::path(&self.dir, key))));
    }

    fn write_ranks(&self) {
        let touched = std::mem::take(&mut self.shared.index.lock().touched);
        for key in touched {
            let Some(rank) = self.shared.index.lock().get(&key).map(|entry| entry.rank) else {
                continue;
            };
            drop(
                File::open(file::path(&self.dir, key)).and_then(|file| file::set_rank(&file, rank)),
            );
        }
    }

    /// The keys of the files in the folder. Also deletes partial files that a killed process left.
    fn list(&self) -> HashSet<Key> {
        let mut keys = HashSet::new();
        for found in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let name = found.file_name().to_string_lossy().into_owned();
            if !found.file_type().is_ok_and(|kind| kind.is_file()) {
                continue;
            }
            if name.starts_with(file::PARTIAL_PREFIX)
                && File::open(found.path()).is_ok_and(|file| file.try_lock().is_ok())
            {
                drop(fs::remove_file(found.path()));
            }
            keys.extend(file::key_of(&name));
        }
        keys
    }

    /// Brings the index in line with the folder, and evicts files that exceed the budget. With the
    /// disk tier off, the files are left as they are, and are not used.
    pub fn rescan(&mut self) {
        self.delete_pending();
        let has_disk = self.shared.index.lock().has_disk();
        let mut found = if has_disk { self.list() } else { HashSet::new() };
        let mut index = self.shared.index.lock();
        let gone: Vec<Key> =
            index.disk.order.iter().map(|(_, key)| *key).filter(|key| !found.remove(key)).collect();
        gone.into_iter().for_each(|key| index.update(key, |entry| entry.is_on_disk = false));
        let now = index.stamp();
        drop(index);
        for key in found {
            let (opened, mut index) = (file::open(&self.dir, key), self.shared.index.lock());
            match opened {
                // The copy in RAM will overwrite this file.
                _ if index.get(&key).is_some_and(|entry| !entry.was_refused) => {}
                Ok(file) => index.upsert(
                    key,
                    Entry::new(file.label, file.bytes, file.rank.min(now)),
                    |entry| entry.is_on_disk = true,
                ),
                Err(_) => index.to_delete.push(key),
            }
        }
        let mut index = self.shared.index.lock();
        let excess = index.disk.bytes.saturating_sub(index.budgets.disk);
        index.free_disk(excess, u64::MAX);
        drop(index);
        self.delete_pending();
        self.last_scan = Instant::now();
    }
}
