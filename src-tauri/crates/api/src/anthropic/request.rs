//! Reads a Messages request.

use perch_pool::{ChatRequest, Message, Part, Result, Role};
use serde_json::Value;

use super::tools::{self, Deferred};
use crate::attachments::{AttachmentReader, FileSource};
use crate::common;
use crate::fields::Fields;
use crate::tools::add_call;

pub(super) fn read(body: &Fields, images: &AttachmentReader) -> Result<ChatRequest> {
    body.refuse(&["mcp_servers", "container"])?;
    // The protocol's way to fill the cache. The prefill yields one token, which is not sent.
    let max_tokens = common::max_tokens(body, "max_tokens")?.map(|most| most.max(1));
    let mut request = common::request(body, max_tokens)?;
    common::refuse_choices(body)?;
    request.stop = body.strings("stop_sequences")?;
    request.omits_cut_call = true;
    let deferred = tools::read(body, &mut request)?;
    common::read_format(body, "output_format", &mut request)?;
    // In this protocol a client that does not ask for thinking does not expect any.
    let thinking = body.child("thinking")?.filter(|thinking| thinking.raw("type") != "disabled");
    request.options.enable_thinking.get_or_insert(thinking.is_some());
    request.demands.thinking_budget =
        thinking.map_or(Ok(None), |thinking| thinking.get("budget_tokens"))?;
    if let Some(output) = body.child("output_config")? {
        common::read_format(&output, "format", &mut request)?;
        common::read_effort(&output, "effort", &mut request)?;
    }
    if let Some(budget) = request.demands.thinking_budget {
        common::set_effort(effort_for(budget), &mut request);
    }

    images.allow_placeholders(!request.conversation.tools.is_empty());
    let (mut reader, messages) = (Reader { images, deferred }, &mut request.conversation.messages);
    let system = reader.parts(body, "system")?;
    messages.extend((!system.is_empty()).then(|| Message::new(Role::System, system)));
    for fields in body.children("messages")? {
        reader.turn(&fields, messages)?;
    }
    request.conversation.continues_reply = messages.last().is_some_and(|last| {
        last.role == Role::Assistant && !last.fields.contains_key("tool_calls")
    });
    request.conversation.tools.extend(reader.deferred.referenced);
    request.omitted = images.omitted();
    Ok(request)
}

/// A model that has levels of effort is told the one that suits its budget, so that its reasoning
/// seldom has to be cut off.
fn effort_for(budget_tokens: usize) -> &'static str {
    match budget_tokens {
        ..4096 => "low",
        4096..16384 => "medium",
        _ => "high",
    }
}

/// Blocks are separate pieces of text, where the parts of a message run together.
fn extend(parts: &mut Vec<Part>, block: Vec<Part>) {
    if matches!((parts.last(), block.first()), (Some(Part::Text(_)), Some(Part::Text(_)))) {
        parts.push(Part::Text("\n".into()));
    }
    parts.extend(block);
}

struct Reader<'a> {
    images: &'a AttachmentReader,
    deferred: Deferred,
}

impl Reader<'_> {
    fn parts(&mut self, fields: &Fields, name: &str) -> Result<Vec<Part>> {
        if let Value::String(text) = fields.raw(name) {
            return Ok(vec![Part::Text(text.clone())]);
        }
        let mut parts = Vec::new();
        for block in fields.children(name)? {
            extend(&mut parts, self.block(&block)?);
        }
        Ok(parts)
    }

    fn block(&mut self, block: &Fields) -> Result<Vec<Part>> {
        let source = || block.child("source")?.ok_or_else(|| block.invalid("source", "is missing"));
        let part = match (block.require("type")?, block.raw("source")["type"].as_str()) {
            ("text", _) => Part::Text(block.require("text")?),
            ("image", Some("url")) => self.images.read(source()?.require("url")?, block)?,
            ("image", Some("file")) => {
                self.images.read_file(FileSource::Id(source()?.require("file_id")?), "", block)?
            }
            ("image", _) => self.images.read(source()?.require("data")?, block)?,
            ("document", Some(kind @ ("text" | "content"))) => {
                let body =
                    self.parts(&source()?, if kind == "text" { "data" } else { "content" })?;
                return headed(block, [("title", "Title"), ("context", "Context")], body);
            }
            ("document", kind) => {
                let source = match kind {
                    Some("url") => FileSource::Url(source()?.require("url")?),
                    Some("file") => FileSource::Id(source()?.require("file_id")?),
                    _ => FileSource::Base64(source()?.require("data")?),
                };
                let file = self.images.read_file(source, "", block)?;
                return headed(block, [("title", "Title"), ("context", "Context")], vec![file]);
            }
            ("search_result", _) => {
                let body = self.parts(block, "content")?;
                return headed(block, [("title", "Title"), ("source", "Source")], body);
            }
            ("tool_reference", _) => self.deferred.refer_to(block.require("tool_name")?),
            _ => self.images.unknown(block, "text, images, documents and tool traffic")?,
        };
        Ok(vec![part])
    }

    /// Each tool result becomes a message of its own, ahead of the rest of its turn.
    fn turn(&mut self, fields: &Fields, messages: &mut Vec<Message>) -> Result<()> {
        let role = match fields.require("role")? {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => Role::System,
            _ => return Err(fields.invalid("role", "must be user, assistant or system")),
        };
        match fields.raw("content") {
            Value::String(text) => {
                messages.push(Message::text(role, text));
                return Ok(());
            }
            Value::Null => return Err(fields.invalid("content", "is missing")),
            _ => {}
        }
        let (mut message, earlier) = (Message::new(role, Vec::new()), messages.len());
        let mut thoughts = Vec::new();
        for block in fields.children("content")? {
            match block.require("type")? {
                "thinking" => thoughts.push(block.require::<&str>("thinking")?),
                "redacted_thinking" => {}
                "tool_use" => add_call(
                    &mut message,
                    block.raw("id"),
                    block.require("name")?,
                    block.raw("input"),
                ),
                "tool_result" => messages.push(self.result(&block)?),
                _ => extend(&mut message.parts, self.block(&block)?),
            }
        }
        if !thoughts.is_empty() {
            message.fields.insert("reasoning_content".into(), thoughts.join("\n").into());
        }
        messages
            .extend((messages.len() == earlier || !message.parts.is_empty()).then_some(message));
        Ok(())
    }

    fn result(&mut self, block: &Fields) -> Result<Message> {
        let label = block.flag("is_error")?.then(|| Part::Text("Error: ".into()));
        let parts = label.into_iter().chain(self.parts(block, "content")?);
        let mut result = Message::new(Role::Tool, parts.collect());
        result.fields.insert("tool_call_id".into(), block.require::<&str>("tool_use_id")?.into());
        Ok(result)
    }
}

/// Puts a line for each of the block's `labelled` fields before `body`.
fn headed(block: &Fields, labelled: [(&str, &str); 2], body: Vec<Part>) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for (name, label) in labelled {
        parts.extend(block.get::<&str>(name)?.map(|text| Part::Text(format!("{label}: {text}\n"))));
    }
    Ok([parts, body].concat())
}
