//! A job that has been admitted: its state, its memory and how far it has come.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use perch_ledger::Shortfall;
use perch_models::{Decoder, Encoding, Features, ImageRows, Segment, SequenceState, Tower};
use perch_prompt::{RgbImage, Size};
use tokio::sync::oneshot;

use crate::job::Client;
use crate::sampler::Sampler;
use crate::{Error, Event, Finish, Job, MlxMemory, RequestPrice, Result, Sampled, Stats, schedule};

/// One view of an image, until its positions have been read.
struct View {
    image: usize,
    slots: Range<usize>,
    grid: Size,
    pixels: Option<RgbImage>,
    features: Option<Features>,
}

pub(crate) struct Sequence {
    pub decoder: Rc<Decoder>,
    pub sampler: Sampler,
    pub stats: Stats,
    /// Set once the sequence is over.
    pub outcome: Option<Result<Finish>>,
    tower: Option<Rc<Tower>>,
    state: SequenceState,
    views: Vec<View>,
    encoding: Option<Encoding>,
    asked: Option<oneshot::Receiver<Vec<RgbImage>>>,
    /// The prompt, then the reply.
    tokens: Vec<u32>,
    widest_chunk: usize,
    price: RequestPrice,
    active_at_admission: u64,
    admitted: Instant,
    job: Box<Job>,
    client: Client,
}

impl Sequence {
    pub fn new(
        job: Box<Job>,
        client: Client,
        decoder: Rc<Decoder>,
        tower: Option<Rc<Tower>>,
    ) -> Self {
        let price = RequestPrice::new(
            &job.prompt,
            decoder.costs(),
            tower.as_ref().map(|tower| tower.costs()),
        );
        let mut views = Vec::new();
        for (index, image) in job.prompt.images.iter().enumerate() {
            for (slots, grid) in image.slots.iter().cloned() {
                views.push(View { image: index, slots, grid, pixels: None, features: None });
            }
        }
        let tokens = job.prompt.tokens.clone();
        let vocabulary_size = job.vocabulary_size.min(decoder.spec().vocabulary as usize);
        client.send(Event::Progress(0));
        Self {
            sampler: Sampler::new(job.sampling.clone(), vocabulary_size, &tokens),
            stats: Stats::default(),
            outcome: None,
            state: decoder.new_state(tokens.len(), &job.reservation),
            decoder,
            tower,
            views,
            encoding: None,
            asked: None,
            tokens,
            widest_chunk: 0,
            price,
            active_at_admission: MlxMemory::read().active,
            admitted: Instant::now(),
            job,
            client,
        }
    }

    pub fn model(&self) -> u64 {
        self.job.text.id()
    }

    /// Tokens that have gone through the model.
    pub fn done(&self) -> usize {
        self.state.tokens()
    }

    /// Tokens that are known and have not.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.done()
    }

    pub fn is_streaming(&self) -> bool {
        self.done() >= self.job.prompt.tokens.len()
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

    /// Whether the next `count` tokens reach a view that has no features yet.
    pub fn must_encode(&self, count: usize) -> bool {
        self.views
            .iter()
            .any(|view| view.features.is_none() && view.slots.start < self.done() + count)
    }

    /// Whether the first view that has no features can go to the tower. If not, asks for its image.
    pub fn has_pixels(&mut self) -> bool {
        let Some(view) = self.views.iter().find(|view| view.features.is_none()) else {
            return false;
        };
        if view.pixels.is_some() || self.encoding.is_some() {
            return true;
        }
        let image = view.image;
        let asked = self.asked.get_or_insert_with(|| self.client.ask_for_pixels(image));
        let Ok(supplied) = asked.try_recv() else { return false };
        self.asked = None;
        self.stats.images_encoded += 1;
        for (view, pixels) in self.views.iter_mut().filter(|view| view.image == image).zip(supplied)
        {
            view.pixels = Some(pixels);
        }
        true
    }

    /// One step of the tower, on the first view that has no features.
    pub fn encode(&mut self) -> Result<()> {
        let no_tower = || Error::Device("the request has images and no vision tower".into());
        let tower = self.tower.as_ref().ok_or_else(no_tower)?;
        let Some(view) = self.views.iter_mut().find(|view| view.features.is_none()) else {
            return Ok(());
        };
        if let Some(pixels) = view.pixels.take() {
            self.encoding = Some(tower.begin(&pixels, &self.job.reservation)?);
        }
        let encoding =
            self.encoding.as_mut().ok_or_else(|| Error::Device("an image has no pixels".into()))?;
        view.features = tower.advance(encoding, &self.job.reservation)?;
        self.encoding.take_if(|_| view.features.is_some());
        Ok(())
    }

    /// Reserves memory for a chunk of `wanted` tokens, or for the largest smaller one that fits.
    pub fn reserve_chunk(&mut self, mut wanted: usize) -> std::result::Result<usize, Shortfall> {
        loop {
            let count = self.round_chunk(wanted);
            // A wider chunk leaves larger windows behind, which the later steps must carry too.
            let later = self.price.floor(self.done(), self.widest_chunk.max(count));
            match self
                .job
                .reservation
                .resize(self.price.step(self.done(), count, self.widest_chunk).max(later))
            {
                Ok(()) => {
                    self.widest_chunk = self.widest_chunk.max(count);
                    return Ok(count);
                }
                Err(shortfall) if wanted == 1 => return Err(shortfall),
                Err(_) => wanted /= 2,
            }
        }
    }

    pub fn segment(&mut self, count: usize) -> Segment<'_> {
        let chunk = self.done()..self.done() + count;
        let images = self.views.iter().filter_map(|view| {
            let (start, end) = (view.slots.start.max(chunk.start), view.slots.end.min(chunk.end));
            let features = view.features.as_ref().filter(|_| start < end)?;
            Some(ImageRows {
                features,
                grid: view.grid,
                rows: start - view.slots.start..end - view.slots.start,
                at: start - chunk.start,
            })
        });
        Segment {
            images: images.collect(),
            wants_logits: chunk.end == self.tokens.len(),
            tokens: &self.tokens[chunk],
            state: &mut self.state,
            reservation: &self.job.reservation,
        }
    }

    pub fn state(&self) -> &SequenceState {
        &self.state
    }

    /// Notes what a step of `batch` sequences, this one among them, used.
    pub fn measure(&mut self, batch: usize, peak: u64) {
        let stats = &mut self.stats;
        stats.max_batch = stats.max_batch.max(batch);
        stats.peak_bytes = stats.peak_bytes.max(peak.saturating_sub(self.active_at_admission));
        stats.predicted_bytes = stats.predicted_bytes.max(self.job.reservation.bytes());
    }

    /// After a step of the language model: frees what it no longer needs, and passes the result on.
    pub fn record(&mut self, sampled: Option<Sampled>) {
        let (done, prompt_tokens) = (self.done(), self.job.prompt.tokens.len());
        self.views.retain(|view| view.slots.end > done);
        if !self.is_streaming() || done == prompt_tokens {
            self.job.reservation.shrink_to(self.price.floor(done, self.widest_chunk));
            self.client.send(Event::Progress(done));
            self.stats.prefill_seconds = self.admitted.elapsed().as_secs_f64();
        }
        let Some(sampled) = sampled else { return };
        if self.job.end_tokens.contains(&sampled.chosen.token) {
            self.outcome = Some(Ok(Finish::EndToken));
            return;
        }
        self.tokens.push(sampled.chosen.token);
        self.client.send(Event::Token(sampled));
        if self.tokens.len() - prompt_tokens >= self.job.max_tokens {
            self.outcome = Some(Ok(Finish::Length));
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
