//! Turns a step's logits into the reply's next tokens, and takes back the guesses that were wrong.

use mlx_rs::Array;
use perch_models::wait;

use super::Sequence;
use crate::drafting::Seat;
use crate::sampler::Choice;
use crate::{Event, Finish, Result, Sampled};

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

    /// After a step that read `hidden`'s rows. Gives what must be evaluated.
    pub fn overhear(
        &mut self,
        hidden: impl FnOnce() -> mlx_rs::error::Result<Array>,
    ) -> Result<Option<Array>> {
        let (done, prompt_tokens) = (self.done(), self.prompt_tokens());
        let Some(drafting) = &mut self.drafting else { return Ok(None) };
        let hidden = hidden()?;
        drafting.overhear(&hidden, done - hidden.dim(0) as usize, prompt_tokens)
    }

    /// A lazy choice for each row of logits, as if the guesses before it were right. A grammar
    /// has to see each token before it can judge the next, so under one there is only the first.
    pub fn choose(&self, logits: &[Array]) -> Result<Vec<Choice>> {
        let rows =
            logits.iter().take(if self.sampler.constraint.is_some() { 1 } else { usize::MAX });
        let guesses = self.guesses();
        Ok(rows
            .enumerate()
            .map(|(row, logits)| self.sampler.choose(logits, &guesses[..row]))
            .collect::<mlx_rs::error::Result<_>>()?)
    }

    /// After a step, with what [`Self::choose`] gave evaluated.
    pub fn record(&mut self, logits: &[Array], choices: Vec<Choice>) -> Result<()> {
        if self.done() == self.prompt_tokens() {
            self.client.send(Event::Progress(self.done()));
        }
        let (known, guesses) = (self.known, self.tokens.split_off(self.known));
        let (mut choices, mut accepted) = (choices.into_iter(), 0);
        let mut write = || {
            for (row, logits) in logits.iter().enumerate() {
                let choice = choices.next().map_or_else(|| self.choose_now(logits), Ok)?;
                let sampled = self.sampler.accept(&choice)?;
                let is_guessed = guesses.get(row) == Some(&sampled.chosen.token);
                self.write(sampled);
                if !is_guessed || self.outcome.is_some() {
                    break;
                }
                accepted += 1;
            }
            Ok(())
        };
        let written: Result<()> = write();
        if !guesses.is_empty() {
            self.state.settle(guesses.len() - accepted, self.decoder.costs())?;
            self.stats.draft_tokens += guesses.len();
            self.stats.accepted_tokens += accepted;
        }
        if let Some(drafting) = &mut self.drafting {
            drafting.learn(&self.tokens, self.known - known, (guesses.len(), accepted))?;
        }
        written
    }

    fn choose_now(&self, logits: &Array) -> Result<Choice> {
        let choice = self.sampler.choose(logits, &[])?;
        wait(choice.arrays())?;
        Ok(choice)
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
