//! A handle on weights that live on the engine's thread. They are freed with the last handle.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

struct Owner {
    id: u64,
    free: Box<dyn Fn(u64) + Send + Sync>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        (self.free)(self.id);
    }
}

#[derive(Clone)]
pub struct Weights(Arc<Owner>);

impl Weights {
    /// `free` is called with the id when the last handle is dropped. No id is used twice, so a
    /// handle from before a restart never names newer weights.
    pub(crate) fn new(free: impl Fn(u64) + Send + Sync + 'static) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(Arc::new(Owner { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), free: Box::new(free) }))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Weights").field(&self.0.id).finish()
    }
}
