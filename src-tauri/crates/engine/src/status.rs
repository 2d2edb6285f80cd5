//! What other threads know of the worker, and what they are told if it drops a request.

use tokio::sync::watch;

use crate::Error;

/// Published by the engine's thread. The channel closes when that thread ends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Status {
    pub restarts: u64,
    pub is_running: bool,
}

pub(crate) fn restarted() -> Error {
    Error::Device("the engine failed and restarted".into())
}

/// Made before a request is sent, to explain a reply channel that closes with no answer.
#[derive(Debug)]
pub(crate) struct FailureWatch {
    status: watch::Receiver<Status>,
    restarts_before: u64,
}

impl FailureWatch {
    pub fn new(status: &watch::Receiver<Status>) -> Self {
        Self { status: status.clone(), restarts_before: status.borrow().restarts }
    }

    /// A panic drops reply channels as it unwinds, so this waits until the restart has been
    /// counted.
    pub async fn error(&mut self) -> Error {
        match self.status.wait_for(|status| status.restarts > self.restarts_before).await {
            Ok(_) => restarted(),
            Err(_) => Error::Stopped,
        }
    }
}
