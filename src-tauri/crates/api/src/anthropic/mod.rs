//! Anthropic's `/v1/messages`.

mod client_tools;
mod request;
mod tools;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use perch_pool::{ChatEvent, ChatRequest, Code, Failure, FinishReason, Pool, Result, Summary};
use serde_json::{Value, json};

use crate::blocks::{Block, Blocks, Change, Content, random_id};
use crate::body::Body;
use crate::error::{ApiError, ApiResult};
use crate::openai::stats;
use crate::replies::{Head, Replies};
use crate::sse::{self, EventWriter, Framing};

/// Clients want one on each thinking block, and hand it back unread.
const SIGNATURE: &str = "perch";

pub(crate) async fn count_tokens(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let (request, ticket) = body.translate(request::read).await?;
    Ok(Json(json!({"input_tokens": pool.count_tokens(ChatRequest { ticket, ..request }).await?})))
}

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let read = body.translate(|body, images| {
        Ok((request::read(body, images)?, body.flag("stream")?, body.raw("max_tokens") == 0))
    });
    let ((request, streams, is_prefill_only), ticket) = read.await?;
    let replies = Replies::one(&pool, ChatRequest { ticket, ..request });
    if streams {
        let (head, events) = replies.stream().await?;
        return Ok(sse::respond(
            Stream { head, blocks: Blocks::default(), is_prefill_only },
            events,
        ));
    }
    let mut reply = replies.whole().await?.remove(0);
    if is_prefill_only {
        reply.deltas.clear();
        reply.summary = without_output(reply.summary);
    }
    let (blocks, summary) = (Blocks::whole(reply.deltas).0, reply.summary);
    let mut message = blank(&Head { model: reply.model, prompt_tokens: summary.prompt_tokens });
    message["content"] =
        blocks.iter().map(|block| content(block, &block.text, SIGNATURE)).collect();
    (message["stop_reason"], message["stop_sequence"]) =
        (stop_reason(&summary).into(), json!(summary.stop_string));
    (message["usage"], message["stats"]) = (usage(&summary), stats(&summary));
    Ok(Json(message).into_response())
}

fn blank(head: &Head) -> Value {
    json!({
        "id": format!("msg_{}", random_id()),
        "type": "message",
        "role": "assistant",
        "model": head.model,
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
        "usage": {"input_tokens": head.prompt_tokens, "output_tokens": 0},
    })
}

/// For a `max_tokens` of 0.
fn without_output(summary: Summary) -> Summary {
    Summary { finish: FinishReason::Length, stop_string: None, completion_tokens: 0, ..summary }
}

struct Stream {
    head: Head,
    blocks: Blocks,
    is_prefill_only: bool,
}

impl EventWriter for Stream {
    const FRAMING: Framing = Framing::Named;

    fn opening(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": blank(&self.head)})]
    }

    fn write(&mut self, _: usize, event: Result<ChatEvent>) -> Vec<Value> {
        let blocks = &mut self.blocks;
        match event {
            Ok(ChatEvent::Output { deltas, .. }) if !self.is_prefill_only => {
                let changes: Vec<Change> =
                    deltas.into_iter().flat_map(|delta| blocks.apply(delta)).collect();
                changes.into_iter().flat_map(|change| events(blocks, change)).collect()
            }
            Ok(ChatEvent::Progress { .. } | ChatEvent::Output { .. }) => Vec::new(),
            Ok(ChatEvent::Done(summary)) => {
                let summary = if self.is_prefill_only { without_output(summary) } else { summary };
                let delta = json!({"stop_reason": stop_reason(&summary), "stop_sequence": summary.stop_string});
                let ending = [
                    json!({"type": "message_delta", "delta": delta, "usage": usage(&summary), "stats": stats(&summary)}),
                    json!({"type": "message_stop"}),
                ];
                // As in Anthropic's own streams, a call that was cut off is never closed, so no client runs it.
                let last =
                    blocks.close().filter(|_| blocks.0.last().is_some_and(|own| !own.is_broken));
                last.into_iter().flat_map(|change| events(blocks, change)).chain(ending).collect()
            }
            Err(failure) => vec![envelope(failure)],
        }
    }

    fn keep_alive(&mut self) -> Value {
        json!({"type": "ping"})
    }
}

fn content(block: &Block, text: &str, signature: &str) -> Value {
    match &block.content {
        Content::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        Content::Text => json!({"type": "text", "text": text}),
        Content::Call(name) => {
            let input: Value = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}

fn events(blocks: &Blocks, change: Change) -> Vec<Value> {
    let delta = |index: usize, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    match change {
        Change::Opened(index) => vec![
            json!({"type": "content_block_start", "index": index, "content_block": content(&blocks.0[index], "", "")}),
        ],
        Change::Grew(index, text) => vec![match blocks.0[index].content {
            Content::Reasoning => delta(index, json!({"type": "thinking_delta", "thinking": text})),
            Content::Text => delta(index, json!({"type": "text_delta", "text": text})),
            Content::Call(_) => {
                delta(index, json!({"type": "input_json_delta", "partial_json": text}))
            }
        }],
        Change::Closed(index) => {
            let is_signed = blocks.0[index].content == Content::Reasoning;
            let signature = is_signed
                .then(|| delta(index, json!({"type": "signature_delta", "signature": SIGNATURE})));
            signature
                .into_iter()
                .chain([json!({"type": "content_block_stop", "index": index})])
                .collect()
        }
    }
}

fn stop_reason(summary: &Summary) -> &'static str {
    match summary.finish {
        FinishReason::ToolCalls => "tool_use",
        FinishReason::Length if summary.filled_window => "model_context_window_exceeded",
        FinishReason::Length => "max_tokens",
        FinishReason::Stop if summary.stop_string.is_some() => "stop_sequence",
        FinishReason::Stop => "end_turn",
    }
}

fn usage(summary: &Summary) -> Value {
    json!({
        "input_tokens": summary.prompt_tokens - summary.stats.cached_tokens,
        "cache_read_input_tokens": summary.stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": summary.completion_tokens,
    })
}

fn envelope(mut failure: Failure) -> Value {
    // Claude Code compacts its history on these words, which is the remedy for both.
    if matches!(failure.code, Code::ContextLengthExceeded | Code::PrefillMemoryExceeded) {
        failure.message = match failure.message.strip_prefix("The prompt is too long") {
            Some(rest) => format!("prompt is too long{rest}"),
            None => format!("prompt is too long for the memory that is free. {}", failure.message),
        };
    }
    let error = ApiError(failure);
    let kind = match error.status().as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let mut details = error.envelope()["error"].take();
    details["type"] = kind.into();
    details.as_object_mut().and_then(|fields| fields.shift_remove("param"));
    json!({"type": "error", "error": details})
}

/// Puts any failure on these routes in Anthropic's envelope, whichever layer it came from.
pub(crate) async fn rewrap_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if let Some(failure) = response.extensions_mut().remove::<Failure>().filter(|_| is_ours) {
        response.headers_mut().remove(axum::http::header::CONTENT_LENGTH);
        *response.body_mut() = envelope(failure).to_string().into();
    }
    response
}
