//! Reads a Responses request.

use std::collections::HashSet;

use perch_pool::{ChatRequest, Code, Message, Part, Result, Role};
use serde_json::{Value, json};

use super::Store;
use super::toolbox::{INPUT, SEARCH, Toolbox, flat_name};
use crate::attachments::AttachmentReader;
use crate::common;
use crate::fields::Fields;
use crate::openai::parts;
use crate::tools::{add_call, read_choice};

/// The messages are those of `input` alone. The reader keeps what is needed to write the calls.
pub(super) fn read(body: &Fields, reader: &mut ItemReader) -> Result<ChatRequest> {
    body.refuse(&["background", "conversation", "prompt"])?;
    if body.raw("truncation") == "auto" {
        return Err(body.invalid(
            "truncation",
            "must be \"disabled\": Perch drops nothing from a conversation",
        ));
    }
    let mut request = common::request(body, common::max_tokens(body, "max_output_tokens")?)?;
    common::refuse_choices(body)?;
    request.omits_cut_call = true;
    let wants_logprobs =
        body.strings("include")?.iter().any(|field| field == "message.output_text.logprobs");
    request.logprobs =
        body.get("top_logprobs")?.filter(|&count| count > 0).or(wants_logprobs.then_some(0));
    if let Some(text) = body.child("text")? {
        common::read_format(&text, "format", &mut request)?;
    }
    if let Some(reasoning) = body.child("reasoning")? {
        common::read_effort(&reasoning, "effort", &mut request)?;
    }
    match body.raw("input") {
        Value::String(text) => reader.messages.push(Message::text(Role::User, text)),
        _ => {
            let items = body.children("input")?;
            let adds_tools = items.iter().any(|item| item.raw("type") == "additional_tools");
            reader.images.allow_placeholders(adds_tools || !reader.toolbox.tools.is_empty());
            items.iter().try_for_each(|item| reader.read(item))?
        }
    }
    read_choice(body, &mut request, |entry| reader.toolbox.chosen(entry))?;
    request.conversation.messages = std::mem::take(&mut reader.messages);
    request.conversation.tools = std::mem::take(&mut reader.toolbox.tools);
    request.omitted = reader.images.omitted();
    Ok(request)
}

/// Turns items into messages. Reasoning, text and calls that follow each other make one turn.
pub(super) struct ItemReader<'a> {
    images: &'a AttachmentReader,
    store: &'a Store,
    referenced: HashSet<String>,
    pub toolbox: Toolbox,
    pub messages: Vec<Message>,
}

impl<'a> ItemReader<'a> {
    pub fn new(images: &'a AttachmentReader, store: &'a Store, toolbox: Toolbox) -> Self {
        Self { images, store, referenced: HashSet::new(), toolbox, messages: Vec::new() }
    }

    pub fn read(&mut self, item: &Fields) -> Result<()> {
        let is_reference = item.raw("role").is_null() && item.raw("id").is_string();
        let name = || Ok(flat_name(item.get("namespace")?, item.require("name")?));
        match item.get("type")?.unwrap_or(if is_reference { "item_reference" } else { "message" }) {
            "message" => {
                match (parts::role(item)?, parts::content(item, "content", self.images)?) {
                    (Role::Assistant, parts) => self.say(parts),
                    (role, parts) => self.messages.push(Message::new(role, parts)),
                }
            }
            "reasoning" => {
                let content = Some(item.children("content")?).filter(|content| !content.is_empty());
                let pieces = content.map_or_else(|| item.children("summary"), Ok)?;
                let text: String = pieces
                    .iter()
                    .map(|piece| piece.require::<&str>("text"))
                    .collect::<Result<_>>()?;
                if !text.is_empty() {
                    self.reply(|_| false).fields.insert("reasoning_content".into(), text.into());
                }
            }
            "function_call" => self.call(item, name(), item.raw("arguments"))?,
            "custom_tool_call" => self.call(item, name(), &json!({INPUT: item.raw("input")}))?,
            "tool_search_call" => self.call(item, Ok(SEARCH.into()), item.raw("arguments"))?,
            "function_call_output" | "custom_tool_call_output" => {
                self.result(item.require("call_id")?, parts::content(item, "output", self.images)?)
            }
            "tool_search_output" => {
                let text = self.toolbox.load(item)?;
                self.result(item.get("call_id")?.unwrap_or_default(), vec![Part::Text(text)]);
            }
            "additional_tools" => {
                let text = self.toolbox.load(item)?;
                self.messages.push(Message::text(Role::System, text));
            }
            "item_reference" => self.refer_to(item)?,
            other => {
                let part = self
                    .images
                    .unknown(item, "messages, reasoning, and calls with their outputs")?;
                match other.ends_with("_call") {
                    true => self.say(vec![part]),
                    false => self.messages.push(Message::new(Role::User, vec![part])),
                }
            }
        }
        Ok(())
    }

    /// The assistant's turn to add to: the last message if it `can_join`, or else a new one.
    fn reply(&mut self, can_join: impl Fn(&Message) -> bool) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant || !can_join(last)) {
            self.messages.push(Message::new(Role::Assistant, Vec::new()));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    /// Text after a call joins that turn, so that the call's result still follows it.
    fn say(&mut self, parts: Vec<Part>) {
        let reply =
            self.reply(|last| last.parts.is_empty() || last.fields.contains_key("tool_calls"));
        reply.parts.extend((!reply.parts.is_empty()).then(|| Part::Text("\n".into())));
        reply.parts.extend(parts);
    }

    /// A call that was cut off was never run.
    fn call(&mut self, item: &Fields, name: Result<String>, arguments: &Value) -> Result<()> {
        if item.raw("status") != "incomplete" {
            add_call(self.reply(|_| true), item.raw("call_id"), &name?, arguments);
        }
        Ok(())
    }

    fn result(&mut self, call_id: &str, parts: Vec<Part>) {
        let mut result = Message::new(Role::Tool, parts);
        result.fields.insert("tool_call_id".into(), call_id.into());
        self.messages.push(result);
    }

    fn refer_to(&mut self, reference: &Fields) -> Result<()> {
        let id: &str = reference.require("id")?;
        // One item named many times would make a prompt far larger than its request.
        if !self.referenced.insert(id.into()) {
            return Ok(());
        }
        if let Some(item) = self.store.item(id) {
            return self.read(&Fields::new(&item));
        }
        let gone = Code::ResponseNotFound
            .because("The item that it refers to is no longer stored. Send the item itself.");
        let part = self.images.omit(gone, reference)?;
        // Reasoning is no part of what was said.
        if !id.starts_with("rs_") {
            self.say(vec![part]);
        }
        Ok(())
    }
}
