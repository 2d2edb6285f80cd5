//! Splits a reply, as it streams, into reasoning, text and tool calls.

use crate::calls::{self, CallFormat, Tool};

/// A call is held back, so that it can still become text, until this much of it has parsed.
const COMMIT_BYTES: usize = 96;

/// How a model will write its reply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReplyFormat {
    /// `None` if no tools are on offer.
    pub calls: Option<CallFormat>,
    /// What opens reasoning, and what closes it.
    pub thinking: Option<[&'static str; 2]>,
    /// The prompt ends with the marker that opens reasoning.
    pub starts_thinking: bool,
}

impl ReplyFormat {
    /// Every marker. The detokenizer keeps these, though it drops other special tokens.
    pub fn markers(&self) -> Vec<&'static str> {
        let calls = self.calls.into_iter().flat_map(|format| {
            format.markers().into_iter().chain(format.inner_markers().iter().copied())
        });
        self.thinking.into_iter().flatten().chain(calls).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Text(String),
    /// A call begins, by its function's name.
    Call(String),
    /// More of its arguments, as JSON.
    Arguments(String),
    /// The call that had begun does not parse. All of it follows as text.
    CallBroken,
}

#[derive(Debug, Clone, Copy)]
enum State {
    Start,
    Reasoning,
    Text,
    /// In a tool call. Once it has begun to stream, the bytes of its arguments sent so far.
    Call(Option<usize>),
}

#[derive(Debug)]
pub struct Splitter {
    format: ReplyFormat,
    tools: Vec<Tool>,
    state: State,
    pending: String,
    /// Whitespace after a marker is dropped.
    skips_space: bool,
    /// The whitespace before a call, which comes back if the call turns out to be text.
    before_call: String,
    has_text: bool,
    pub complete_calls: usize,
}

impl Splitter {
    pub fn new(format: ReplyFormat, tools: Vec<Tool>) -> Self {
        Self {
            state: if format.starts_thinking { State::Reasoning } else { State::Start },
            skips_space: format.starts_thinking,
            format,
            tools,
            pending: String::new(),
            before_call: String::new(),
            has_text: false,
            complete_calls: 0,
        }
    }

    /// `is_last` says that no more will come.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Delta> {
        self.pending.push_str(text);
        let mut deltas = Vec::new();
        while let Some(next) = self.step(&mut deltas, is_last) {
            self.state = next;
        }
        deltas.retain(|delta| !matches!(delta, Delta::Reasoning(text) | Delta::Text(text) | Delta::Arguments(text) if text.is_empty()));
        deltas
    }

    fn take(&mut self, bytes: usize) -> String {
        self.pending.drain(..bytes).collect()
    }

    fn leading_space(&self) -> usize {
        self.pending.len() - self.pending.trim_start().len()
    }

    /// The next state, or `None` to wait for more text.
    fn step(&mut self, deltas: &mut Vec<Delta>, is_last: bool) -> Option<State> {
        if self.skips_space {
            self.take(self.leading_space());
            self.skips_space = self.pending.is_empty();
        }
        match (self.state, self.format.thinking, self.format.calls) {
            (State::Start, Some([open, _]), _) if self.pending.trim_start().starts_with(open) => {
                self.take(self.leading_space() + open.len());
                self.skips_space = true;
                Some(State::Reasoning)
            }
            (State::Start, Some([open, _]), _)
                if open.starts_with(self.pending.trim_start()) && !is_last =>
            {
                None
            }
            (State::Start, ..) | (State::Reasoning, None, _) | (State::Call(_), _, None) => {
                Some(State::Text)
            }
            (State::Reasoning, Some([_, close]), _) => {
                let (text, is_closed) = self.up_to(close, is_last);
                deltas.push(Delta::Reasoning(text));
                is_closed.then(|| {
                    self.take(self.leading_space() + close.len());
                    self.skips_space = true;
                    State::Text
                })
            }
            (State::Text, _, format) => self.text(format, deltas, is_last),
            (State::Call(sent), _, Some(format)) => self.call(format, sent, deltas, is_last),
        }
    }

    /// Takes the text before `marker` and the whitespace in front of it, and says whether it is
    /// there.
    fn up_to(&mut self, marker: &str, is_last: bool) -> (String, bool) {
        let found = self.pending.find(marker);
        let may_open = || {
            (1..marker.len())
                .rev()
                .find(|&length| self.pending.ends_with(&marker[..length]))
                .unwrap_or(0)
        };
        let end = match found {
            None if is_last => self.pending.len(),
            _ => self.pending[..found.unwrap_or_else(|| self.pending.len() - may_open())]
                .trim_end()
                .len(),
        };
        (self.take(end), found.is_some())
    }

    fn text(
        &mut self,
        format: Option<CallFormat>,
        deltas: &mut Vec<Delta>,
        is_last: bool,
    ) -> Option<State> {
        let open = format.map_or("", |format| format.markers()[0]);
        let (text, is_call) = match self.pending.trim_start().chars().next() {
            _ if !open.is_empty() => self.up_to(open, is_last),
            None if format.is_some() && !self.has_text && !is_last => return None,
            Some('{') if format.is_some() && !self.has_text => (String::new(), true),
            _ => (self.take(self.pending.len()), false),
        };
        self.has_text |= !text.is_empty();
        deltas.push(Delta::Text(text));
        is_call.then(|| {
            self.before_call = self.take(self.leading_space() + open.len());
            State::Call(None)
        })
    }

    fn call(
        &mut self,
        format: CallFormat,
        mut sent: Option<usize>,
        deltas: &mut Vec<Delta>,
        is_last: bool,
    ) -> Option<State> {
        let parsed = calls::read(&self.pending, format, &self.tools, is_last);
        if let Some(name) =
            parsed.name.filter(|_| parsed.is_complete || parsed.arguments.len() >= COMMIT_BYTES)
        {
            deltas.extend(sent.is_none().then_some(Delta::Call(name)));
            deltas.push(Delta::Arguments(parsed.arguments[sent.unwrap_or(0)..].to_owned()));
            sent = Some(parsed.arguments.len());
        }
        if parsed.is_complete {
            self.take(parsed.consumed);
            (self.complete_calls, self.skips_space) = (self.complete_calls + 1, true);
            if parsed.has_next {
                self.before_call.clear();
                return Some(State::Call(None));
            }
        } else if parsed.is_malformed {
            deltas.extend(sent.map(|_| Delta::CallBroken));
            deltas.push(Delta::Text(std::mem::take(&mut self.before_call)));
            self.has_text = true;
        } else {
            self.state = State::Call(sent);
            return None;
        }
        Some(State::Text)
    }
}

#[cfg(test)]
mod tests;
