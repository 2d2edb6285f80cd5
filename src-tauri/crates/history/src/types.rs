//! What is stored, as the window sees it.

use serde::{Deserialize, Serialize};
use specta::Type;

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct ChatEntry {
    pub id: u32,
    pub title: String,
    /// In seconds since 1970.
    pub updated: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct Chat {
    pub id: u32,
    pub title: String,
    pub system_prompt: String,
    pub exchanges: Vec<Exchange>,
}

/// A message from the user, and the reply to it.
#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct Exchange {
    pub text: String,
    pub images: Vec<Attachment>,
    /// The user chose to go on without them.
    pub withholds_images: bool,
    pub reply: Reply,
}

/// With neither a summary nor a failure, it broke off when Perch was stopped.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Type)]
pub struct Reply {
    pub model: String,
    pub reasoning: String,
    pub text: String,
    pub summary: Option<ReplySummary>,
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Stop,
    Length,
    #[default]
    Cancelled,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct ReplySummary {
    pub finish: Ending,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub first_token_seconds: Option<f64>,
    pub tokens_per_second: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Type)]
pub struct Attachment {
    pub id: u32,
    pub name: String,
    pub width: u32,
    pub height: u32,
    /// A data URL.
    pub thumbnail: String,
}

#[derive(Debug, Clone, Default, Deserialize, Type)]
pub struct NewMessage {
    /// `None` starts a chat.
    pub chat: Option<u32>,
    /// It replaces the message that is there, and all after it.
    pub position: u32,
    pub text: String,
    /// The ids of attachments.
    pub images: Vec<u32>,
    pub system_prompt: String,
    pub model: String,
    /// For each message so far, whether its images are kept from the model.
    pub withheld: Vec<bool>,
}
