//! The background tasks: one ticks the memory guard, and one rescans the model folders.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::{Pool, blocking};

const WHILE_BUSY: Duration = Duration::from_millis(100);
const WHILE_IDLE: Duration = Duration::from_secs(2);
/// A copy or a download fires many events; they are taken together.
const DEBOUNCE: Duration = Duration::from_millis(500);
/// For a folder that is missing, such as one on a disk that is not plugged in.
const RETRY: Duration = Duration::from_secs(3);

pub(crate) async fn watch_memory(pool: Pool) {
    let mut changes = pool.notifier().changes();
    loop {
        let reading = pool.read_memory();
        pool.guard.history.record(reading.process_bytes, reading.ceiling_bytes);
        pool.bring_back();
        sleep(WHILE_BUSY).await;
        if reading.process_bytes <= reading.ceiling_bytes && pool.guard.core().state.is_idle() {
            drop(timeout(WHILE_IDLE - WHILE_BUSY, changes.changed()).await);
        }
    }
}

pub(crate) async fn watch_folders(pool: Pool) {
    let existing = || -> Vec<PathBuf> {
        let folders = pool.catalog().folders().into_iter();
        folders.map(|folder| folder.path).filter(|path| path.is_dir()).collect()
    };
    // A disk that is mounted inside a searched folder, or behind a link, fires no event there.
    let awaits_model = || !pool.missing().is_empty();
    let changed = Arc::new(Notify::new());
    loop {
        let watched = existing();
        let (paths, signal) = (watched.clone(), changed.clone());
        let _watcher =
            blocking(move || perch_catalog::watch(&paths, move || signal.notify_one())).await;
        // Something may have changed before the watch began.
        changed.notify_one();
        while existing() == watched {
            if timeout(RETRY, changed.notified()).await.is_ok() || awaits_model() {
                sleep(DEBOUNCE).await;
                if let Err(failure) = pool.rescan().await {
                    tracing::warn!("the model folders were not scanned: {failure}");
                }
            }
        }
    }
}
