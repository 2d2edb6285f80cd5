//! Reads a Responses request.

use perch_pool::{ChatRequest, Message, Result, Role};
use serde_json::Value;

use crate::common;
use crate::fields::Fields;
use crate::images::ImageReader;
use crate::openai::parts;

/// The messages are those of `input` alone.
pub(super) fn read(body: &Fields, images: &ImageReader) -> Result<ChatRequest> {
    body.refuse(&["background", "conversation", "prompt"])?;
    if body.raw("truncation") == "auto" {
        return Err(body.invalid(
            "truncation",
            "must be \"disabled\": Perch drops nothing from a conversation",
        ));
    }
    let mut request = common::request(body, body.get("max_output_tokens")?)?;
    let wants_logprobs =
        body.strings("include")?.iter().any(|field| field == "message.output_text.logprobs");
    request.logprobs =
        body.get("top_logprobs")?.filter(|&count| count > 0).or(wants_logprobs.then_some(0));
    common::read_functions(body, &mut request)?;
    if let Some(text) = body.child("text")? {
        common::read_format(&text, "format", &mut request)?;
    }
    if let Some(reasoning) = body.child("reasoning")? {
        common::read_effort(&reasoning, "effort", &mut request)?;
    }
    request.conversation.messages = match body.raw("input") {
        Value::String(text) => vec![Message::text(Role::User, text)],
        _ => items(&body.children("input")?, images)?,
    };
    Ok(request)
}

/// Reasoning, text and calls that follow each other make one assistant turn.
pub(super) fn items(items: &[Fields], images: &ImageReader) -> Result<Vec<Message>> {
    fn reply(messages: &mut Vec<Message>, can_join: impl Fn(&Message) -> bool) -> &mut Message {
        if messages.last().is_none_or(|last| last.role != Role::Assistant || !can_join(last)) {
            messages.push(Message::new(Role::Assistant, Vec::new()));
        }
        let last = messages.len() - 1;
        &mut messages[last]
    }

    let mut messages = Vec::new();
    for item in items {
        match item.get("type")?.unwrap_or("message") {
            "message" => match (parts::role(item)?, parts::content(item, "content", images)?) {
                (Role::Assistant, parts) => {
                    reply(&mut messages, |last| last.parts.is_empty()).parts = parts
                }
                (role, parts) => messages.push(Message::new(role, parts)),
            },
            "reasoning" => {
                let content = Some(item.children("content")?).filter(|content| !content.is_empty());
                let pieces = content.map_or_else(|| item.children("summary"), Ok)?;
                let text: String = pieces
                    .iter()
                    .map(|piece| piece.require::<&str>("text"))
                    .collect::<Result<_>>()?;
                if !text.is_empty() {
                    reply(&mut messages, |_| false)
                        .fields
                        .insert("reasoning_content".into(), text.into());
                }
            }
            "function_call" => common::add_call(
                reply(&mut messages, |_| true),
                item.raw("call_id"),
                item.require("name")?,
                item.raw("arguments"),
            ),
            "function_call_output" => {
                let mut result = Message::new(Role::Tool, parts::content(item, "output", images)?);
                result
                    .fields
                    .insert("tool_call_id".into(), item.require::<&str>("call_id")?.into());
                messages.push(result);
            }
            other => {
                return Err(item.invalid(
                    "type",
                    &format!(
                        "is \"{other:.60}\"; Perch reads messages, reasoning and function calls"
                    ),
                ));
            }
        }
    }
    Ok(messages)
}
