//! Reads each file once, under the memory guard: what a reader gives goes into the cache.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use perch_cache::{Key, Kind, Label};
use perch_ledger::MIB;
use perch_media::{Error as ReaderError, READER_BYTES, Reader};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedMutexGuard;

use crate::caches::fetch;
use crate::guard::{Parts, Purpose};
use crate::{AttachedFile, Code, Pool, Result, Ticket, blocking};

/// Few files need more than a reader's first limit, so it gets this much more only if it runs out.
const MORE_MEMORY: [u64; 2] = [128 * MIB, 512 * MIB];
/// Less passes as the process's overhead.
const UNCOUNTED_BYTES: u64 = 256 << 10;

/// Lets one request at a time work on each entry, so that the others find it in the cache.
#[derive(Default)]
pub(crate) struct KeyLocks(Mutex<HashMap<Key, Weak<tokio::sync::Mutex<()>>>>);

impl KeyLocks {
    async fn lock(&self, key: Key) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

/// One file, as one request reads it.
pub(crate) struct FileReading<'a> {
    pub pool: &'a Pool,
    pub ticket: &'a Ticket,
    pub file: &'a AttachedFile,
    /// Whether anything had to be computed.
    pub was_read: bool,
}

impl<'a> FileReading<'a> {
    pub fn new(pool: &'a Pool, ticket: &'a Ticket, file: &'a AttachedFile) -> Self {
        Self { pool, ticket, file, was_read: false }
    }

    /// `what` says all that the entry depends on, apart from the file's bytes.
    fn label(&self, what: &str) -> Label {
        let facts = &self.file.facts;
        let what = format!("{} {:?} {what}", env!("CARGO_PKG_VERSION"), facts.format);
        Label::new(Kind::Attachment, Key::of(&[&facts.hash, what.as_bytes()]))
    }

    fn put(&self, label: Label, bytes: &[u8]) {
        self.pool.guard.cache.put(label, bytes.len() as u64, |out| out.extend_from_slice(bytes));
    }

    /// Counts `bytes` against the request until it ends.
    pub async fn keep(&self, bytes: u64) -> Result<()> {
        if bytes > UNCOUNTED_BYTES {
            self.ticket.keep(
                self.pool.guard.ask(self.ticket, Parts::default(), Purpose::Input(bytes)).await?,
                bytes,
            );
        }
        Ok(())
    }

    pub async fn cached<T: Serialize + DeserializeOwned + Send + 'static>(
        &mut self,
        what: &str,
        compute: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let label = self.label(what);
        let _turn = self.pool.shared.file_locks.lock(label.key()).await;
        if let Some(blob) = fetch(&self.pool.guard.cache, &label).await {
            // The value, and the parts of a message that are made of it.
            self.keep(2 * blob.bytes.len() as u64).await?;
            if let Ok(value) = blocking(move || serde_json::from_slice(&blob.bytes)).await? {
                return Ok(value);
            }
        }
        let value = compute.await?;
        let (json, value) =
            blocking(|| (serde_json::to_vec(&value).unwrap_or_default(), value)).await?;
        self.put(label, &json);
        self.was_read = true;
        self.keep(2 * json.len() as u64).await.map(|()| value)
    }

    /// An image file for each of `names`, which together take at most `most_bytes`. `compute` is
    /// given the indices of those that are not cached.
    pub async fn cached_images<F: Future<Output = Result<Vec<Vec<u8>>>>>(
        &mut self,
        names: &[String],
        most_bytes: u64,
        compute: impl FnOnce(Vec<usize>) -> F,
    ) -> Result<Vec<Vec<u8>>> {
        let labels: Vec<_> = names.iter().map(|name| self.label(name)).collect();
        let _turn = self.pool.shared.file_locks.lock(self.label("images").key()).await;
        let hold =
            self.pool.guard.ask(self.ticket, Parts::default(), Purpose::Input(most_bytes)).await?;
        let mut files = Vec::new();
        for label in &labels {
            let blob = fetch(&self.pool.guard.cache, label).await;
            files.push(blob.map(|blob| blob.bytes.clone()).unwrap_or_default());
        }
        let missing: Vec<_> = (0..files.len()).filter(|&index| files[index].is_empty()).collect();
        if !missing.is_empty() {
            self.was_read = true;
            for (index, file) in missing.clone().into_iter().zip(compute(missing).await?) {
                self.put(labels[index].clone(), &file);
                files[index] = file;
            }
        }
        self.ticket.keep(hold, files.iter().map(|file| file.len() as u64).sum());
        Ok(files)
    }
}

impl Pool {
    /// Runs a reader whose heap may take `heap` bytes, with `beside` more for what it starts. No
    /// model is unloaded to give it more than that.
    pub(crate) async fn run_reader<'a, T, F: Future<Output = perch_media::Result<T>>>(
        &self,
        (ticket, file): (&Ticket, &'a AttachedFile),
        [heap, beside]: [u64; 2],
        work: impl Fn(Reader<'a>) -> F,
    ) -> Result<T> {
        // A quarter of the heap stands for this process's copy of the answer.
        let total = |memory: u64| memory + memory / 4 + beside + READER_BYTES;
        let hold = self.reserve(ticket, total(heap), "Reading the file").await?;
        let mut outcome = work(Reader { file, memory: heap }).await;
        drop(hold);
        for memory in MORE_MEMORY.map(|more| heap + more) {
            let Err(reached @ ReaderError::Expands(_)) = &outcome else { break };
            let _hold = match self
                .reserve(&ticket.clone().sparing(), total(memory), "Reading the file")
                .await
            {
                Err(failure) if failure.code == Code::PrefillMemoryExceeded => {
                    return Err(Code::InvalidAttachment
                        .because(format!("{reached} No more memory is free.")));
                }
                hold => hold?,
            };
            outcome = work(Reader { file, memory }).await;
        }
        Ok(outcome?)
    }
}
