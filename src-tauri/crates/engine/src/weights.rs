//! A handle on weights that live on the engine's thread. They are freed with the last handle.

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
    pub(crate) fn new(id: u64, engine: mpsc::Sender<Command>) -> Self {
        Self(Arc::new(Owner { id, engine }))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}
