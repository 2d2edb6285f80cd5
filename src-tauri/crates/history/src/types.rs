//! What is stored, as the window sees it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use specta::Type;

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct ChatEntry {
    pub id: u32,
    pub title: String,
    /// In seconds since 1970.
    pub updated: i64,
    /// A reply ended while the chat was not in view.
    pub is_unseen: bool,
}

/// A chat, with the versions of its messages and replies that are chosen.
#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct Chat {
    pub id: u32,
    /// Empty until its first message.
    pub title: String,
    pub system_prompt: String,
    pub options: ChatOptions,
    pub draft: Draft,
    /// How many exchanges come before `exchanges`.
    pub earlier: usize,
    pub exchanges: Vec<Exchange>,
    /// How many exchanges, from the very first, the model no longer sees.
    pub forgotten: usize,
    pub setback: Option<Setback>,
}

/// `None` takes the model's own setting.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct ChatOptions {
    /// An id, or `id:profile`.
    pub model: Option<String>,
    /// Answers each message too, beside `model`.
    pub second_model: Option<String>,
    pub uses_tools: Option<bool>,
    pub enable_thinking: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<u32>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
}

/// What has been typed in a chat, and not sent.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct Draft {
    pub text: String,
    /// The ids of attachments.
    pub images: Vec<u32>,
    // A draft that was never saved, or was saved in format 3, has none.
    #[serde(default)]
    pub files: Vec<u32>,
    /// The text of each message that is being edited, by the message's id.
    pub edits: BTreeMap<u32, String>,
}

/// A message from the user, and the reply to it.
#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct Exchange {
    /// The message's.
    pub id: u32,
    pub text: String,
    pub images: Vec<u32>,
    pub files: Vec<u32>,
    /// The user chose to go on without the images, and without the pictures in the files.
    pub withholds_images: bool,
    /// If set, the model's context starts here, with this summary of what came before. It may be empty.
    pub recap: Option<String>,
    /// The ids of the message's versions, oldest first.
    pub versions: Vec<u32>,
    /// The reply that the chat goes on from.
    pub reply: Reply,
    /// Another model's, asked at the same time.
    pub beside: Option<Reply>,
    /// The ids of the reply's versions, oldest first. Two that stand side by side count as one.
    pub reply_versions: Vec<u32>,
}

/// With neither a summary nor a failure, it is still being written.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Type)]
pub struct Reply {
    pub id: u32,
    pub model: String,
    /// One, and another after each round of tool calls.
    pub steps: Vec<Step>,
    pub summary: Option<ReplySummary>,
    pub failure: Option<ReplyFailure>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct Step {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct Call {
    /// As the model wrote it.
    pub name: String,
    /// Its MCP server and its name there, if there is such a tool.
    pub origin: Option<(String, String)>,
    /// As JSON.
    pub arguments: String,
    pub state: CallState,
    pub output: String,
    pub images: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[serde(rename_all = "lowercase")]
pub enum CallState {
    /// It has not run. Once its reply has ended, it never will.
    #[default]
    Pending,
    /// For the user's approval.
    Waiting,
    Running,
    Done,
    Failed,
    Denied,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Type)]
pub struct ReplyFailure {
    /// One of the API's error codes, `interrupted`, or `unexpected`.
    pub code: String,
    pub message: String,
    /// In tokens, at the time.
    pub context_window: Option<u32>,
}

/// A Regenerate or an edit that failed. The version before it is chosen again.
#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct Setback {
    /// The message that got no reply.
    pub message: u32,
    pub model: String,
    pub failure: ReplyFailure,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Stop,
    /// At `max_tokens`.
    Length,
    ContextFull,
    /// After the most rounds of tool calls that one reply may make.
    CallLimit,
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
    /// In tokens, at the time.
    pub context_window: Option<u32>,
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

impl Step {
    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.text.is_empty() && self.calls.is_empty()
    }
}

impl Reply {
    pub fn is_empty(&self) -> bool {
        self.steps.iter().all(Step::is_empty)
    }

    pub fn joined(&self, part: impl Fn(&Step) -> &str) -> String {
        let parts: Vec<&str> = self.steps.iter().map(part).filter(|own| !own.is_empty()).collect();
        parts.join("\n\n")
    }
}

impl Exchange {
    /// The model never took it in, so later prompts leave it out.
    pub fn was_refused(&self) -> bool {
        self.reply.is_empty()
            && self.reply.failure.as_ref().is_some_and(|own| own.code != INTERRUPTED)
    }
}

/// The code of a reply that was being written when Perch ended.
pub const INTERRUPTED: &str = "interrupted";
