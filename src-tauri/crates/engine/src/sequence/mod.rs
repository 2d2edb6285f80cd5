//! A running job: its state, its reservation and its progress.

mod fetch;
mod images;
mod prefix;
mod reply;
mod saving;
mod split;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use perch_cache::Cache;
use perch_ledger::Shortfall;
use perch_models::{Decoder, Segment, SequenceState, TextCosts, Tower};
use perch_prompt::RgbImage;
use tokio::sync::oneshot::{self, error::TryRecvError};

pub(crate) use images::ImageStatus;
pub(crate) use split::Borrowing;

use self::images::View;
use self::prefix::Prefix;
use self::saving::CacheableState;
use self::split::Role;
use crate::job::Client;
use crate::measure::StepMemory;
use crate::sampler::{Sampler, SamplerOutput};
use crate::speculative::{LoadedDrafter, Speculator, Timings};
use crate::{Event, Finish, Job, MlxMemory, RequestEstimate, Result, Stats, schedule};

/// The loaded models behind a job's [`crate::Weights`] handles.
pub(crate) struct Models {
    pub decoder: Rc<Decoder>,
    pub timings: Rc<RefCell<Timings>>,
    pub tower: Option<Rc<Tower>>,
    pub drafter: Option<Rc<LoadedDrafter>>,
    /// If `decoder` is the first stage of a split model.
    pub borrowing: Option<Borrowing>,
}

pub(crate) struct Sequence {
    pub decoder: Rc<Decoder>,
    /// The decoder's estimates, at the width of its own KV cache.
    costs: TextCosts,
    pub timings: Rc<RefCell<Timings>>,
    speculator: Option<Speculator>,
    sampler: Sampler,
    pub stats: Stats,
    /// Set once the sequence is over.
    pub outcome: Option<Result<Finish>>,
    /// When it last used the vision tower, which goes to the sequence that has waited longest.
    pub last_encoded: Instant,
    tower: Option<Rc<Tower>>,
    state: CacheableState,
    /// The sampler's output for a step that was submitted and not waited for, and its row there.
    in_flight: Option<(Rc<SamplerOutput>, usize)>,
    /// Closes once the caller has handled the reply's last token.
    receipt: Option<oneshot::Receiver<()>>,
    prefix: Prefix,
    views: Vec<View>,
    /// Each view's tokens, and what stands for them in the prefix cache.
    image_symbols: Vec<(Range<usize>, u64)>,
    role: Option<Role>,
    /// The image whose pixels it waits for.
    pixel_request: Option<(usize, oneshot::Receiver<Vec<RgbImage>>)>,
    /// The prompt and the reply (the first `committed` tokens), followed by any draft tokens.
    tokens: Vec<u32>,
    committed: usize,
    max_chunk: usize,
    estimate: RequestEstimate,
    active_at_admission: u64,
    admitted: Instant,
    cache: Cache,
    job: Box<Job>,
    client: Client,
}

/// A failed write leaves the entry short, and the cache then drops it.
fn warn_if_unsaved(outcome: mlx_rs::error::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("a cache entry was not saved: {}", error.what());
    }
}

impl Sequence {
    pub fn new(
        mut job: Box<Job>,
        client: Client,
        Models { decoder, timings, tower, drafter, borrowing }: Models,
        cache: Cache,
    ) -> Self {
        let (tokens, views) = (job.prompt.tokens.clone(), View::all_of(&job));
        let costs = decoder.costs().with_kv_bits(job.kv_bits);
        let image_symbols = match &job.lent {
            Some(lent) => lent.images.clone(),
            None => views.iter().map(|view| (view.slots.clone(), view.key.symbol())).collect(),
        };
        let role = borrowing
            .map(Role::Borrowing)
            .or(job.lent.as_ref().map(|own| Role::lending(own.number)));
        let mut prefix = Prefix::new(&job, &image_symbols);
        let state = prefix.take_over(&mut job).unwrap_or_else(|| {
            CacheableState(SequenceState::new(&costs, tokens.len(), &job.reservation))
        });
        let tower_costs = tower.as_ref().map(|tower| tower.costs());
        let mut estimate = match &job.lent {
            Some(lent) => RequestEstimate::of_later_stage(tokens.len(), lent, &costs),
            None => RequestEstimate::new(&job.prompt, &job.sampling, &costs, tower_costs),
        };
        let max_chunk;
        (estimate.inherited_capacity, max_chunk) = state.0.extent();
        let vocabulary_size = job.vocabulary_size.min(decoder.spec().vocabulary as usize);
        client.send(Event::Progress(0));
        let mut sampler = Sampler::new(job.sampling.clone(), vocabulary_size, &tokens);
        sampler.constraint = job.constraint.take();
        Self {
            sampler,
            timings,
            speculator: Speculator::new(job.prompt_lookup, drafter, &mut job.reservation)
                .filter(|_| role.is_none()),
            committed: tokens.len(),
            stats: Stats::default(),
            outcome: None,
            last_encoded: Instant::now(),
            state,
            in_flight: None,
            receipt: None,
            prefix,
            pixel_request: None,
            max_chunk,
            estimate,
            active_at_admission: MlxMemory::read().active,
            admitted: Instant::now(),
            decoder,
            costs,
            tower,
            views,
            image_symbols,
            role,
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

    /// How many tokens are in the KV cache.
    pub fn computed(&self) -> usize {
        if self.is_computing() { self.state.0.tokens() } else { 0 }
    }

    /// How many tokens have yet to go through the model, including one that is still in flight.
    pub fn pending(&self) -> usize {
        self.tokens.len() + usize::from(self.is_in_flight()) - self.computed()
    }

    /// How many tokens it could run in one step: all that are pending, up to its next checkpoint.
    pub fn demand(&self) -> usize {
        self.prefix
            .next_checkpoint(self.computed())
            .map_or(usize::MAX, |position| position - self.computed())
            .min(self.pending())
            .min(self.lenders_allow())
    }

    pub fn is_decoding(&self) -> bool {
        self.computed() >= self.prompt_tokens()
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn is_live(&self) -> bool {
        self.outcome.is_none() && !self.client.is_cancelled()
    }

    /// Whether it should be in the next step. A token in flight counts towards `max_tokens`.
    pub fn wants_step(&self) -> bool {
        let chosen = self.committed + usize::from(self.is_in_flight()) - self.prompt_tokens();
        self.is_live()
            && self.is_computing()
            && chosen < self.job.max_tokens
            && self.lenders_allow() > 0
    }

    /// Whether it has ended, has no token in flight, and is not waiting for its receipt.
    pub fn can_close(&mut self) -> bool {
        if self.is_live() || self.is_in_flight() || self.is_held_open() {
            return false;
        }
        if !self.job.may_stop_early || self.client.is_cancelled() {
            return true;
        }
        let receipt = self.receipt.get_or_insert_with(|| self.client.announce_end());
        receipt.try_recv() != Err(TryRecvError::Empty)
    }

    /// `wanted`, or the nearest chunk size that does not split an image with bidirectional
    /// attention.
    pub fn round_chunk(&self, wanted: usize) -> usize {
        let whole = self.image_symbols.iter().filter(|_| self.decoder.spec().keeps_images_whole());
        schedule::chunk_end(
            self.computed()..self.computed() + wanted,
            whole.map(|(slots, _)| slots.clone()),
        ) - self.computed()
    }

    /// Reserves memory for a chunk of about `wanted` tokens, and returns its size.
    pub fn reserve_chunk(&mut self, wanted: usize) -> std::result::Result<usize, Shortfall> {
        let (computed, count) = (self.computed(), self.round_chunk(wanted));
        self.job.reservation.resize(self.estimate.chunk_bytes(computed, count, self.max_chunk))?;
        self.max_chunk = self.max_chunk.max(count);
        Ok(count)
    }

    /// What a chunk of `count` tokens may add to MLX's memory: for the step itself, and while a KV
    /// buffer is reallocated.
    pub fn chunk_estimate(&self, count: usize) -> (u64, u64) {
        let growth = self.estimate.growth_bytes(self.computed(), count, self.max_chunk);
        let whole = self.estimate.forward_bytes(self.computed(), count, self.max_chunk);
        let hidden_bytes =
            self.speculator.as_ref().map_or(0, |speculator| 2 * speculator.hidden_bytes(count));
        ((whole - growth).saturating_sub(self.state.0.bytes()) + hidden_bytes, growth)
    }

    pub fn temporary_bytes(&self, count: usize) -> u64 {
        self.costs.step_bytes(count, self.computed())
    }

    pub fn segment(&mut self, count: usize) -> Segment<'_> {
        let (chunk, reservation) =
            (self.computed()..self.computed() + count, &self.job.reservation);
        if let Some((_, row)) = self.in_flight {
            let segment = Segment::new(&mut self.state.0, &[0], 0, reservation);
            return Segment { sampled: Some(row), outputs: 1, ..segment };
        }
        let left = self.prompt_tokens().saturating_sub(chunk.end);
        Segment {
            images: self.views.iter().filter_map(|view| view.rows(&chunk)).collect(),
            outputs: if chunk.end == self.tokens.len() { 1 + self.draft_tokens().len() } else { 0 },
            wants_hidden: self.speculator.as_ref().is_some_and(|own| own.wants_hidden(left)),
            is_speculative: !self.draft_tokens().is_empty(),
            ..Segment::new(&mut self.state.0, &self.tokens[..chunk.end], chunk.start, reservation)
        }
    }

    pub fn state(&self) -> &SequenceState {
        &self.state.0
    }

    /// What the ledger holds for it now.
    pub fn reserved_bytes(&self) -> u64 {
        self.job.reservation.bytes()
            + self.speculator.as_ref().map_or(0, Speculator::reserved_bytes)
    }

    /// The part of its reservations that its arrays do not take up yet.
    pub fn unspent_bytes(&self) -> u64 {
        let allocated = self.state.0.bytes()
            + self.views.iter().map(View::features_bytes).sum::<u64>()
            + self.speculator.as_ref().map_or(0, Speculator::held_bytes);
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

    /// After a step: frees the image features and the reservation that it no longer needs, and
    /// reports prefill progress.
    pub fn advanced(&mut self) {
        let computed = self.computed();
        self.views.retain(|view| view.slots.end > computed);
        self.job.reservation.shrink_to(self.estimate.min_bytes(computed, self.max_chunk));
        if computed <= self.prompt_tokens() {
            if computed < self.prompt_tokens() {
                self.client.send(Event::Progress(computed));
            }
            self.stats.prefill_seconds = self.admitted.elapsed().as_secs_f64();
        }
    }

    /// Frees its memory before it tells the client, so that the client's next request can have it.
    pub fn close(mut self) {
        self.close_on_lenders();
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
