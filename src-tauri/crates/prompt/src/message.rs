//! The one form of a conversation, whichever way it arrived.

use serde_json::{Map, Value};

use crate::{ImageFile, Tool};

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
            Part::Image(_) => None,
        })
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageFile> {
        self.parts.iter().filter_map(|part| match part {
            Part::Image(file) => Some(file),
            Part::Text(_) => None,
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

    pub fn text_bytes(&self) -> usize {
        let fields = self
            .messages
            .iter()
            .flat_map(|message| message.fields.values())
            .map(|field| field.to_string().len());
        let tools = self.tools.iter().map(|tool| tool.to_json().to_string().len());
        self.messages.iter().flat_map(Message::texts).map(str::len).chain(fields).chain(tools).sum()
    }
}
