//! Turns a step's logits into the reply's next tokens, and takes back the guesses that were wrong.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;
use perch_models::{ArrayExt, Bookmark, wait};

use super::Sequence;
use crate::drafting::Seat;
use crate::options::catch_panic;
use crate::sampler::{self, Choices, Row};
use crate::{Error, Event, Finish, Result, Sampled};

impl Sequence {
    /// `None` if it does not draft.
    pub fn seat(&mut self) -> Option<Seat<'_>> {
        let left = self.job.max_tokens - (self.tokens.len() - self.prompt_tokens());
        Some(Seat {
            drafting: self.drafting.as_mut()?,
            tokens: &mut self.tokens,
            room: self.decoder.costs().most_guesses().min(left - 1),
            vocabulary: self.decoder.spec().known_tokens().min(self.job.vocabulary_size as u32),
        })
    }

    pub fn drafts(&self) -> bool {
        self.drafting.is_some()
    }

    pub fn guesses(&self) -> &[u32] {
        &self.tokens[self.known..]
    }

    pub fn give_up_drafting_memory(&mut self) {
        self.drafting.iter_mut().for_each(|drafting| drafting.give_up_memory());
    }

    /// After a step that gave these hidden states. Gives what must be evaluated.
    pub fn overhear(&mut self, hidden: &Array) -> Result<Option<Array>> {
        let (done, prompt_tokens) = (self.done(), self.prompt_tokens());
        let Some(drafting) = &mut self.drafting else { return Ok(None) };
        drafting.overhear(hidden, done - hidden.dim(0) as usize, prompt_tokens)
    }

    /// Its `count` rows of a step's logits, each as if the draft tokens before it were right.
    pub fn rows(&self, count: usize) -> impl Iterator<Item = Row<'_>> {
        (0..count).map(|row| Row { sampler: &self.sampler, ahead: &self.guesses()[..row] })
    }

    /// Whether its next step can be built before its last token has reached the host.
    pub fn can_run_ahead(&self) -> bool {
        let spec = self.decoder.spec();
        // MLX does not check indices, so whatever is sampled has to have an embedding.
        let is_embedded =
            self.job.vocabulary_size.min(spec.vocabulary as usize) <= spec.known_tokens() as usize;
        self.decoder.costs().overlaps_steps()
            && !self.drafts()
            && !spec.reads_tokens_on_host()
            && is_embedded
    }

    /// Its next token is `row` of a step that is left running.
    pub fn take_off(&mut self, choices: Rc<Choices>, row: usize) {
        self.in_flight = Some((choices, row));
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn pending_choices(&self) -> Option<Rc<Choices>> {
        self.in_flight.as_ref().map(|(choices, _)| choices.clone())
    }

    /// Waits for the step that was left running, and takes its token unless the reply is over.
    pub fn land(&mut self) {
        let Some((choices, row)) = self.in_flight.take() else { return };
        let landed = catch_panic(|| {
            choices.tokens.eval()?;
            if self.outcome.is_none() {
                let sampled = self.sampler.accept(&choices, row)?;
                self.write(sampled);
            }
            Ok(())
        });
        landed.flatten().unwrap_or_else(|error| self.fail(error));
    }

    /// Takes back the step that is being built.
    pub fn rewind(&mut self, bookmark: Bookmark) {
        self.state.0.rewind(bookmark);
    }

    /// Ends it because the engine is stopping.
    pub fn abandon(&mut self) {
        self.outcome.get_or_insert(Err(Error::Stopped));
        (self.in_flight, self.job.may_be_cut) = (None, false);
    }

    pub fn fail(&mut self, error: Error) {
        self.outcome = Some(Err(error));
    }

    /// After a step that was waited for, in which it had these `rows` of the choices and the logits.
    pub fn record(&mut self, choices: &Choices, (logits, rows): (&Array, Range<usize>)) {
        if self.outcome.is_some() {
            return;
        }
        if self.done() == self.prompt_tokens() {
            self.client.send(Event::Progress(self.done()));
        }
        let (known, guesses) = (self.known, self.tokens.split_off(self.known));
        let mut accepted = 0;
        let mut write = || {
            for row in rows.clone() {
                // A grammar has to see each token before it can judge the next.
                let sampled = match accepted > 0 && self.sampler.constraint.is_some() {
                    true => self.choose_again(&logits.narrow(0, row as i32..row as i32 + 1)?)?,
                    false => self.sampler.accept(choices, row)?,
                };
                let is_guessed = guesses.get(accepted) == Some(&sampled.chosen.token);
                self.write(sampled);
                if !is_guessed || self.outcome.is_some() {
                    break;
                }
                accepted += 1;
            }
            Ok(())
        };
        let written: Result<()> = write();
        let settled = self.settle(self.known - known, (guesses.len(), accepted));
        settled.and(written).unwrap_or_else(|error| self.fail(error));
    }

    /// Takes back the draft tokens that were not accepted.
    fn settle(&mut self, written: usize, (drafted, accepted): (usize, usize)) -> Result<()> {
        if drafted > 0 {
            self.state.0.settle(drafted - accepted, self.decoder.costs())?;
            self.stats.draft_tokens += drafted;
            self.stats.accepted_tokens += accepted;
        }
        let Some(drafting) = &mut self.drafting else { return Ok(()) };
        drafting.learn(&self.tokens, written, (drafted, accepted))
    }

    fn choose_again(&mut self, logits: &Array) -> Result<Sampled> {
        let choices = sampler::choose(logits, &[Row { sampler: &self.sampler, ahead: &[] }])?;
        wait(choices.arrays())?;
        self.sampler.accept(&choices, 0)
    }

    fn write(&mut self, sampled: Sampled) {
        let token = sampled.chosen.token;
        if self.job.end_tokens.contains(&token) {
            self.outcome = Some(Ok(Finish::EndToken));
            return;
        }
        self.tokens.push(token);
        self.known += 1;
        self.prefix.chain.push(token.into());
        self.client.send(Event::Token(sampled));
        if self.tokens.len() - self.prompt_tokens() >= self.job.max_tokens {
            self.outcome = Some(Ok(Finish::Length));
        }
    }
}
