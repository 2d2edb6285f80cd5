//! What goes into the engine for one reply, and what comes out.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use perch_cache::{Claim, Key};
use perch_ledger::Reservation;
use perch_models::{ExpertCounts, KvBits};
use perch_prompt::{Constraint, Prompt, RgbImage};
use serde::Serialize;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use crate::status::FailureWatch;
use crate::{Error, Weights};

pub struct Job {
    /// Held until the job ends, so that nothing is unloaded under it.
    pub text: Weights,
    /// Needed if the prompt has images.
    pub tower: Option<Weights>,
    pub drafter: Option<Weights>,
    /// Speculative decoding with draft tokens from n-gram matches in the text so far.
    pub prompt_lookup: bool,
    /// Identifies the weights in cache keys.
    pub model_key: Key,
    /// Quantizes its KV cache.
    pub kv_bits: Option<KvBits>,
    pub prompt: Prompt,
    /// A hash of each prompt image's pixels, after its EXIF rotation.
    pub image_keys: Vec<Key>,
    /// A finished request's state to take over from the cache.
    pub claim: Option<Claim>,
    /// With the claim, it covers [`crate::RequestEstimate::admission`].
    pub reservation: Reservation,
    pub sampling: Sampling,
    pub constraint: Option<Constraint>,
    pub max_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// The caller may end the reply at any token, as at a stop string. See [`Event::Ending`].
    pub may_stop_early: bool,
    /// The tokenizer's vocabulary size. Logits beyond it are padding, and are never sampled.
    pub vocabulary_size: usize,
    /// If `text` is a later stage of a split model. The job then runs until it is stopped.
    pub lent: Option<Lent>,
}

/// A sequence that another Mac steers. See [`perch_peers::Order::Start`].
pub struct Lent {
    pub number: u64,
    pub images: Vec<(Range<usize>, u64)>,
    pub limit: usize,
}

/// The root of a model's keys in the prefix cache. Each width of KV cache has its own, so that state
/// cached at one is never read as another.
pub fn prefix_key(model_key: Key, kv_bits: Option<KvBits>) -> Key {
    kv_bits.map_or(model_key, |bits| Key::of(&[&model_key.0, b"kv_bits", &[bits as u8]]))
}

/// Applied in this order: bias, penalties, temperature, top-k, top-p, min-p.
#[derive(Debug, Clone, PartialEq)]
pub struct Sampling {
    pub logit_bias: Vec<(u32, f32)>,
    /// Applies to tokens of the prompt and the reply.
    pub repetition_penalty: f32,
    /// This and `frequency_penalty` apply only to tokens of the reply.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: Option<u64>,
    /// How many of the likeliest tokens to report at each step. With `None`, the chosen token's
    /// `logprob` is its raw logit, which saves a pass over the vocabulary.
    pub top_logprobs: Option<usize>,
}

impl Sampling {
    pub(crate) fn is_penalised(&self) -> bool {
        (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }

    /// How many logits-sized arrays sampling one token may allocate. It counts every filter,
    /// because a row goes through all those that its batch uses.
    pub(crate) fn logit_copies(&self) -> u64 {
        // The logits, two copies for penalties, and a grammar's mask and its result.
        5 + 3 * u64::from(self.top_logprobs.is_some()) + 16 * u64::from(self.temperature > 0.0)
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            top_logprobs: None,
        }
    }
}

/// A token's log-probability under the raw logits, before any sampling option.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Logprob {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sampled {
    pub chosen: Logprob,
    /// Likeliest first.
    pub top: Vec<Logprob>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    Length,
    /// By [`JobHandle::stop`].
    Stopped,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Stats {
    /// Images that went through the tower for this request.
    pub images_encoded: usize,
    /// Attachments that the model got a placeholder for. The engine's caller fills it in.
    pub attachments_omitted: usize,
    /// Files that had to be parsed or transcribed for this request. The engine's caller fills it in.
    pub attachments_read: usize,
    /// What the model was not given of them, in sentences. The engine's caller fills it in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachment_notes: Vec<String>,
    /// Prompt tokens that did not have to be computed.
    pub cached_tokens: usize,
    /// How high its steps were estimated to take MLX's memory, above the level at admission.
    pub predicted_bytes: u64,
    /// How high the ledger's reservations let its steps take MLX's memory, above the same level.
    pub reserved_bytes: u64,
    /// The most that MLX held during its steps, above the level at admission.
    pub peak_bytes: u64,
    /// The most sequences that shared a step with it, itself included.
    pub max_batch: usize,
    /// Draft tokens that were proposed and, in `accepted_tokens`, those that were accepted.
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
    /// If the model reads its experts from disk: over the request's steps, for the whole batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<Box<ExpertCounts>>,
    /// From arrival to admission, including any model load. The engine's caller fills it in.
    pub queue_seconds: f64,
    /// From admission to the first token.
    pub prefill_seconds: f64,
    pub decode_seconds: f64,
    /// One entry for each decode step, with `PERCH_COUNT_OPERATIONS=1`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepWork>,
}

/// The work of one decode step, for the whole batch and without the drafter.
#[derive(Debug, Clone, Serialize)]
pub struct StepWork {
    /// This request's draft tokens in the step.
    #[serde(rename = "guesses")]
    pub draft_tokens: Vec<u32>,
    pub tokens: usize,
    pub operations: u64,
    pub waits: u64,
    /// How far MLX's memory rose.
    pub bytes: u64,
}

#[derive(Debug)]
pub enum Event {
    /// How many prompt tokens have been prefilled or restored.
    Progress(usize),
    /// The job needs the pixels of the prompt's image at this index. It asks for one image at a
    /// time.
    WantsPixels(usize, PixelRequest),
    /// An end token is not reported.
    Token(Sampled),
    /// No more tokens will come. Sent only if [`Job::may_stop_early`]: the job waits until the receipt
    /// is dropped, so that a last [`JobHandle::stop`] can still keep tokens out of the cache.
    Ending(Receipt),
    Finished(Finish, Stats),
    Failed(Error),
}

#[derive(Debug)]
pub struct PixelRequest {
    pub(crate) reply: oneshot::Sender<Vec<RgbImage>>,
    pub(crate) engine: Waker,
}

impl PixelRequest {
    pub fn supply(self, views: Vec<RgbImage>) {
        drop(self.reply.send(views));
        self.engine.wake();
    }
}

#[derive(Debug)]
pub struct Receipt(Option<oneshot::Sender<()>>, Waker);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0 = None;
        self.1.wake_by_ref();
    }
}

/// The caller's end of a job. The channel is unbounded, so a slow client stalls no other request;
/// `max_tokens` bounds what it holds.
#[derive(Debug)]
pub struct JobHandle {
    pub(crate) events: UnboundedReceiver<Event>,
    /// How many reply tokens the caller keeps: `usize::MAX` until [`Self::stop`].
    pub(crate) wanted: Arc<AtomicUsize>,
    /// `None` once the job's last event has been read.
    pub(crate) failure: Option<FailureWatch>,
}

impl JobHandle {
    pub async fn next(&mut self) -> Event {
        let event = match (self.events.recv().await, &mut self.failure) {
            (Some(event), _) => event,
            (None, Some(failure)) => Event::Failed(failure.error().await),
            (None, None) => Event::Failed(Error::Stopped),
        };
        if matches!(event, Event::Finished(..) | Event::Failed(_)) {
            self.failure = None;
        }
        event
    }

    /// Ends the job within a step. Only the reply's first `tokens` are cached. [`Event::Finished`]
    /// still follows.
    pub fn stop(&self, tokens: usize) {
        self.wanted.fetch_min(tokens, Ordering::Release);
    }
}

/// The engine's end of a [`JobHandle`].
#[derive(Clone)]
pub(crate) struct Client {
    pub events: UnboundedSender<Event>,
    pub wanted: Arc<AtomicUsize>,
    pub engine: Waker,
}

impl Client {
    pub fn ask_for_pixels(&self, image: usize) -> oneshot::Receiver<Vec<RgbImage>> {
        let (reply, answer) = oneshot::channel();
        self.send(Event::WantsPixels(image, PixelRequest { reply, engine: self.engine.clone() }));
        answer
    }

    pub fn send(&self, event: Event) {
        drop(self.events.send(event));
    }

    pub fn is_cancelled(&self) -> bool {
        self.events.is_closed() || self.tokens_wanted() < usize::MAX
    }

    pub fn tokens_wanted(&self) -> usize {
        self.wanted.load(Ordering::Acquire)
    }

    /// Sends [`Event::Ending`]. The returned channel closes once the caller has handled it.
    pub fn announce_end(&self) -> oneshot::Receiver<()> {
        let (seen, answer) = oneshot::channel();
        self.send(Event::Ending(Receipt(Some(seen), self.engine.clone())));
        answer
    }
}
