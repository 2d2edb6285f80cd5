//! A job that is running: its state, its memory and how far it has come.

mod delivery;
mod images;
mod prefix;
mod reply;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use perch_cache::Cache;
use perch_ledger::Shortfall;
use perch_models::{Decoder, Segment, SequenceState, Tower};
use perch_prompt::RgbImage;
use tokio::sync::oneshot;

pub(crate) use images::Lack;

use self::images::View;
use self::prefix::Prefix;
use crate::drafting::{Drafting, Helper, Timings};
use crate::job::Client;
use crate::sampler::Sampler;
use crate::{Error, Event, Finish, Job, MlxMemory, RequestPrice, Result, Stats, schedule};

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
    state: SequenceState,
    prefix: Prefix,
    views: Vec<View>,
    /// The image whose pixels it waits for.
    asked: Option<(usize, oneshot::Receiver<Vec<RgbImage>>)>,
    /// The prompt and the reply, which make `known` tokens, then any guesses.
    tokens: Vec<u32>,
    known: usize,
    widest_chunk: usize,
    price: RequestPrice,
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
            state: SequenceState::new(decoder.costs(), tokens.len(), &job.reservation),
            prefix: Prefix::new(&job, &views),
            asked: None,
            widest_chunk: 0,
            price: RequestPrice::new(
                &job.prompt,
                &job.sampling,
                decoder.costs(),
                tower.as_ref().map(|tower| tower.costs()),
            ),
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
        self.state.tokens()
    }

    /// Tokens that are known and have not.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.done()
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

    pub fn has_left(&self) -> bool {
        self.client.has_left()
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
        // A wider chunk leaves larger windows behind, which the later steps must carry too.
        let later = self.price.floor(done, self.widest_chunk.max(count));
        self.job.reservation.resize(self.price.step(done, count, self.widest_chunk).max(later))?;
        self.widest_chunk = self.widest_chunk.max(count);
        Ok(count)
    }

    /// What a chunk of `count` tokens may add to MLX's memory: for the step, and while a buffer moves.
    pub fn chunk_price(&self, count: usize) -> (u64, u64) {
        let growth = self.price.growth(self.done(), count, self.widest_chunk);
        let whole = self.price.with_state(self.done(), count, self.widest_chunk);
        let overheard =
            self.drafting.as_ref().map_or(0, |drafting| 2 * drafting.hidden_bytes(count));
        ((whole - growth).saturating_sub(self.state.bytes()) + overheard, growth)
    }

    pub fn segment(&mut self, count: usize) -> Segment<'_> {
        let chunk = self.done()..self.done() + count;
        Segment {
            images: self.views.iter().filter_map(|view| view.rows(&chunk)).collect(),
            outputs: if chunk.end == self.tokens.len() { 1 + self.guesses().len() } else { 0 },
            is_tentative: !self.guesses().is_empty(),
            ..Segment::new(
                &mut self.state,
                &self.tokens[..chunk.end],
                chunk.start,
                &self.job.reservation,
            )
        }
    }

    pub fn state(&self) -> &SequenceState {
        &self.state
    }

    /// Notes how high MLX's memory was expected to go in one of its steps, and how high it went.
    pub fn measure(&mut self, predicted: u64, peak: u64) {
        let (stats, level) = (&mut self.stats, self.active_at_admission);
        stats.predicted_bytes = stats.predicted_bytes.max(predicted.saturating_sub(level));
        stats.peak_bytes = stats.peak_bytes.max(peak.saturating_sub(level));
    }

    /// Frees what lies behind it, and reports how far it has read.
    pub fn advanced(&mut self) {
        let done = self.done();
        self.views.retain(|view| view.slots.end > done);
        self.job.reservation.shrink_to(self.price.floor(done, self.widest_chunk));
        if done <= self.prompt_tokens() {
            if done < self.prompt_tokens() {
                self.client.send(Event::Progress(done));
            }
            self.stats.prefill_seconds = self.admitted.elapsed().as_secs_f64();
        }
    }

    /// Whether its state can be trusted, and there is memory to copy it to.
    pub fn is_worth_saving(&self) -> bool {
        !matches!(self.outcome, Some(Err(Error::Device(_) | Error::OutOfMemory(_))))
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
