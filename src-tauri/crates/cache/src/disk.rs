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
/// Another process may write here too, so the folder is looked over again after this long.
const SURVEY_HOLDS: Duration = Duration::from_secs(1);
/// Bounds the index and the time that a launch takes.
const MAX_FILES: usize = 20_000;

pub(crate) enum Task {
    Read(Key, Box<dyn FnOnce(Option<Arc<Blob>>) + Send>),
    /// These three answer by dropping the sender.
    Flush(Sender<()>),
    Clear(Sender<()>),
    ClearKinds([crate::Kind; 2], Sender<()>),
    Survey,
    Busy(bool),
    Wake,
}

pub(crate) struct Disk {
    dir: PathBuf,
    shared: Arc<Shared>,
    surveyed: Instant,
    /// `None` while the engine is busy.
    idle_since: Option<Instant>,
    /// A full disk is reported once.
    is_failing: bool,
}

impl Disk {
    pub fn new(dir: PathBuf, shared: Arc<Shared>) -> Self {
        Self {
            dir,
            shared,
            surveyed: Instant::now(),
            idle_since: Some(Instant::now()),
            is_failing: false,
        }
    }

    pub fn run(mut self, inbox: &Receiver<Task>) {
        let mut patience = Duration::MAX;
        loop {
            // Reads come before writes, because a request waits for them.
            match inbox.recv_timeout(patience) {
                Ok(task) => {
                    self.perform(task);
                    patience = Duration::ZERO;
                }
                Err(RecvTimeoutError::Timeout) => {
                    let until_idle = self
                        .idle_since
                        .map_or(Duration::MAX, |since| IDLE.saturating_sub(since.elapsed()));
                    patience = match self.write_next(until_idle.is_zero()) {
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
                self.survey();
            }
            Task::Clear(_done) => {
                self.shared.index.lock().clear();
                let keys = self.list();
                self.shared.index.lock().doomed.extend(keys);
                self.delete_doomed();
            }
            Task::ClearKinds(kinds, _done) => {
                self.survey();
                self.shared.index.lock().clear_kinds(&kinds);
                self.delete_doomed();
            }
            Task::Survey => self.survey(),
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

    /// Writes one entry: one that was evicted or, if `any`, the most valuable. `false` if there is none.
    fn write_next(&mut self, any: bool) -> bool {
        self.delete_doomed();
        let held = {
            let index = self.shared.index.lock();
            // A finished state's blocks are worth more than the checkpoints that follow them.
            let may_wait = !any || !index.leaving.order.is_empty();
            let is_due = |held: &&Held| held.is_unwritten() && (held.is_leaving || !may_wait);
            let due = index.held.iter().filter(is_due).filter(|_| index.has_disk());
            due.max_by_key(|held| (held.is_leaving, held.rank)).cloned()
        };
        if let Some(held) = held {
            self.write_from(held);
            return true;
        }
        let next = {
            let index = self.shared.index.lock();
            let unwritten = index.unwritten.order.last().filter(|_| any && index.has_disk());
            index.leaving.order.last().or(unwritten).and_then(|(_, key)| {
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
            index.doomed.push(key);
        }
        true
    }

    /// Writes a finished state's next entry, straight from its memory.
    fn write_from(&mut self, held: Held) {
        let ((label, tokens), rank) = (held.next_entry(), held.rank - held.written as u64);
        let stored = tokens.as_ref().and_then(|tokens| {
            let block = self.shared.index.lock().best_block(&label.parent, &label.symbols)?;
            let is_sound = block.blob.is_some() || tokens.end <= held.finished.restored;
            (block.used == tokens.len() && is_sound).then_some(block.key)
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
            tokens.iter().for_each(|_| index.remove_outgrown(&label));
        }
        // Once one entry has found no room, the rest would be of no use.
        let written =
            if stored.is_some() || bytes.is_some() { held.written + 1 } else { usize::MAX };
        let own = index.held.iter_mut().find(|own| Arc::ptr_eq(&own.contents, &held.contents));
        own.into_iter().for_each(|own| own.written = written);
        drop(held);
        index.release_held();
    }

    fn write(&mut self, label: &Label, pieces: &[&[u8]], rank: u64) -> bool {
        if self.surveyed.elapsed() > SURVEY_HOLDS {
            self.survey();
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
        self.delete_doomed();
        Ok(has_room)
    }

    fn delete_doomed(&self) {
        let doomed = std::mem::take(&mut self.shared.index.lock().doomed);
        doomed.into_iter().for_each(|key| drop(fs::remove_file(file::path(&self.dir, key))));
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

    /// The keys of the folder's files. Deletes what a killed process left half written.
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

    /// Makes the index agree with the folder, and the folder with the budget. With the disk tier
    /// off, the files are left as they are, and are not used.
    pub fn survey(&mut self) {
        self.delete_doomed();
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
                // What is in RAM will replace the file.
                _ if index.get(&key).is_some_and(|entry| !entry.was_refused) => {}
                Ok(file) => index.upsert(
                    key,
                    Entry::new(file.label, file.bytes, file.rank.min(now)),
                    |entry| entry.is_on_disk = true,
                ),
                Err(_) => index.doomed.push(key),
            }
        }
        let mut index = self.shared.index.lock();
        let excess = index.disk.bytes.saturating_sub(index.budgets.disk);
        index.free_disk(excess, u64::MAX);
        drop(index);
        self.delete_doomed();
        self.surveyed = Instant::now();
    }
}
