//! Writes a reply: generates a step, runs its tool calls, and goes round until it is done.

use std::time::Duration;

use futures_util::future::join_all;
use perch_history::{Call, Ending, Reply, ReplyFailure, ReplySummary, Step};
use perch_pool::{
    ChatEvent, ChatRequest, Delta, Failure, FinishReason, Message, Result, Role, Summary,
};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::live::Claim;
use crate::prompt::Setup;
use crate::{Chats, FAILED_SERVERS, LiveReply, Remedy};

/// A kill loses at most this much of a reply.
const STORE_EVERY: Duration = Duration::from_millis(250);
/// A fast model's tokens go to the window together.
const SHOW_EVERY: Duration = Duration::from_millis(30);
/// Rounds of tool calls, after which the user has to press Continue.
const MAX_ROUNDS: usize = 25;

#[derive(Clone, Copy)]
pub(crate) struct Task {
    /// The message to answer.
    pub message: u32,
    pub remedy: Option<Remedy>,
}

pub(crate) struct Writer {
    pub chats: Chats,
    pub chat: u32,
    pub live: LiveReply,
    stop: watch::Receiver<bool>,
    /// Of the steps so far.
    summary: ReplySummary,
}

impl Chats {
    pub(crate) fn start(&self, claim: Claim, task: Task, replies: Vec<Reply>) {
        let writer = |mut reply: Reply| Writer {
            chats: self.clone(),
            chat: claim.chat,
            // A reply that is continued counts on from where it was.
            summary: reply.summary.take().unwrap_or_default(),
            live: LiveReply { reply: Reply { failure: None, ..reply }, ..LiveReply::default() },
            stop: claim.stop.clone(),
        };
        let (mut writers, chats): (Vec<Writer>, _) =
            (replies.into_iter().map(writer).collect(), self.clone());
        writers.iter().for_each(Writer::show);
        tokio::spawn(async move {
            // Two models share one context, so room is made for one after the other.
            let mut setups = Vec::new();
            for writer in &mut writers {
                setups.push(writer.prepare(task).await);
            }
            join_all(
                writers
                    .into_iter()
                    .zip(setups)
                    .map(|(writer, setup)| writer.write(setup, task.message)),
            )
            .await;
            let (chat, shared) = (claim.chat, chats.clone());
            let mark = move |history: &mut perch_history::History| {
                history.set_unseen(chat, *shared.0.in_view.lock() != Some(chat))
            };
            if let Err(failure) = chats.stored(mark).await {
                tracing::warn!("{failure}");
            }
            drop(claim);
        });
    }
}

impl Writer {
    pub fn show(&self) {
        self.chats.show(self.chat, &self.live);
    }

    pub async fn store(&self) -> Result<()> {
        let reply = self.live.reply.clone();
        self.chats.stored(move |history| history.put_reply(&reply)).await
    }

    /// `None` if the user stops the reply first.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut stop = self.stop.clone();
        tokio::select! {
            biased;
            _ = stop.wait_for(|is_stopped| *is_stopped) => None,
            done = work => Some(done),
        }
    }

    pub fn step(&mut self) -> &mut Step {
        let steps = &mut self.live.reply.steps;
        if steps.is_empty() {
            steps.push(Step::default());
        }
        let last = steps.len() - 1;
        &mut steps[last]
    }

    async fn prepare(&mut self, task: Task) -> Option<Result<Setup>> {
        self.live.is_summarising = task.remedy == Some(Remedy::Summarise);
        self.show();
        let setup = self.unless_stopped(async {
            let setup = self.chats.setup(self.chat, &self.live.reply.model).await?;
            if !setup.offer.problems.is_empty() {
                self.chats
                    .0
                    .pool
                    .notifier()
                    .post_about(FAILED_SERVERS, setup.offer.problems.join(" "));
            }
            if matches!(task.remedy, Some(Remedy::DropOldest | Remedy::Summarise)) {
                self.chats.make_room(&setup, task.message, self.live.is_summarising).await?;
                self.chats.changed(self.chat);
            }
            Ok(setup)
        });
        let setup = setup.await;
        self.live.is_summarising = false;
        self.show();
        setup
    }

    async fn write(mut self, setup: Option<Result<Setup>>, message: u32) {
        let outcome = match setup {
            Some(Ok(setup)) => {
                self.summary.context_window = setup.context_window;
                self.rounds(&setup, message).await
            }
            Some(Err(failure)) => Err(failure),
            None => Ok(Ending::Cancelled),
        };
        let reply = &mut self.live.reply;
        reply.steps.pop_if(|last| last.is_empty());
        match outcome {
            Ok(finish) => reply.summary = Some(ReplySummary { finish, ..self.summary.clone() }),
            Err(failure) => reply.failure = Some(stored_form(failure, self.summary.context_window)),
        }
        if let Err(failure) = self.store().await {
            self.chats.0.pool.notifier().post(format!("A reply could not be saved. {failure}"));
        }
        self.show();
    }

    async fn rounds(&mut self, setup: &Setup, message: u32) -> Result<Ending> {
        for _ in 0..MAX_ROUNDS {
            // A reply that is continued may have been stopped among its calls.
            if !self.step().calls.is_empty() {
                if self.run_calls(setup).await?.is_none() {
                    return Ok(Ending::Cancelled);
                }
                self.live.reply.steps.push(Step::default());
            }
            let request = self.next_request(setup, message).await?;
            let ending = self.generate(request).await?;
            if ending != Ending::Stop || self.step().calls.is_empty() {
                return Ok(ending);
            }
        }
        Ok(Ending::CallLimit)
    }

    /// If the last step has begun, the model goes on from its last word.
    async fn next_request(&mut self, setup: &Setup, message: u32) -> Result<ChatRequest> {
        let (chat, mut reply) = (self.chat, self.live.reply.clone());
        let begun = reply.steps.pop().filter(|last| !last.is_empty());
        let mut exchanges =
            self.chats.stored(move |history| history.context(chat, Some(message))).await?;
        if let Some(last) = exchanges.last_mut() {
            last.reply = reply;
        }
        let mut request = self.chats.request(setup, &exchanges, true).await?;
        if let Some(Step { reasoning, text, .. }) = begun {
            let mut start = Message::text(Role::Assistant, text);
            start.fields.insert("reasoning_content".into(), reasoning.into());
            request.conversation.messages.push(start);
            request.conversation.continues_reply = true;
        }
        Ok(request)
    }

    async fn generate(&mut self, request: ChatRequest) -> Result<Ending> {
        let Some(started) = self.unless_stopped(self.chats.0.pool.chat(request)).await else {
            return Ok(Ending::Cancelled);
        };
        let (mut events, mut stop) = (started?, self.stop.clone());
        let [mut stores, mut frames] = [STORE_EVERY, SHOW_EVERY].map(|period| {
            let mut ticks = interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
        // Calls join the step once it has ended, so that no half of one is ever stored or run.
        let (mut calls, mut is_stopped, mut is_shown, mut is_stored) =
            (Vec::new(), false, true, true);
        let summary = loop {
            tokio::select! {
                event = events.next() => {
                    match event? {
                        ChatEvent::Progress { done, total } => self.live.prefilled = Some(done as f64 / total as f64),
                        ChatEvent::Output { deltas, .. } => {
                            deltas.into_iter().for_each(|delta| self.add(delta, &mut calls));
                            (self.live.prefilled, is_stored) = (None, false);
                        }
                        ChatEvent::Done(summary) => break summary,
                    }
                    (self.live.context_tokens, is_shown) = (events.prompt_tokens + events.tokens(), false);
                }
                () = async { drop(stop.wait_for(|own| *own).await) }, if !is_stopped => {
                    events.stop();
                    is_stopped = true;
                }
                _ = frames.tick(), if !is_shown => {
                    self.show();
                    is_shown = true;
                }
                _ = stores.tick(), if !is_stored => {
                    self.store().await?;
                    is_stored = true;
                }
            }
        };
        (self.step().calls, self.live.prefilled) = (calls, None);
        self.add_up(&summary);
        Ok(match summary.finish {
            _ if is_stopped => Ending::Cancelled,
            FinishReason::Length if summary.filled_window => Ending::ContextFull,
            FinishReason::Length => Ending::Length,
            FinishReason::Stop | FinishReason::ToolCalls => Ending::Stop,
        })
    }

    fn add(&mut self, delta: Delta, calls: &mut Vec<Call>) {
        let step = self.step();
        match delta {
            Delta::Reasoning(text) => step.reasoning += &text,
            Delta::Text(text) if step.text.is_empty() => step.text += text.trim_start(),
            Delta::Text(text) => step.text += &text,
            Delta::Call(name) => calls.push(Call { name, ..Call::default() }),
            Delta::Arguments(text) => {
                calls.last_mut().into_iter().for_each(|call| call.arguments += &text)
            }
            Delta::CallBroken => drop(calls.pop()),
        }
    }

    /// The prompt's figures are the last step's, and the tokens written are those of all steps.
    fn add_up(&mut self, step: &Summary) {
        self.summary = ReplySummary {
            prompt_tokens: step.prompt_tokens,
            cached_tokens: step.stats.cached_tokens,
            completion_tokens: self.summary.completion_tokens + step.completion_tokens,
            first_token_seconds: Some(step.stats.prefill_seconds)
                .filter(|_| step.completion_tokens > 0),
            tokens_per_second: step.tokens_per_second,
            ..self.summary
        };
    }
}

fn stored_form(failure: Failure, context_window: Option<u32>) -> ReplyFailure {
    let code = serde_json::json!(failure.code).as_str().unwrap_or_default().into();
    ReplyFailure { code, message: failure.message, context_window }
}
