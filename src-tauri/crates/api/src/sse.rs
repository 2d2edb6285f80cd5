//! Sends a reply as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_pool::{ChatEvent, Reply, Result};
use serde_json::{Value, json};

/// Clients give up on a silent connection, and a long prefill is silent.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Bare data, ending in `[DONE]`.
    Chunks,
    /// Each event is named by its `type`.
    Named,
    /// The same, with `ping` events for keep-alives.
    NamedWithPings,
}

fn named(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

pub(crate) fn respond(
    framing: Framing,
    opening: Vec<Value>,
    reply: Reply,
    mut write: impl FnMut(Result<ChatEvent>) -> Vec<Value> + Send + 'static,
) -> Response {
    let is_bare = framing == Framing::Chunks;
    let data = stream::iter(opening)
        .chain(reply.into_stream().flat_map(move |event| stream::iter(write(event))));
    let events =
        data.map(
            move |data| if is_bare { Event::default().data(data.to_string()) } else { named(data) },
        );
    let events = events.chain(stream::iter(is_bare.then(|| Event::default().data("[DONE]"))));
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE);
    let keep_alive = if framing == Framing::NamedWithPings {
        keep_alive.event(named(json!({"type": "ping"})))
    } else {
        keep_alive
    };
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive).into_response()
}
