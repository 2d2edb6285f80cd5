//! A cache entry on its way to a sequence, from RAM or from disk.

use std::sync::Arc;
use std::task::Poll;

use perch_cache::{Blob, Cache, Key};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::job::Client;

pub(super) enum Delivery {
    Unasked(Key),
    Asked(oneshot::Receiver<Option<Arc<Blob>>>),
    /// `None` is a miss.
    Arrived(Option<Arc<Blob>>),
}

impl Delivery {
    pub fn poll(&mut self, cache: &Cache, client: &Client) -> Poll<Option<Arc<Blob>>> {
        loop {
            *self = match self {
                Self::Unasked(key) => {
                    let ((reply, answer), engine) = (oneshot::channel(), client.engine.clone());
                    cache.fetch(*key, move |blob| {
                        drop(reply.send(blob));
                        engine.wake();
                    });
                    Self::Asked(answer)
                }
                Self::Asked(answer) => match answer.try_recv() {
                    Err(TryRecvError::Empty) => return Poll::Pending,
                    blob => Self::Arrived(blob.ok().flatten()),
                },
                Self::Arrived(blob) => return Poll::Ready(blob.clone()),
            };
        }
    }
}
