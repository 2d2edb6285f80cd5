//! `/v1/chat/completions`.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use perch_pool::{ChatEvent, Delta, Pool, Reply, TokenChoice};
use serde_json::{Value, json};

use super::{Envelope, Style, logprob_entries, read_chat_request, reserve_for_logprobs};
use crate::blocks::{Block, Blocks, Content, random_id};
use crate::body::Body;
use crate::error::{ApiError, ApiResult};
use crate::sse::{self, Framing};

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let ((request, style), ticket) = body
        .translate(|body, images| Ok((read_chat_request(body, images)?, Style::read(body)?)))
        .await?;
    let has_logprobs = request.logprobs.is_some();
    let logprobs = move |choices: &[TokenChoice]| {
        has_logprobs.then(|| json!({"content": logprob_entries(choices), "refusal": null})).into()
    };
    let reply = crate::request_log::chat(&pool, request, ticket).await?;
    if style.streams {
        return Ok(stream(reply, style, logprobs));
    }
    let envelope = Envelope::new("chatcmpl", "chat.completion", &reply.model);
    let (deltas, choices, summary) = reply.whole().await?;
    let _room = reserve_for_logprobs(&pool, &choices).await?;
    let choice = json!({"index": 0, "message": message(&Blocks::whole(deltas)), "logprobs": logprobs(&choices), "finish_reason": summary.finish});
    Ok(Json(envelope.with_totals(json!([choice]), &summary)).into_response())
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

fn stream(
    reply: Reply,
    style: Style,
    logprobs: impl Fn(&[TokenChoice]) -> Value + Send + 'static,
) -> Response {
    let envelope = Envelope::new("chatcmpl", "chat.completion.chunk", &reply.model);
    let choice = |delta: Value, logprobs: Value| json!({"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": null});
    let opening =
        envelope.around(json!([choice(json!({"role": "assistant", "content": ""}), Value::Null)]));
    let mut calls = 0;
    sse::respond(Framing::Chunks, vec![opening], reply, move |event| match event {
        Ok(ChatEvent::Progress { .. }) => Vec::new(),
        Ok(ChatEvent::Output { deltas, logprobs: choices }) => {
            let mut deltas: Vec<Value> =
                deltas.into_iter().filter_map(|delta| write_delta(delta, &mut calls)).collect();
            deltas.extend(deltas.is_empty().then(|| json!({"content": ""})));
            let mut logprobs = logprobs(&choices);
            deltas
                .into_iter()
                .map(|delta| envelope.around(json!([choice(delta, logprobs.take())])))
                .collect()
        }
        Ok(ChatEvent::Done(summary)) => envelope.last_chunks(
            json!({"index": 0, "delta": {}, "logprobs": null, "finish_reason": summary.finish}),
            &summary,
            style,
        ),
        Err(failure) => vec![ApiError(failure).envelope()],
    })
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
