//! The window's chat: its turns in, a stream of updates out, and the reply stored as it grows.

use std::time::Duration;

use perch_history::{Ending, Reply, ReplySummary};
use perch_pool::{
    ChatEvent, ChatRequest, Code, Conversation, Delta, Failure, FinishReason, Message, Part, Pool,
    Role, Summary,
};
use serde::{Deserialize, Serialize};
use specta::Type;
use tauri::State;
use tauri::ipc::Channel;
use tokio::sync::Notify;

use crate::attachments;
use crate::history::Chats;

/// A kill loses at most this much of a reply.
const STORE_EVERY: Duration = Duration::from_millis(250);
/// A fast model's tokens go to the window together.
const SHOW_EVERY: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Stop(Notify);

#[derive(Deserialize, Type)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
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

/// The stored message that a reply belongs to.
#[derive(Clone, Copy, Deserialize, Type)]
pub struct ReplyPlace {
    chat: u32,
    position: u32,
}

#[derive(Clone, Serialize, Type)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum ChatUpdate {
    Progress { done: usize, total: usize },
    Reasoning { text: String },
    Text { text: String },
}

impl Turn {
    async fn into_message(self, chats: &Chats) -> Result<Message, Failure> {
        let mut parts = Vec::new();
        for id in self.images {
            parts.push(Part::Image(attachments::image(chats, id).await?));
        }
        parts.extend(Some(self.text).filter(|text| !text.is_empty()).map(Part::Text));
        let role = match self.role {
            Speaker::System => Role::System,
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        Ok(Message::new(role, parts))
    }
}

struct Relay<'a> {
    chats: &'a Chats,
    place: ReplyPlace,
    updates: Channel<ChatUpdate>,
    reply: Reply,
    /// The bytes of the reasoning and of the text that the window has.
    shown: [usize; 2],
}

#[tauri::command]
#[specta::specta]
pub async fn chat(
    pool: State<'_, Pool>,
    chats: State<'_, Chats>,
    stop: State<'_, Stop>,
    place: ReplyPlace,
    model: String,
    turns: Vec<Turn>,
    updates: Channel<ChatUpdate>,
) -> Result<ReplySummary, Failure> {
    let stopped = stop.0.notified();
    let mut relay = Relay {
        chats: &chats,
        place,
        updates,
        reply: Reply { model, ..Reply::default() },
        shown: [0; 2],
    };
    let outcome = tokio::select! {
        summary = relay.run(&pool, turns) => summary,
        () = stopped => Ok(ReplySummary::default()),
    };
    // With the window gone, the reply is still stored.
    relay.show().ok();
    relay.reply.summary = outcome.clone().ok();
    relay.reply.failure = outcome.clone().err().map(|failure| failure.message);
    let stored = relay.store().await;
    outcome.and_then(|summary| stored.map(|()| summary))
}

#[tauri::command]
#[specta::specta]
pub fn stop_chat(stop: State<'_, Stop>) {
    stop.0.notify_waiters();
}

impl Relay<'_> {
    async fn run(&mut self, pool: &Pool, turns: Vec<Turn>) -> Result<ReplySummary, Failure> {
        let mut messages = Vec::new();
        for turn in turns {
            messages.push(turn.into_message(self.chats).await?);
        }
        let (model, conversation) = (self.reply.model.clone(), Conversation::new(messages));
        let mut events =
            pool.chat(ChatRequest { model, conversation, ..ChatRequest::default() }).await?;
        let [mut stores, mut frames] = [STORE_EVERY, SHOW_EVERY].map(|period| {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            ticks
        });
        let mut is_stored = true;
        loop {
            tokio::select! {
                event = events.next() => match event? {
                    ChatEvent::Progress { done, total } => self.send(ChatUpdate::Progress { done, total })?,
                    ChatEvent::Output { deltas, .. } => {
                        deltas.into_iter().for_each(|delta| self.add(delta));
                        is_stored = false;
                    }
                    ChatEvent::Done(summary) => return Ok(summarised(&summary)),
                },
                _ = frames.tick(), if self.shown != self.lengths() => self.show()?,
                _ = stores.tick(), if !is_stored => {
                    self.store().await?;
                    is_stored = true;
                }
            }
        }
    }

    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Reasoning(text) => self.reply.reasoning += &text,
            Delta::Text(text) if self.reply.text.is_empty() => self.reply.text += text.trim_start(),
            Delta::Text(text) => self.reply.text += &text,
            // The window offers no tools.
            Delta::Call(_) | Delta::Arguments(_) | Delta::CallBroken => {}
        }
    }

    fn lengths(&self) -> [usize; 2] {
        [self.reply.reasoning.len(), self.reply.text.len()]
    }

    fn show(&mut self) -> Result<(), Failure> {
        let [reasoning, text] = self.shown;
        self.shown = self.lengths();
        if reasoning < self.reply.reasoning.len() {
            self.send(ChatUpdate::Reasoning { text: self.reply.reasoning[reasoning..].into() })?;
        }
        if text < self.reply.text.len() {
            self.send(ChatUpdate::Text { text: self.reply.text[text..].into() })?;
        }
        Ok(())
    }

    fn send(&self, update: ChatUpdate) -> Result<(), Failure> {
        self.updates.send(update).map_err(|_| Code::Cancelled.because("The window is gone."))
    }

    async fn store(&self) -> Result<(), Failure> {
        let (ReplyPlace { chat, position }, reply) = (self.place, self.reply.clone());
        self.chats.with(move |history| history.put_reply(chat, position, &reply)).await
    }
}

fn summarised(summary: &Summary) -> ReplySummary {
    ReplySummary {
        finish: if summary.finish == FinishReason::Length { Ending::Length } else { Ending::Stop },
        prompt_tokens: summary.prompt_tokens,
        cached_tokens: summary.stats.cached_tokens,
        completion_tokens: summary.completion_tokens,
        first_token_seconds: Some(summary.stats.prefill_seconds),
        tokens_per_second: summary.tokens_per_second,
    }
}
