//! Appends a step's sampled tokens to the reply, and rolls back rejected draft tokens.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;
use perch_models::{ArrayExt, Savepoint, wait};

use super::Sequence;
use crate::options::catch_panic;
use crate::sampler::{self, Row, SamplerOutput};
use crate::speculative::DraftSlot;
use crate::{Error, Event, Finish, Result, Sampled};

impl Sequence {
    /// `None` if speculative decoding is off.
    pub fn draft_slot(&mut self) -> Option<DraftSlot<'_>> {
        let left = self.job.max_tokens - (self.tokens.len() - self.prompt_tokens());
        Some(DraftSlot {
            speculator: self.speculator.as_mut()?,
            tokens: &mut self.tokens,
            target_state: &self.state.0,
            max_depth: self.costs.max_draft_tokens().min(left - 1),
            vocabulary: self.decoder.spec().embedding_rows().min(self.job.vocabulary_size as u32),
        })
    }

    pub fn speculates(&self) -> bool {
        self.speculator.is_some()
    }

    pub fn draft_tokens(&self) -> &[u32] {
        &self.tokens[self.committed..]
    }

    pub fn free_draft_memory(&mut self) {
        self.speculator.iter_mut().for_each(|speculator| speculator.free_memory());
    }

    /// Keeps a step's hidden states for the MTP head. Returns the array that must be evaluated.
    pub fn record_hidden_states(&mut self, hidden: &Array) -> Result<Option<Array>> {
        let (computed, prompt_tokens) = (self.computed(), self.prompt_tokens());
        let Some(speculator) = &mut self.speculator else { return Ok(None) };
        speculator.record_hidden_states(hidden, computed - hidden.dim(0) as usize, prompt_tokens)
    }

    /// Its `count` rows of a step's logits. Each assumes that the draft tokens before it are
    /// accepted.
    pub fn rows(&self, count: usize) -> impl Iterator<Item = Row<'_>> {
        (0..count)
            .map(|row| Row { sampler: &self.sampler, draft_tokens: &self.draft_tokens()[..row] })
    }

    /// Whether its next step can be built before its last token has reached the host.
    pub fn can_overlap_steps(&self) -> bool {
        let spec = self.decoder.spec();
        // MLX does not check indices, so whatever is sampled has to have an embedding.
        let is_embedded = self.job.vocabulary_size.min(spec.vocabulary as usize)
            <= spec.embedding_rows() as usize;
        self.costs.overlaps_steps()
            && !self.speculates()
            && !spec.reads_tokens_on_host()
            && is_embedded
    }

    /// Notes that its next token is `row` of a step that was submitted and not waited for.
    pub fn set_in_flight(&mut self, samples: Rc<SamplerOutput>, row: usize) {
        self.in_flight = Some((samples, row));
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn in_flight_samples(&self) -> Option<Rc<SamplerOutput>> {
        self.in_flight.as_ref().map(|(samples, _)| samples.clone())
    }

    /// Waits for the token in flight, and appends it unless the reply has ended.
    pub fn receive_token(&mut self) {
        let Some((samples, row)) = self.in_flight.take() else { return };
        let received = catch_panic(|| {
            samples.tokens.eval()?;
            if self.outcome.is_none() {
                let sampled = self.sampler.accept(&samples, row)?;
                self.write(sampled);
            }
            Ok(())
        });
        received.flatten().unwrap_or_else(|error| self.fail(error));
    }

    /// Undoes the step that is being built.
    pub fn roll_back(&mut self, savepoint: Savepoint) {
        self.state.0.roll_back(savepoint);
    }

    /// Ends it because the engine is stopping.
    pub fn abandon(&mut self) {
        self.outcome.get_or_insert(Err(Error::Stopped));
        (self.in_flight, self.role, self.job.may_stop_early) = (None, None, false);
    }

    pub fn fail(&mut self, error: Error) {
        self.outcome = Some(Err(error));
    }

    /// After a synchronous step: appends the sampled tokens of its `rows`, up to and including the
    /// first that differs from the draft.
    pub fn record(&mut self, samples: &SamplerOutput, (logits, rows): (&Array, Range<usize>)) {
        if self.outcome.is_some() {
            return;
        }
        if self.computed() == self.prompt_tokens() {
            self.client.send(Event::Progress(self.computed()));
        }
        let (committed, draft_tokens) = (self.committed, self.tokens.split_off(self.committed));
        let mut accepted = 0;
        let mut write = || {
            for row in rows.clone() {
                // These rows were sampled with no grammar mask, which depends on the previous
                // token.
                let sampled = match accepted > 0 && self.sampler.constraint.is_some() {
                    true => self.resample(&logits.narrow(0, row as i32..row as i32 + 1)?)?,
                    false => self.sampler.accept(samples, row)?,
                };
                let is_accepted = draft_tokens.get(accepted) == Some(&sampled.chosen.token);
                self.write(sampled);
                if !is_accepted || self.outcome.is_some() {
                    break;
                }
                accepted += 1;
            }
            Ok(())
        };
        let written: Result<()> = write();
        let trimmed = self.commit(self.committed - committed, (draft_tokens.len(), accepted));
        trimmed.and(written).unwrap_or_else(|error| self.fail(error));
    }

    /// Rolls back the rejected draft tokens, and updates the acceptance rates.
    fn commit(&mut self, written: usize, (drafted, accepted): (usize, usize)) -> Result<()> {
        if drafted > 0 {
            self.state.0.commit(drafted - accepted, &self.costs)?;
            self.stats.draft_tokens += drafted;
            self.stats.accepted_tokens += accepted;
        }
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        speculator.record_acceptance(&self.tokens, written, (drafted, accepted))
    }

    fn resample(&mut self, logits: &Array) -> Result<Sampled> {
        let samples =
            sampler::sample(logits, &[Row { sampler: &self.sampler, draft_tokens: &[] }])?;
        wait(samples.arrays())?;
        self.sampler.accept(&samples, 0)
    }

    fn write(&mut self, sampled: Sampled) {
        let token = sampled.chosen.token;
        if self.job.end_tokens.contains(&token) {
            self.outcome = Some(Ok(Finish::EndToken));
            return;
        }
        self.append(token);
        self.client.send(Event::Token(sampled));
        if self.tokens.len() - self.prompt_tokens() >= self.job.max_tokens {
            self.outcome = Some(Ok(Finish::Length));
        }
    }

    pub(super) fn append(&mut self, token: u32) {
        self.tokens.push(token);
        self.committed += 1;
        self.prefix.chain.push(token.into());
    }
}
