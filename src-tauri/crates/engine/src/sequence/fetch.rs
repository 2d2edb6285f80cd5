//! A non-blocking read of one cache entry, from RAM or from disk.

use std::sync::Arc;
use std::task::Poll;

use perch_cache::{Blob, Cache, Key};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::job::Client;

pub(super) enum CacheFetch {
    NotStarted(Key),
    Pending(oneshot::Receiver<Option<Arc<Blob>>>),
    /// `None` is a miss.
    Done(Option<Arc<Blob>>),
}

impl CacheFetch {
    pub fn poll(&mut self, cache: &Cache, client: &Client) -> Poll<Option<Arc<Blob>>> {
        loop {
            *self = match self {
                Self::NotStarted(key) => {
                    let ((reply, answer), engine) = (oneshot::channel(), client.engine.clone());
                    cache.fetch(*key, move |blob| {
                        drop(reply.send(blob));
                        engine.wake();
                    });
                    Self::Pending(answer)
                }
                Self::Pending(answer) => match answer.try_recv() {
                    Err(TryRecvError::Empty) => return Poll::Pending,
                    blob => Self::Done(blob.ok().flatten()),
                },
                Self::Done(blob) => return Poll::Ready(blob.clone()),
            };
        }
    }
}
