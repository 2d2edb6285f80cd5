//! Sends replies as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_pool::{ChatEvent, Result};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::replies::Events;

/// Clients give up on a silent connection, and a queue or a long prefill is silent.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Bare data, ending in `[DONE]`.
    Chunks,
    /// Each event is named by its `type`.
    Named,
}

/// Turns replies into one protocol's events.
pub(crate) trait EventWriter: Send + 'static {
    const FRAMING: Framing;

    fn opening(&mut self) -> Vec<Value>;

    /// `index` counts the replies of one request.
    fn write(&mut self, index: usize, event: Result<ChatEvent>) -> Vec<Value>;

    /// An event that says nothing new. An SSE comment would not reset Codex's idle timer.
    fn keep_alive(&mut self) -> Value;
}

/// The stream ends at the first failure.
pub(crate) fn respond<W: EventWriter>(mut writer: W, events: Events) -> Response {
    let opening = stream::iter(writer.opening());
    let rest = stream::unfold(Some((writer, events)), async |state| {
        let ((mut writer, mut events), due) = (state?, Instant::now() + KEEP_ALIVE);
        loop {
            let (data, goes_on) = match timeout_at(due, events.next()).await {
                Ok(next) => {
                    let (index, event) = next?;
                    let goes_on = event.is_ok();
                    (writer.write(index, event), goes_on)
                }
                Err(_) => (vec![writer.keep_alive()], true),
            };
            if !data.is_empty() {
                return Some((stream::iter(data), goes_on.then_some((writer, events))));
            }
        }
    });
    let frame = |data: Value| match W::FRAMING {
        Framing::Chunks => Event::default().data(data.to_string()),
        Framing::Named => {
            Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
        }
    };
    let last = (W::FRAMING == Framing::Chunks).then(|| Event::default().data("[DONE]"));
    let events = opening.chain(rest.flatten()).map(frame).chain(stream::iter(last));
    Sse::new(events.map(Ok::<_, Infallible>)).into_response()
}
