//! A conversation, in the form that every protocol is translated to.

use serde_json::{Map, Value};

use crate::{AttachedFile, ImageFile, Tool};

/// Typical markup around a message, a tool or an image.
const ITEM_BYTES: usize = 48;
/// Typical markup around a JSON value or a part of a message.
const VALUE_BYTES: usize = 12;
/// Some templates write JSON with `indent=4`.
const INDENT_BYTES: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Debug, Clone)]
pub enum Part {
    Text(String),
    Image(ImageFile),
    /// It has to be read into text and images before the prompt is written.
    File(Box<AttachedFile>),
}

#[derive(Debug, Clone)]
pub struct Message {
    pub role: Role,
    pub parts: Vec<Part>,
    /// Other fields that templates read, such as `reasoning_content`.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, fields: Map::new() }
    }

    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self::new(role, vec![Part::Text(text.into())])
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub(crate) fn reasoning(&self) -> &str {
        self.fields.get("reasoning_content").and_then(Value::as_str).unwrap_or_default()
    }

    /// Its `tool_calls`, in OpenAI's form.
    pub(crate) fn calls(&self) -> &[Value] {
        self.fields.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageFile> {
        self.parts.iter().filter_map(|part| match part {
            Part::Image(file) => Some(file),
            _ => None,
        })
    }
}

#[derive(Debug, Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// If the last message is the assistant's, the reply goes on from its text.
    pub continues_reply: bool,
    /// Variables for the chat template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
}

impl Conversation {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    pub fn images(&self) -> impl Iterator<Item = &ImageFile> {
        self.messages.iter().flat_map(Message::images)
    }

    pub fn files(&self) -> impl Iterator<Item = &AttachedFile> {
        let parts = self.messages.iter().flat_map(|message| &message.parts);
        parts.filter_map(|part| if let Part::File(file) = part { Some(&**file) } else { None })
    }

    /// The last message, if the reply goes on from it.
    pub(crate) fn begun_reply(&self) -> Option<&Message> {
        let can_go_on =
            |last: &&Message| last.role == Role::Assistant && last.images().next().is_none();
        self.messages.last().filter(|_| self.continues_reply).filter(can_go_on)
    }

    /// About how long the rendered prompt will be. Every message, part and JSON value counts, even
    /// an empty one, because a template writes markup around each.
    pub fn text_bytes(&self) -> usize {
        let part = |part: &Part| match part {
            Part::Text(text) => VALUE_BYTES + quoted_bytes(text),
            Part::Image(_) | Part::File(_) => ITEM_BYTES,
        };
        let messages = self.messages.iter().map(|message| {
            message.parts.iter().map(part).sum::<usize>() + fields_bytes(&message.fields, 0)
        });
        let tools = self.tools.iter().map(|tool| {
            ITEM_BYTES
                + tool.name.len()
                + quoted_bytes(&tool.description)
                + json_bytes(&tool.parameters, 2)
        });
        let items: usize = messages.chain(tools).map(|bytes| ITEM_BYTES + bytes).sum();
        items + fields_bytes(&self.template_variables, 0)
    }
}

/// Some templates write even a message's text as a JSON string.
fn quoted_bytes(text: &str) -> usize {
    let quoted = |byte| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => 6,
        _ => 1,
    };
    text.bytes().map(quoted).sum()
}

fn fields_bytes(fields: &Map<String, Value>, depth: usize) -> usize {
    fields.iter().map(|(name, value)| quoted_bytes(name) + json_bytes(value, depth)).sum()
}

/// The recursion is bounded, because `serde_json` parses at most 128 levels.
fn json_bytes(value: &Value, depth: usize) -> usize {
    let indent = INDENT_BYTES * depth;
    let inner = match value {
        Value::String(text) => quoted_bytes(text),
        Value::Array(items) => {
            indent + items.iter().map(|item| json_bytes(item, depth + 1)).sum::<usize>()
        }
        Value::Object(fields) => indent + fields_bytes(fields, depth + 1),
        _ => 0,
    };
    VALUE_BYTES + indent + inner
}
