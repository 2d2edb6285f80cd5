//! A reply as its reader gets it. A task of its own serves the engine, so a slow reader holds
//! neither a model nor memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use perch_engine::{Event, Finish, JobHandle, Stats};
use tokio::sync::Notify;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::TokenChoice;
use super::pixels::PixelSource;
use super::text::ReplyText;
use crate::{Code, Delta, Hold, Pool, Result, Ticket};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    Length,
    ToolCalls,
}

#[derive(Debug, Clone)]
pub struct Summary {
    pub finish: FinishReason,
    /// It was the context window that cut the reply off, and not `max_tokens`.
    pub filled_window: bool,
    pub stop_string: Option<String>,
    pub prompt_tokens: usize,
    /// Without the end token.
    pub completion_tokens: usize,
    /// Of those.
    pub reasoning_tokens: usize,
    /// Of the tokens after the first, which comes with the prefill.
    pub tokens_per_second: Option<f64>,
    pub stats: Stats,
}

#[derive(Debug, Clone)]
pub enum ChatEvent {
    /// Prompt tokens prefilled so far.
    Progress {
        done: usize,
        total: usize,
    },
    Output {
        deltas: Vec<Delta>,
        logprobs: Vec<TokenChoice>,
    },
    /// The last event, unless the reply fails.
    Done(Summary),
}

/// Called for each reply event; the request log uses it for timings.
pub trait Observer: std::fmt::Debug + Send + Sync {
    fn see(&self, event: &Result<ChatEvent>);
}

#[derive(Debug)]
pub struct Reply {
    /// The id of the model that answers, with its profile if it has one.
    pub model: String,
    pub prompt_tokens: usize,
    pub observer: Option<Arc<dyn Observer>>,
    events: UnboundedReceiver<Result<ChatEvent>>,
    control: Arc<Control>,
}

/// Shared by a reply and its task.
#[derive(Debug, Default)]
struct Control {
    tokens: AtomicUsize,
    stop: Notify,
}

impl Reply {
    /// How many have been generated so far.
    pub fn tokens(&self) -> usize {
        self.control.tokens.load(Ordering::Relaxed)
    }

    /// Ends it early. Unlike dropping it, this still gives its summary.
    pub fn stop(&self) {
        self.control.stop.notify_one();
    }

    pub async fn next(&mut self) -> Result<ChatEvent> {
        let event = self.events.recv().await.unwrap_or(Err(perch_engine::Error::Stopped.into()));
        self.observer.iter().for_each(|observer| observer.see(&event));
        event
    }

    /// Ends after the summary or a failure.
    pub fn into_stream(self) -> impl futures_util::Stream<Item = Result<ChatEvent>> {
        futures_util::stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            let event = reply.next().await;
            let goes_on = !matches!(event, Ok(ChatEvent::Done(_)) | Err(_));
            Some((event, goes_on.then_some(reply)))
        })
    }

    /// Waits for all of it.
    pub async fn whole(mut self) -> Result<(Vec<Delta>, Vec<TokenChoice>, Summary)> {
        let (mut whole, mut choices) = (Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                ChatEvent::Progress { .. } => {}
                ChatEvent::Output { deltas, logprobs } => {
                    whole.extend(deltas);
                    choices.extend(logprobs);
                }
                ChatEvent::Done(summary) => return Ok((whole, choices, summary)),
            }
        }
    }
}

pub(super) struct ReplyTask {
    pub pool: Pool,
    pub images: usize,
    /// The figures that the engine leaves to its caller.
    pub known: Stats,
    /// The context window leaves fewer tokens than `max_tokens`.
    pub is_window_bound: bool,
    pub model: String,
    pub job: JobHandle,
    pub hold: Hold,
    pub ticket: Ticket,
    /// Until the prefill is over.
    pub pixels: Option<PixelSource>,
    pub text: ReplyText,
    pub prompt_tokens: usize,
}

impl ReplyTask {
    pub fn start(mut self) -> Reply {
        let (reader, events) = mpsc::unbounded_channel();
        let control = Arc::new(Control::default());
        let reply = Reply {
            control: control.clone(),
            model: self.model.clone(),
            prompt_tokens: self.prompt_tokens,
            observer: None,
            events,
        };
        tokio::spawn(async move {
            let outcome = self.run(&reader, &control).await;
            self.account_for(&outcome);
            let Self { hold, pixels, ticket, .. } = self;
            // Whoever hears of the end finds the memory back.
            drop((pixels, ticket, hold));
            drop(reader.send(outcome.map(ChatEvent::Done)));
        });
        reply
    }

    fn account_for(&self, outcome: &Result<Summary>) {
        let model = &self.model;
        match outcome {
            Ok(Summary { prompt_tokens, completion_tokens, stats, .. }) => {
                self.pool.shared.tally.add(*prompt_tokens, self.images, stats);
                tracing::info!(
                    "{model}: {prompt_tokens} prompt tokens ({} cached) in {:.2} s, {completion_tokens} more in {:.2} s",
                    stats.cached_tokens,
                    stats.prefill_seconds,
                    stats.decode_seconds
                );
            }
            Err(failure) if failure.code == Code::InsufficientMemory => {
                self.pool.notifier().record(format!(
                    "Stopped the newest request, on {model}, because memory ran out."
                ));
            }
            Err(failure) => tracing::info!("{model}: a request ended early ({:?})", failure.code),
        }
    }

    /// Returns only once the engine has let go of the job.
    async fn run(
        &mut self,
        reader: &UnboundedSender<Result<ChatEvent>>,
        control: &Control,
    ) -> Result<Summary> {
        let send = |event: Option<ChatEvent>| {
            event.into_iter().for_each(|event| drop(reader.send(Ok(event))))
        };
        let (mut failure, mut is_stopped) = (None, false);
        loop {
            let event = tokio::select! {
                event = self.job.next() => event,
                () = reader.closed(), if failure.is_none() => {
                    failure = Some(Code::Cancelled.because("The client left."));
                    self.job.stop(self.text.tokens);
                    continue;
                }
                () = control.stop.notified() => {
                    is_stopped = true;
                    self.job.stop(self.text.tokens);
                    continue;
                }
            };
            match event {
                Event::Progress(done) => {
                    self.pixels.take_if(|_| done == self.prompt_tokens);
                    send(Some(ChatEvent::Progress { done, total: self.prompt_tokens }));
                }
                Event::WantsPixels(image, request) => {
                    let Some(pixels) = &mut self.pixels else { continue };
                    match pixels.take(image).await {
                        Ok(views) => request.supply(views),
                        Err(cause) => failure = Some(cause),
                    }
                }
                Event::Token(_) if is_stopped => {}
                Event::Token(sampled) => {
                    let event = self.text.push(&sampled);
                    control.tokens.store(self.text.tokens, Ordering::Relaxed);
                    send(event);
                }
                Event::Ending(receipt) => drop(receipt),
                Event::Failed(error) => return Err(failure.unwrap_or(error.into())),
                Event::Finished(finish, stats) => {
                    send(self.text.flush(finish == Finish::Length || is_stopped));
                    return failure.map_or(Ok(self.summary(finish, stats)), Err);
                }
            }
            if failure.is_some() || self.text.has_stopped() {
                self.job.stop(self.text.tokens);
            }
        }
    }

    fn summary(&self, finish: Finish, stats: Stats) -> Summary {
        let was_cut = finish == Finish::Length && !self.text.has_stopped();
        let steps = (self.text.tokens + usize::from(finish == Finish::EndToken)).saturating_sub(1);
        Summary {
            tokens_per_second: (steps > 0 && stats.decode_seconds > 0.0)
                .then(|| steps as f64 / stats.decode_seconds),
            finish: match self.text.splitter.complete_calls {
                _ if was_cut => FinishReason::Length,
                0 => FinishReason::Stop,
                _ => FinishReason::ToolCalls,
            },
            filled_window: was_cut && self.is_window_bound,
            stop_string: self.text.stops.matched.clone(),
            reasoning_tokens: self.text.reasoning_tokens,
            prompt_tokens: self.prompt_tokens,
            completion_tokens: self.text.tokens,
            stats: Stats {
                queue_seconds: self.known.queue_seconds,
                attachments_omitted: self.known.attachments_omitted,
                attachments_read: self.known.attachments_read,
                attachment_notes: self.known.attachment_notes.clone(),
                ..stats
            },
        }
    }
}
