//! `/v1/chat/completions`.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use perch_pool::{ChatRequest, Delta, Pool, TokenChoice};
use serde_json::{Value, json};

use super::chunks::{Choice, Chunks};
use super::{Envelope, Style, logprob_entries, read_chat_request, reserve_for_logprobs};
use crate::blocks::{Block, Blocks, Content, random_id};
use crate::body::Body;
use crate::error::ApiResult;
use crate::replies::Replies;
use crate::sse;

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let ((request, style), ticket) = body
        .translate(|body, images| Ok((read_chat_request(body, images)?, Style::read(body)?)))
        .await?;
    let (has_logprobs, request) = (request.logprobs.is_some(), ChatRequest { ticket, ..request });
    let replies =
        Replies::several(&pool, request, style.choices, move |index, own| style.reseed(index, own));
    if style.streams {
        let (head, events) = replies.stream().await?;
        let envelope = Envelope::new("chatcmpl", "chat.completion.chunk", &head.model);
        let chunks = Chunks::new(envelope, style, || Streamed { has_logprobs, calls: 0 });
        return Ok(sse::respond(chunks, events));
    }
    let replies = replies.whole().await?;
    let _room =
        reserve_for_logprobs(&pool, Vec::from_iter(replies.iter().flat_map(|own| &own.logprobs)))
            .await?;
    let envelope = Envelope::new("chatcmpl", "chat.completion", &replies[0].model);
    let total = style.total(&Vec::from_iter(replies.iter().map(|own| &own.summary)));
    let choices = replies.into_iter().enumerate().map(|(index, reply)| {
        json!({
            "index": index,
            "message": message(&Blocks::whole(reply.deltas)),
            "logprobs": has_logprobs.then(|| logprobs(&reply.logprobs)),
            "finish_reason": reply.summary.finish,
        })
    });
    Ok(Json(envelope.with_totals(choices.collect(), &total)).into_response())
}

fn logprobs(tokens: &[TokenChoice]) -> Value {
    json!({"content": logprob_entries(tokens), "refusal": null})
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": format!("call_{id}"), "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn message(blocks: &Blocks) -> Value {
    let as_call = |block: &Block| {
        if let Content::Call(name) = &block.content {
            Some(call(&block.id, name, &block.text))
        } else {
            None
        }
    };
    let calls: Vec<Value> = blocks.0.iter().filter_map(as_call).collect();
    let text =
        Some(blocks.joined(&Content::Text)).filter(|text| !text.is_empty() || calls.is_empty());
    let (mut message, reasoning) = (
        json!({"role": "assistant", "content": text, "refusal": null}),
        blocks.joined(&Content::Reasoning),
    );
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

struct Streamed {
    has_logprobs: bool,
    calls: usize,
}

impl Choice for Streamed {
    fn opening(&mut self) -> Option<Value> {
        Some(json!({"delta": {"role": "assistant", "content": ""}, "logprobs": null}))
    }

    fn output(&mut self, deltas: Vec<Delta>, tokens: &[TokenChoice]) -> Vec<Value> {
        let mut deltas: Vec<Value> =
            deltas.into_iter().filter_map(|delta| write_delta(delta, &mut self.calls)).collect();
        deltas.extend(deltas.is_empty().then(|| json!({"content": ""})));
        let mut logprobs = self.has_logprobs.then(|| logprobs(tokens));
        deltas
            .into_iter()
            .map(|delta| json!({"delta": delta, "logprobs": logprobs.take()}))
            .collect()
    }

    fn empty() -> Value {
        json!({"delta": {}, "logprobs": null})
    }
}

/// `calls` counts those that have begun.
fn write_delta(delta: Delta, calls: &mut usize) -> Option<Value> {
    let mut call = match delta {
        Delta::Reasoning(text) => return Some(json!({"reasoning_content": text})),
        Delta::Text(text) => return Some(json!({"content": text})),
        Delta::CallBroken => return None,
        Delta::Arguments(text) => json!({"function": {"arguments": text}}),
        Delta::Call(name) => {
            *calls += 1;
            call(&random_id(), &name, "")
        }
    };
    call["index"] = (*calls - 1).into();
    Some(json!({"tool_calls": [call]}))
}
