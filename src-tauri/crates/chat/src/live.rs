//! The chats that are being answered, and their replies as they grow.

use std::collections::hash_map::{Entry, HashMap};

use perch_history::Reply;
use perch_pool::{Code, Result};
use serde::Serialize;
use specta::Type;
use tokio::sync::{oneshot, watch};

use crate::{Approval, Change, Chats};

#[derive(Debug, Clone, Default, Serialize, Type)]
pub struct LiveReply {
    pub reply: Reply,
    /// It waits for a summary of the chat's oldest turns.
    pub is_summarising: bool,
    /// The share of its prompt that is prefilled, while that goes on.
    pub prefilled: Option<f64>,
    /// Its prompt and what it has written so far. 0 until the prompt is known.
    pub context_tokens: usize,
}

/// A reply's id, and the index of one of its calls.
pub(crate) type CallPlace = (u32, usize);

pub(crate) struct Run {
    stop: watch::Sender<bool>,
    replies: Vec<LiveReply>,
    approvals: HashMap<CallPlace, oneshot::Sender<Approval>>,
}

impl Run {
    pub fn needs_approval(&self) -> bool {
        self.approvals.values().any(|waiter| !waiter.is_closed())
    }
}

/// While it is held, nothing else changes which messages the chat shows.
pub(crate) struct Claim {
    chats: Chats,
    pub chat: u32,
    pub stop: watch::Receiver<bool>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.chats.0.runs.lock().remove(&self.chat);
        self.chats.changed(self.chat);
    }
}

impl Chats {
    pub(crate) fn claim(&self, chat: u32) -> Result<Claim> {
        let mut runs = self.0.runs.lock();
        let Entry::Vacant(place) = runs.entry(chat) else {
            return Err(Code::Overloaded
                .because("This chat is being answered. Stop the reply, or wait for it."));
        };
        let (sender, stop) = watch::channel(false);
        place.insert(Run { stop: sender, replies: Vec::new(), approvals: HashMap::new() });
        Ok(Claim { chats: self.clone(), chat, stop })
    }

    /// `None` unless the chat is being answered.
    pub fn live(&self, chat: u32) -> Option<Vec<LiveReply>> {
        self.0.runs.lock().get(&chat).map(|run| run.replies.clone())
    }

    pub(crate) fn stop(&self, chat: u32) {
        self.0.runs.lock().get(&chat).map(|run| run.stop.send_replace(true));
    }

    pub(crate) fn show(&self, chat: u32, live: &LiveReply) {
        if let Some(Run { replies, .. }) = self.0.runs.lock().get_mut(&chat) {
            replies.retain(|own| own.reply.id != live.reply.id);
            replies.push(live.clone());
        }
        (self.0.on_change)(Change { chat, is_growth: true });
    }

    pub(crate) fn await_approval(&self, chat: u32, call: CallPlace) -> oneshot::Receiver<Approval> {
        let (sender, approval) = oneshot::channel();
        self.0.runs.lock().get_mut(&chat).map(|run| run.approvals.insert(call, sender));
        approval
    }

    /// A second click on the same call does nothing, so it cannot approve the next one.
    pub(crate) fn deliver(&self, chat: u32, call: CallPlace, approval: Approval) {
        let waiter = self.0.runs.lock().get_mut(&chat).and_then(|run| run.approvals.remove(&call));
        waiter.map(|waiter| waiter.send(approval));
    }
}
