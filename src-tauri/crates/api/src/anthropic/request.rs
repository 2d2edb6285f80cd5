//! Reads a Messages request.

use perch_pool::{ChatRequest, Message, Part, Result, Role, ToolChoice};
use serde_json::Value;

use crate::common;
use crate::fields::Fields;
use crate::images::ImageReader;

pub(super) fn read(body: &Fields, images: &ImageReader) -> Result<ChatRequest> {
    body.refuse(&["mcp_servers", "container"])?;
    let mut request = common::request(body, body.get("max_tokens")?)?;
    request.stop = body.strings("stop_sequences")?;
    read_tools(body, &mut request)?;
    common::read_format(body, "output_format", &mut request)?;
    if let Some(output) = body.child("output_config")? {
        common::read_format(&output, "format", &mut request)?;
    }
    // In this protocol a client that does not ask for thinking does not expect any.
    let thinking = body.child("thinking")?.filter(|thinking| thinking.raw("type") != "disabled");
    request.options.enable_thinking.get_or_insert(thinking.is_some());
    request.demands.thinking_budget =
        thinking.map_or(Ok(None), |thinking| thinking.get("budget_tokens"))?;

    let messages = &mut request.conversation.messages;
    let system = parts(body, "system", images)?;
    messages.extend((!system.is_empty()).then(|| Message::new(Role::System, system)));
    for fields in body.children("messages")? {
        read_turn(&fields, images, messages)?;
    }
    request.conversation.continues_reply = messages.last().is_some_and(|last| {
        last.role == Role::Assistant && !last.fields.contains_key("tool_calls")
    });
    Ok(request)
}

fn read_tools(body: &Fields, request: &mut ChatRequest) -> Result<()> {
    for fields in body.children("tools")? {
        if let Some(kind) = fields.get::<&str>("type")?.filter(|kind| *kind != "custom") {
            return Err(fields.invalid(
                "type",
                &format!("is \"{kind:.60}\"; Perch calls only tools that the client defines"),
            ));
        }
        request.conversation.tools.push(common::tool(&fields, "input_schema")?);
    }
    let Some(choice) = body.child("tool_choice")? else { return Ok(()) };
    request.demands.is_single_call = choice.flag("disable_parallel_tool_use")?;
    request.demands.tool_choice = match choice.require("type")? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.require("name")?),
        _ => return Err(choice.invalid("type", "must be auto, none, any or tool")),
    };
    Ok(())
}

/// Blocks are separate pieces of text, where the parts of a message run together.
fn push(parts: &mut Vec<Part>, part: Part) {
    if matches!((parts.last(), &part), (Some(Part::Text(_)), Part::Text(_))) {
        parts.push(Part::Text("\n".into()));
    }
    parts.push(part);
}

fn parts(fields: &Fields, name: &str, images: &ImageReader) -> Result<Vec<Part>> {
    if let Value::String(text) = fields.raw(name) {
        return Ok(vec![Part::Text(text.clone())]);
    }
    let mut parts = Vec::new();
    for block in fields.children(name)? {
        push(&mut parts, part(&block, images)?);
    }
    Ok(parts)
}

fn part(block: &Fields, images: &ImageReader) -> Result<Part> {
    let source = || block.child("source")?.ok_or_else(|| block.invalid("source", "is missing"));
    match block.require("type")? {
        "text" => Ok(Part::Text(block.require("text")?)),
        "image" => images.read(
            source()?.require(if block.raw("source")["type"] == "url" { "url" } else { "data" })?,
            block,
        ),
        "document" if block.raw("source")["type"] == "text" => {
            Ok(Part::Text(source()?.require("data")?))
        }
        other => Err(block.invalid(
            "type",
            &format!("is \"{other:.60}\"; Perch reads text, images and tool traffic"),
        )),
    }
}

/// Each tool result becomes a message of its own, ahead of the rest of its turn.
fn read_turn(fields: &Fields, images: &ImageReader, messages: &mut Vec<Message>) -> Result<()> {
    let role = match fields.require("role")? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "system" => Role::System,
        _ => return Err(fields.invalid("role", "must be user, assistant or system")),
    };
    if let Value::String(text) = fields.require("content")? {
        messages.push(Message::text(role, text));
        return Ok(());
    }
    let (mut message, earlier) = (Message::new(role, Vec::new()), messages.len());
    for block in fields.children("content")? {
        match block.require("type")? {
            "thinking" => drop(
                message
                    .fields
                    .insert("reasoning_content".into(), block.require::<&str>("thinking")?.into()),
            ),
            "redacted_thinking" => {}
            "tool_use" => common::add_call(
                &mut message,
                block.raw("id"),
                block.require("name")?,
                block.raw("input"),
            ),
            "tool_result" => {
                let label = block.flag("is_error")?.then(|| Part::Text("Error: ".into()));
                let mut result = Message::new(
                    Role::Tool,
                    label.into_iter().chain(parts(&block, "content", images)?).collect(),
                );
                result
                    .fields
                    .insert("tool_call_id".into(), block.require::<&str>("tool_use_id")?.into());
                messages.push(result);
            }
            _ => push(&mut message.parts, part(&block, images)?),
        }
    }
    messages.extend((messages.len() == earlier || !message.parts.is_empty()).then_some(message));
    Ok(())
}
