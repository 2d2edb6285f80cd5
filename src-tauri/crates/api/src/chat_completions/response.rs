//! Writes a chat completion, whole or as a stream of chunks.

use std::convert::Infallible;
use std::time::UNIX_EPOCH;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_pool::{ChatEvent, Reply, Result, Summary, TokenChoice, TokenLogprob};
use serde_json::{Value, json};

use crate::error::ApiError;

/// JSON has no minus infinity; this is what OpenAI sends for it.
const LOWEST_LOGPROB: f32 = -9999.0;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Style {
    pub streams: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
}

pub(super) struct Writer {
    id: String,
    created: u64,
    model: String,
    style: Style,
}

impl Writer {
    pub fn new(model: String, style: Style) -> Self {
        let created = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        Self { id: format!("chatcmpl-{:032x}", fastrand::u128(..)), created, model, style }
    }

    fn object(&self, choices: Value) -> Value {
        let kind = if self.style.streams { "chat.completion.chunk" } else { "chat.completion" };
        json!({"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices})
    }

    fn logprobs(&self, choices: &[TokenChoice]) -> Value {
        let entries = choices.iter().map(|choice| {
            let mut entry = logprob(&choice.chosen);
            entry["top_logprobs"] = choice.top.iter().map(logprob).collect();
            entry
        });
        self.style
            .has_logprobs
            .then(|| json!({"content": entries.collect::<Value>(), "refusal": null}))
            .into()
    }

    pub fn whole(&self, text: &str, logprobs: &[TokenChoice], summary: &Summary) -> Value {
        let mut completion = self.object(json!([{
            "index": 0,
            "message": {"role": "assistant", "content": text, "refusal": null},
            "logprobs": self.logprobs(logprobs),
            "finish_reason": summary.finish,
        }]));
        (completion["usage"], completion["stats"]) = (usage(summary), stats(summary));
        completion
    }

    fn chunk(&self, delta: Value, logprobs: Value, finish: Value) -> Value {
        self.object(
            json!([{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish}]),
        )
    }

    fn chunks(&self, event: Result<ChatEvent>) -> Vec<Value> {
        match event {
            Ok(ChatEvent::Progress { .. }) => Vec::new(),
            Ok(ChatEvent::Text { text, logprobs }) => {
                vec![self.chunk(json!({"content": text}), self.logprobs(&logprobs), Value::Null)]
            }
            Ok(ChatEvent::Done(summary)) => {
                let mut chunks = vec![self.chunk(json!({}), Value::Null, json!(summary.finish))];
                if self.style.streams_usage {
                    chunks.push(self.object(json!([])));
                    chunks[1]["usage"] = usage(&summary);
                }
                chunks.iter_mut().for_each(|chunk| chunk["stats"] = stats(&summary));
                chunks
            }
            Err(failure) => vec![ApiError(failure).envelope()],
        }
    }

    pub fn stream(self, reply: Reply) -> Response {
        let opening =
            self.chunk(json!({"role": "assistant", "content": ""}), Value::Null, Value::Null);
        let chunks = stream::iter([opening])
            .chain(reply.into_stream().flat_map(move |event| stream::iter(self.chunks(event))));
        let lines =
            chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }
}

fn logprob(token: &TokenLogprob) -> Value {
    json!({
        "token": String::from_utf8_lossy(&token.bytes),
        "id": token.id,
        "logprob": token.logprob.max(LOWEST_LOGPROB),
        "bytes": token.bytes,
    })
}

fn usage(summary: &Summary) -> Value {
    json!({
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.stats.cached_tokens},
    })
}

fn stats(summary: &Summary) -> Value {
    let mut stats = json!(summary.stats);
    stats["tokens_per_second"] = summary.tokens_per_second.into();
    stats
}
