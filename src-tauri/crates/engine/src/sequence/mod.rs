//! A job that is running: its state, its memory and how far it has come.

mod delivery;
mod images;
mod prefix;
mod reply;
mod saving;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use perch_cache::Cache;
use perch_ledger::Shortfall;
use perch_models::{Decoder, Segment, SequenceState, Tower};
use perch_prompt::RgbImage;
use tokio::sync::oneshot::{self, error::TryRecvError};

pub(crate) use images::Lack;

use self::images::View;
use self::prefix::Prefix;
use self::saving::Stored;
use crate::drafting::{Drafting, Helper, Timings};
use crate::job::Client;
use crate::measure::StepMemory;
use crate::sampler::{Choices, Sampler};
use crate::{Event, Finish, Job, MlxMemory, RequestEstimate, Result, Stats, schedule};

/// What a job's handles stand for.
pub(crate) struct Models {
    pub decoder: Rc<Decoder>,
    pub timings: Rc<RefCell<Timings>>,
    pub tower: Option<Rc<Tower>>,
    pub helper: Option<Rc<Helper>>,
}

pub(crate) struct Sequence {
    pub decoder: Rc<Decoder>,
    pub timings: Rc<RefCell<Timings>>,
    drafting: Option<Drafting>,
    sampler: Sampler,
    pub stats: Stats,
    /// Set once the sequence is over.
    pub outcome: Option<Result<Finish>>,
    /// When it last had the tower's turn.
    pub last_encoded: Instant,
    tower: Option<Rc<Tower>>,
    state: Stored,
    /// The step that is left running on the device, and its row there.
    in_flight: Option<(Rc<Choices>, usize)>,
    /// Closes once the reader has seen the reply's last token.
    receipt: Option<oneshot::Receiver<()>>,
    prefix: Prefix,
    views: Vec<View>,
    /// The image whose pixels it waits for.
    asked: Option<(usize, oneshot::Receiver<Vec<RgbImage>>)>,
    /// The prompt and the reply, which make `known` tokens, then any guesses.
    tokens: Vec<u32>,
    known: usize,
    widest_chunk: usize,
    estimate: RequestEstimate,
    active_at_admission: u64,
    admitted: Instant,
    cache: Cache,
    job: Box<Job>,
    client: Client,
}

/// An entry that could not be written out is short, and the cache drops it.
fn saved(outcome: mlx_rs::error::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("a cache entry was not saved: {}", error.what());
    }
}

impl Sequence {
    pub fn new(
        mut job: Box<Job>,
        client: Client,
        Models { decoder, timings, tower, helper }: Models,
        cache: Cache,
    ) -> Self {
        let (tokens, views) = (job.prompt.tokens.clone(), View::all_of(&job));
        let mut prefix = Prefix::new(&job, &views);
        let state = prefix.take_over(&mut job).unwrap_or_else(|| {
            Stored(SequenceState::new(decoder.costs(), tokens.len(), &job.reservation))
        });
        let mut estimate = RequestEstimate::new(
            &job.prompt,
            &job.sampling,
            decoder.costs(),
            tower.as_ref().map(|tower| tower.costs()),
        );
        let widest_chunk;
        (estimate.inherited_room, widest_chunk) = state.0.extent();
        let vocabulary_size = job.vocabulary_size.min(decoder.spec().vocabulary as usize);
        client.send(Event::Progress(0));
        let mut sampler = Sampler::new(job.sampling.clone(), vocabulary_size, &tokens);
        sampler.constraint = job.constraint.take();
        Self {
            sampler,
            timings,
            drafting: Drafting::new(job.prompt_lookup, helper, &mut job.reservation),
            known: tokens.len(),
            stats: Stats::default(),
            outcome: None,
            last_encoded: Instant::now(),
            state,
            in_flight: None,
            receipt: None,
            prefix,
            asked: None,
            widest_chunk,
            estimate,
            active_at_admission: MlxMemory::read().active,
            admitted: Instant::now(),
            decoder,
            tower,
            views,
            tokens,
            cache,
            job,
            client,
        }
    }

    pub fn model(&self) -> u64 {
        self.job.text.id()
    }

    fn prompt_tokens(&self) -> usize {
        self.job.prompt.tokens.len()
    }

    /// Tokens that have gone through the model.
    pub fn done(&self) -> usize {
        if self.is_computing() { self.state.0.tokens() } else { 0 }
    }

    /// Tokens that have been chosen and have not, even if the last is still on the device.
    pub fn pending(&self) -> usize {
        self.tokens.len() + usize::from(self.is_in_flight()) - self.done()
    }

    /// How many of those it could run in one step.
    pub fn demand(&self) -> usize {
        self.prefix
            .next_mark(self.done())
            .map_or(usize::MAX, |mark| mark - self.done())
            .min(self.pending())
    }

    pub fn is_streaming(&self) -> bool {
        self.done() >= self.prompt_tokens()
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn is_live(&self) -> bool {
        self.outcome.is_none() && !self.client.has_left()
    }

    /// A token that is on its way may be the last that was asked for.
    pub fn wants_step(&self) -> bool {
        let chosen = self.known + usize::from(self.is_in_flight()) - self.prompt_tokens();
        self.is_live() && self.is_computing() && chosen < self.job.max_tokens
    }

    /// Whether it is over, and neither the device nor the reader has yet to catch up.
    pub fn can_close(&mut self) -> bool {
        if self.is_live() || self.is_in_flight() {
            return false;
        }
        if !self.job.may_be_cut || self.client.has_left() {
            return true;
        }
        let receipt = self.receipt.get_or_insert_with(|| self.client.announce_end());
        receipt.try_recv() != Err(TryRecvError::Empty)
    }

    /// `wanted`, or the nearest count that does not cut an image which must stay whole.
    pub fn round_chunk(&self, wanted: usize) -> usize {
        let whole = self.views.iter().filter(|_| self.decoder.spec().keeps_images_whole());
        schedule::chunk_end(self.done()..self.done() + wanted, whole.map(|view| view.slots.clone()))
            - self.done()
    }

    /// Reserves memory for a chunk of about `wanted` tokens, and gives its size.
    pub fn reserve_chunk(&mut self, wanted: usize) -> std::result::Result<usize, Shortfall> {
        let (done, count) = (self.done(), self.round_chunk(wanted));
        self.job.reservation.resize(self.estimate.chunk(done, count, self.widest_chunk))?;
        self.widest_chunk = self.widest_chunk.max(count);
        Ok(count)
    }

    /// What a chunk of `count` tokens may add to MLX's memory: for the step, and while a buffer moves.
    pub fn chunk_estimate(&self, count: usize) -> (u64, u64) {
        let growth = self.estimate.growth(self.done(), count, self.widest_chunk);
        let whole = self.estimate.with_state(self.done(), count, self.widest_chunk);
        let overheard =
            self.drafting.as_ref().map_or(0, |drafting| 2 * drafting.hidden_bytes(count));
        ((whole - growth).saturating_sub(self.state.0.bytes()) + overheard, growth)
    }

    pub fn temporary_bytes(&self, count: usize) -> u64 {
        self.decoder.costs().step_bytes(count, self.done())
    }

    pub fn segment(&mut self, count: usize) -> Segment<'_> {
        let (chunk, reservation) = (self.done()..self.done() + count, &self.job.reservation);
        if let Some((_, row)) = self.in_flight {
            let segment = Segment::new(&mut self.state.0, &[0], 0, reservation);
            return Segment { sampled: Some(row), outputs: 1, ..segment };
        }
        let left = self.prompt_tokens().saturating_sub(chunk.end);
        Segment {
            images: self.views.iter().filter_map(|view| view.rows(&chunk)).collect(),
            outputs: if chunk.end == self.tokens.len() { 1 + self.guesses().len() } else { 0 },
            wants_hidden: self.drafting.as_ref().is_some_and(|own| own.wants_hidden(left)),
            is_tentative: !self.guesses().is_empty(),
            ..Segment::new(&mut self.state.0, &self.tokens[..chunk.end], chunk.start, reservation)
        }
    }

    pub fn state(&self) -> &SequenceState {
        &self.state.0
    }

    /// What the ledger holds for it now.
    pub fn reserved_bytes(&self) -> u64 {
        self.job.reservation.bytes() + self.drafting.as_ref().map_or(0, Drafting::reserved_bytes)
    }

    /// The part of its reservations that its arrays do not take up yet.
    pub fn unspent_bytes(&self) -> u64 {
        let allocated = self.state.0.bytes()
            + self.views.iter().map(View::features_bytes).sum::<u64>()
            + self.drafting.as_ref().map_or(0, Drafting::held_bytes);
        self.reserved_bytes().saturating_sub(allocated)
    }

    /// Adds one step to the memory figures of its stats.
    pub fn measure(&mut self, memory: StepMemory) {
        for (most, level) in [
            (&mut self.stats.predicted_bytes, memory.predicted),
            (&mut self.stats.reserved_bytes, memory.reserved),
            (&mut self.stats.peak_bytes, memory.peak),
        ] {
            *most = level.saturating_sub(self.active_at_admission).max(*most);
        }
    }

    /// Frees what lies behind it, and reports how far it has read.
    pub fn advanced(&mut self) {
        let done = self.done();
        self.views.retain(|view| view.slots.end > done);
        self.job.reservation.shrink_to(self.estimate.floor(done, self.widest_chunk));
        if done <= self.prompt_tokens() {
            if done < self.prompt_tokens() {
                self.client.send(Event::Progress(done));
            }
            self.stats.prefill_seconds = self.admitted.elapsed().as_secs_f64();
        }
    }

    /// Gives its memory back, and only then tells the client.
    pub fn close(mut self) {
        self.stats.decode_seconds =
            self.admitted.elapsed().as_secs_f64() - self.stats.prefill_seconds;
        let last = match self.outcome.take().unwrap_or(Ok(Finish::Stopped)) {
            Ok(finish) => Event::Finished(finish, std::mem::take(&mut self.stats)),
            Err(error) => Event::Failed(error),
        };
        let client = self.client.clone();
        drop(self);
        client.send(last);
    }
}
