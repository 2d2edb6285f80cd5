//! The window's chat: its turns in, a stream of updates out.

use perch_pool::{
    ChatEvent, ChatRequest, Code, Conversation, Delta, Failure, FinishReason, Message, Part, Pool,
    Role,
};
use serde::{Deserialize, Serialize};
use specta::Type;
use tauri::State;
use tauri::ipc::Channel;
use tokio::sync::Notify;

use crate::attachments::Attachments;

#[derive(Default)]
pub struct Stop(Notify);

#[derive(Deserialize, Type)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    User,
    Assistant,
}

#[derive(Deserialize, Type)]
pub struct Turn {
    role: Speaker,
    text: String,
    /// The ids of attachments.
    images: Vec<u32>,
}

#[derive(Clone, Serialize, Type)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum ChatUpdate {
    Progress { done: usize, total: usize },
    Reasoning { text: String },
    Text { text: String },
}

#[derive(Serialize, Type)]
#[serde(rename_all = "lowercase")]
enum Ending {
    Stop,
    Length,
    Cancelled,
}

#[derive(Serialize, Type)]
pub struct ChatSummary {
    finish: Ending,
    prompt_tokens: usize,
    completion_tokens: usize,
    tokens_per_second: Option<f64>,
}

impl Turn {
    fn into_message(self, attachments: &Attachments) -> Result<Message, Failure> {
        let images = self.images.iter().map(|&id| attachments.get(id).map(Part::Image));
        let text = Some(self.text).filter(|text| !text.is_empty()).map(Part::Text);
        let role = match self.role {
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        Ok(Message::new(role, images.chain(text.map(Ok)).collect::<Result<_, _>>()?))
    }
}

#[tauri::command]
#[specta::specta]
pub async fn chat(
    pool: State<'_, Pool>,
    attachments: State<'_, Attachments>,
    stop: State<'_, Stop>,
    model: String,
    turns: Vec<Turn>,
    updates: Channel<ChatUpdate>,
) -> Result<ChatSummary, Failure> {
    let stopped = stop.0.notified();
    let messages =
        turns.into_iter().map(|turn| turn.into_message(&attachments)).collect::<Result<_, _>>()?;
    let request =
        ChatRequest { model, conversation: Conversation::new(messages), ..ChatRequest::default() };
    tokio::select! {
        summary = relay(&pool, request, updates) => summary,
        () = stopped => Ok(ChatSummary { finish: Ending::Cancelled, prompt_tokens: 0, completion_tokens: 0, tokens_per_second: None }),
    }
}

async fn relay(
    pool: &Pool,
    request: ChatRequest,
    updates: Channel<ChatUpdate>,
) -> Result<ChatSummary, Failure> {
    let (mut reply, mut has_text) = (pool.chat(request).await?, false);
    loop {
        let fresh = match reply.next().await? {
            ChatEvent::Progress { done, total } => vec![ChatUpdate::Progress { done, total }],
            ChatEvent::Output { deltas, .. } => {
                let update = |delta| match delta {
                    Delta::Reasoning(text) => Some(ChatUpdate::Reasoning { text }),
                    Delta::Text(text) => {
                        let text = if has_text { text } else { text.trim_start().to_owned() };
                        has_text |= !text.is_empty();
                        Some(ChatUpdate::Text { text })
                    }
                    // The window offers no tools.
                    Delta::Call(_) | Delta::Arguments(_) | Delta::CallBroken => None,
                };
                deltas.into_iter().filter_map(update).collect()
            }
            ChatEvent::Done(summary) => {
                return Ok(ChatSummary {
                    finish: if summary.finish == FinishReason::Length {
                        Ending::Length
                    } else {
                        Ending::Stop
                    },
                    prompt_tokens: summary.prompt_tokens,
                    completion_tokens: summary.completion_tokens,
                    tokens_per_second: summary.tokens_per_second,
                });
            }
        };
        fresh
            .into_iter()
            .try_for_each(|update| updates.send(update))
            .map_err(|_| Code::Cancelled.because("The window is gone."))?;
    }
}

#[tauri::command]
#[specta::specta]
pub fn stop_chat(stop: State<'_, Stop>) {
    stop.0.notify_waiters();
}
