//! The stream of a completion, whose chunks interleave its choices.

use perch_pool::{ChatEvent, Delta, Result, Summary, TokenChoice};
use serde_json::{Value, json};

use super::{Envelope, Style, stats};
use crate::error::ApiError;
use crate::sse::{EventWriter, Framing};

/// What one reply's chunks hold, beside its `index` and `finish_reason`.
pub(super) trait Choice: Send + 'static {
    fn opening(&mut self) -> Option<Value>;
    fn output(&mut self, deltas: Vec<Delta>, logprobs: &[TokenChoice]) -> Vec<Value>;
    fn empty() -> Value;
}

pub(super) struct Chunks<C> {
    envelope: Envelope,
    style: Style,
    /// Each with its summary, once it has ended.
    choices: Vec<(C, Option<Summary>)>,
}

impl<C: Choice> Chunks<C> {
    pub fn new(envelope: Envelope, style: Style, choice: impl Fn() -> C) -> Self {
        Self { envelope, style, choices: (0..style.choices).map(|_| (choice(), None)).collect() }
    }

    fn chunk(&self, index: usize, mut choice: Value, summary: Option<&Summary>) -> Value {
        (choice["index"], choice["finish_reason"]) =
            (index.into(), json!(summary.map(|own| own.finish)));
        let mut chunk = self.envelope.around(json!([choice]));
        summary.into_iter().for_each(|summary| chunk["stats"] = stats(summary));
        chunk
    }
}

impl<C: Choice> EventWriter for Chunks<C> {
    const FRAMING: Framing = Framing::Chunks;

    fn opening(&mut self) -> Vec<Value> {
        let openings: Vec<_> =
            self.choices.iter_mut().map(|(choice, _)| choice.opening()).collect();
        let chunk =
            |(index, choice): (usize, Option<Value>)| Some(self.chunk(index, choice?, None));
        openings.into_iter().enumerate().filter_map(chunk).collect()
    }

    fn write(&mut self, index: usize, event: Result<ChatEvent>) -> Vec<Value> {
        match event {
            Ok(ChatEvent::Progress { .. }) => Vec::new(),
            Ok(ChatEvent::Output { deltas, logprobs }) => {
                let choices = self.choices[index].0.output(deltas, &logprobs);
                choices.into_iter().map(|choice| self.chunk(index, choice, None)).collect()
            }
            Ok(ChatEvent::Done(summary)) => {
                let last = self.chunk(index, C::empty(), Some(&summary));
                self.choices[index].1 = Some(summary);
                let all: Option<Vec<_>> =
                    self.choices.iter().map(|(_, own)| own.as_ref()).collect();
                let total =
                    all.filter(|_| self.style.streams_usage).map(|all| self.style.total(&all));
                [last]
                    .into_iter()
                    .chain(total.map(|own| self.envelope.with_totals(json!([]), &own)))
                    .collect()
            }
            Err(failure) => vec![ApiError(failure).envelope()],
        }
    }

    fn keep_alive(&mut self) -> Value {
        let running = self.choices.iter().position(|(_, summary)| summary.is_none());
        self.chunk(running.unwrap_or(0), C::empty(), None)
    }
}
