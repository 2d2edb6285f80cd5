//! A handle on weights that live on the engine's thread. They are freed with the last handle.

use std::sync::{Arc, Weak, mpsc};

use tokio::sync::watch;

use crate::worker::Command;

#[derive(Debug)]
struct Owner {
    id: u64,
    engine: mpsc::Sender<Command>,
    /// Closes once the memory has been given back.
    alive: watch::Receiver<()>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        drop(self.engine.send(Command::Free(self.id)));
    }
}

#[derive(Debug, Clone)]
pub struct Weights(Arc<Owner>);

/// Weights that were let go, but that a running job may still hold.
#[derive(Debug, Clone)]
pub struct WeakWeights {
    owner: Weak<Owner>,
    alive: watch::Receiver<()>,
}

impl Weights {
    pub(crate) fn new(id: u64, engine: mpsc::Sender<Command>, alive: watch::Receiver<()>) -> Self {
        Self(Arc::new(Owner { id, engine, alive }))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub fn release(self) -> WeakWeights {
        WeakWeights { owner: Arc::downgrade(&self.0), alive: self.0.alive.clone() }
    }
}

impl WeakWeights {
    pub fn revive(&self) -> Option<Weights> {
        self.owner.upgrade().map(Weights)
    }

    pub async fn freed(mut self) {
        while self.alive.changed().await.is_ok() {}
    }
}
