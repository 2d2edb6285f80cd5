//! A handle on weights that live on the engine's thread. They are freed with the last handle.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use crate::worker::Command;

#[derive(Debug)]
struct Owner {
    id: u64,
    engine: mpsc::Sender<Command>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        drop(self.engine.send(Command::Free(self.id)));
    }
}

#[derive(Debug, Clone)]
pub struct Weights(Arc<Owner>);

impl Weights {
    /// No id is used twice, so a handle from before a restart never names newer weights.
    pub(crate) fn new(engine: mpsc::Sender<Command>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Owner { id, engine }))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}
