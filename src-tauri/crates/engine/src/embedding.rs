//! Embedding and reranking: passages go through a model in batches, and each yields a vector or a
//! score.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};
use perch_ledger::Reservation;
use perch_models::{Costs, Decoder, EncoderPass, Segment, SequenceState, TextEncoder, array_1d};
use perch_prompt::Passage;
use tokio::sync::oneshot;

use crate::side_task::SideTask;
use crate::{Error, Result, Stage, Weights};

/// The most passages in one batch of a decoder, where each needs its own KV cache.
const MAX_STATES: usize = 8;

#[derive(Debug, Clone, Copy)]
pub enum Readout {
    /// An encoder's vector, a cross-encoder's logit, or a decoder's last hidden state.
    Pooled,
    /// A decoder's logits for these two tokens, such as a reranker's "yes" and "no".
    Logits([u32; 2]),
}

pub struct EmbeddingJob {
    pub weights: Weights,
    pub passages: Vec<Passage>,
    pub readout: Readout,
    /// Covers [`embedding_bytes`].
    pub reservation: Reservation,
}

pub(crate) type EmbeddingReply = oneshot::Sender<Result<Vec<Vec<f32>>>>;

fn chunk_tokens(costs: &Costs) -> usize {
    match costs {
        Costs::Decoder(costs) => costs.chunk_tokens(0),
        Costs::Encoder(costs) => costs.chunk_tokens(),
        Costs::Speech(costs) => costs.context_window(),
    }
}

/// The passages from `start` that fit in one step, and always at least one.
fn batch_from(start: usize, passages: &[Passage], costs: &Costs) -> Range<usize> {
    let (chunk, most) = (
        chunk_tokens(costs),
        if matches!(costs, Costs::Decoder(_)) { MAX_STATES } else { usize::MAX },
    );
    let totals = passages[start..].iter().scan(0, |total, passage| {
        *total += passage.tokens.len();
        Some(*total)
    });
    start..start + totals.take(most).take_while(|&total| total <= chunk).count().max(1)
}

/// The memory estimate of the largest batch.
pub fn embedding_bytes(passages: &[Passage], costs: &Costs) -> u64 {
    let (mut start, mut most, chunk) = (0, 0, chunk_tokens(costs));
    while start < passages.len() {
        let batch = batch_from(start, passages, costs);
        let lengths = passages[batch.clone()].iter().map(|passage| passage.tokens.len());
        most = most.max(match costs {
            Costs::Encoder(costs) => costs.batch_bytes(&passages[batch.clone()]),
            Costs::Speech(costs) => costs.window_bytes(),
            Costs::Decoder(costs) => {
                let each = |length: usize| {
                    let count = length.min(chunk);
                    costs.state_bytes(length, count)
                        + costs.growth_bytes(length, length, count)
                        + costs.step_bytes(count, length)
                        + 2 * costs.logits_bytes()
                };
                lengths.map(each).sum()
            }
        });
        start = batch.end;
    }
    most
}

pub(crate) enum Embedder {
    Decoder(Rc<Decoder>),
    Encoder(Rc<TextEncoder>),
}

pub(crate) struct EmbeddingTask {
    embedder: Embedder,
    /// One for each passage of the current batch, if the model is a decoder.
    states: Vec<SequenceState>,
    /// The current batch, if the model is an encoder.
    pass: Option<EncoderPass>,
    results: Vec<Vec<f32>>,
    job: EmbeddingJob,
    reply: EmbeddingReply,
}

impl EmbeddingTask {
    pub fn new(embedder: Embedder, job: EmbeddingJob, reply: EmbeddingReply) -> Self {
        Self { embedder, states: Vec::new(), pass: None, results: Vec::new(), job, reply }
    }
}

impl SideTask for EmbeddingTask {
    const STAGE: Stage = Stage::Embed;

    fn is_cancelled(&self) -> bool {
        self.reply.is_closed()
    }

    fn advance(&mut self) -> Result<bool> {
        let EmbeddingJob { passages, readout, reservation, .. } = &self.job;
        let batch = |costs| &passages[batch_from(self.results.len(), passages, &costs)];
        let rows = match (&self.embedder, *readout) {
            (Embedder::Encoder(encoder), Readout::Pooled) => {
                let batch = batch(Costs::Encoder(encoder.costs().clone()));
                let begin = || encoder.begin(batch, reservation);
                let mut pass = self.pass.take().map_or_else(begin, Ok)?;
                let Some(rows) = encoder.advance(&mut pass)? else {
                    self.pass = Some(pass);
                    return Ok(false);
                };
                rows.split_equal(rows.dim(0), 0)?
            }
            (Embedder::Encoder(_), Readout::Logits(_)) => {
                return Err(Error::Device("an encoder has no logits".into()));
            }
            (Embedder::Decoder(decoder), _) => {
                let batch = batch(Costs::Decoder(decoder.costs().clone()));
                if self.states.is_empty() {
                    self.states = batch
                        .iter()
                        .map(|passage| {
                            SequenceState::new(decoder.costs(), passage.tokens.len(), reservation)
                        })
                        .collect();
                }
                decode(decoder, batch, &mut self.states, *readout, reservation)?
            }
        };
        let rows = rows
            .iter()
            .map(|row| row.as_dtype(Dtype::Float32)?.reshape(&[-1])?.contiguous())
            .collect::<mlx_rs::error::Result<Vec<_>>>()?;
        perch_models::wait(rows.iter().chain(self.states.iter().flat_map(SequenceState::arrays)))?;
        for row in rows {
            self.states.clear();
            let numbers: Vec<f32> =
                row.to_vec_exact().map_err(|error| Error::Device(error.to_string()))?;
            if numbers.iter().any(|number| !number.is_finite()) {
                return Err(Error::Device(
                    "the model's output is not a number; its weights may be damaged".into(),
                ));
            }
            self.results.push(numbers);
        }
        Ok(self.results.len() == passages.len())
    }

    fn close(self, outcome: Result<()>) {
        let Self { embedder, states, pass, results, job, reply } = self;
        drop((embedder, states, pass, job));
        drop(reply.send(outcome.map(|()| results)));
    }
}

/// Prefills one chunk of the batch. Returns nothing until a long passage's last chunk.
fn decode(
    decoder: &Decoder,
    batch: &[Passage],
    states: &mut [SequenceState],
    readout: Readout,
    reservation: &Reservation,
) -> Result<Vec<Array>> {
    let segments = batch.iter().zip(states).map(|(passage, state)| {
        let start = state.tokens();
        let end = passage.tokens.len().min(start + decoder.costs().chunk_tokens(start));
        Segment {
            outputs: (end == passage.tokens.len()).into(),
            ..Segment::new(state, &passage.tokens[..end], start, reservation)
        }
    });
    let mut segments: Vec<_> = segments.collect();
    let rows = match readout {
        Readout::Pooled => decoder.last_states(&mut segments)?,
        Readout::Logits(tokens) => {
            let logits = decoder.forward(&mut segments)?.logits;
            logits.map(|logits| logits.take_axis(array_1d(&tokens), 1)).transpose()?
        }
    };
    Ok(rows.map_or(Ok(Vec::new()), |rows| rows.split_equal(rows.dim(0), 0))?)
}
