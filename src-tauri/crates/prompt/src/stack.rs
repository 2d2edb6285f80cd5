//! A thread for libraries that recurse over a request, since a stack overflow ends the process.

use std::{panic, thread};

use crate::{Error, Result};

/// Several times what the limits on depth allow in a debug build. Only the part in use is resident.
const STACK_BYTES: usize = 64 << 20;

pub(crate) fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("prompt".into()).stack_size(STACK_BYTES);
        let worker = builder.spawn_scoped(scope, work).map_err(|error| {
            Error::InvalidRequest(format!("No thread could be started for the request: {error}."))
        })?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
