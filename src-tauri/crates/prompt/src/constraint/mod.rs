//! Which tokens a reply may use next: any while it reasons, and then those that its grammar allows.

mod grammar;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

pub use grammar::{Demands, OutputFormat, ToolChoice};

use crate::{Error, ReplyFormat, Result, Tool, Vocabulary};

/// Longer than any marker.
const TAIL_BYTES: usize = 32;

/// The vocabulary as llguidance needs it. It is built at first use.
#[derive(Default)]
pub(crate) struct Grammars(OnceLock<Result<ParserFactory>>);

impl std::fmt::Debug for Grammars {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Grammars")
    }
}

fn unenforceable(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let summary: Vec<&str> =
        cause.lines().take_while(|line| !line.starts_with('<')).take(2).collect();
    Error::InvalidRequest(format!(
        "The schema or pattern cannot be enforced: {:.300}",
        summary.join(" ")
    ))
}

impl Grammars {
    fn matcher(
        &self,
        lark: String,
        vocabulary: &Vocabulary,
        end_tokens: &[u32],
    ) -> Result<Matcher> {
        let factory = self.0.get_or_init(|| {
            let spell = |id| {
                let is_control = vocabulary.is_special(id) || end_tokens.contains(&id);
                is_control
                    .then_some(TokTrie::SPECIAL_TOKEN_MARKER)
                    .into_iter()
                    .chain(vocabulary.bytes(id))
                    .collect()
            };
            let words: Vec<Vec<u8>> = (0..vocabulary.size() as u32).map(spell).collect();
            let first =
                *end_tokens.first().ok_or_else(|| unenforceable("the model has no end token"))?;
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first), &words)
                .with_eos_tokens(end_tokens);
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            let mut factory = ParserFactory::new_simple(&tokens).map_err(unenforceable)?;
            factory.quiet();
            Ok(factory)
        });
        let parser =
            factory.as_ref().map_err(Error::clone)?.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher = Matcher::new(Ok(parser.map_err(unenforceable)?));
        matcher.compute_mask_or_eos().map_err(unenforceable)?;
        Ok(matcher)
    }
}

enum Phase {
    /// The first token may open reasoning, if it is this one.
    MayThink(u32),
    /// With the tokens that its budget has left.
    Thinking(usize),
    /// The tokens that close reasoning which ran out of budget.
    Closing(VecDeque<u32>),
    /// A line break may come between reasoning and the answer.
    AfterThinking,
    Answering,
}

pub struct Constraint {
    vocabulary: Arc<Vocabulary>,
    end_tokens: Vec<u32>,
    matcher: Option<Matcher>,
    trigger: Option<&'static str>,
    close: &'static str,
    budget: usize,
    phase: Phase,
    /// The reply's last bytes.
    tail: Vec<u8>,
    allowed: Option<Vec<bool>>,
}

impl Constraint {
    /// `None` if the reply is free.
    pub(crate) fn new(
        demands: &Demands,
        (tools, format): (&[Tool], ReplyFormat),
        (grammars, vocabulary, end_tokens): (&Grammars, &Arc<Vocabulary>, &[u32]),
    ) -> Result<Option<Self>> {
        let grammar = demands.grammar(tools, format.calls, vocabulary)?;
        if grammar.is_none() && demands.thinking_budget.and(format.thinking).is_none() {
            return Ok(None);
        }
        let end_tokens: Vec<u32> = end_tokens
            .iter()
            .copied()
            .filter(|&token| (token as usize) < vocabulary.size())
            .collect();
        let ([open, close], budget) =
            (format.thinking.unwrap_or_default(), demands.thinking_budget.unwrap_or(usize::MAX));
        let opener = vocabulary
            .encode(open)?
            .first()
            .copied()
            .filter(|&token| vocabulary.added_spelling(token).is_some());
        let mut constraint = Self {
            trigger: grammar.as_ref().and_then(|grammar| grammar.trigger),
            matcher: grammar
                .map(|grammar| grammars.matcher(grammar.lark, vocabulary, &end_tokens))
                .transpose()?,
            phase: if format.starts_thinking {
                Phase::Thinking(budget)
            } else {
                opener.map_or(Phase::Answering, Phase::MayThink)
            },
            vocabulary: vocabulary.clone(),
            end_tokens,
            close,
            budget,
            tail: Vec::new(),
            allowed: None,
        };
        constraint.look_ahead()?;
        Ok(Some(constraint))
    }

    /// One flag for each token of the tokenizer; `None` allows them all.
    pub fn allowed(&self) -> Option<&[bool]> {
        self.allowed.as_deref()
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        let bytes = self.vocabulary.bytes(token);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.tail.extend(&bytes);
        let has_written = |marker: &str| {
            self.tail
                .windows(marker.len())
                .rev()
                .take(bytes.len())
                .any(|last| last == marker.as_bytes())
        };
        self.phase = match std::mem::replace(&mut self.phase, Phase::Answering) {
            Phase::MayThink(opener) if token == opener => Phase::Thinking(self.budget),
            Phase::Thinking(_) | Phase::Closing(_) if has_written(self.close) => {
                Phase::AfterThinking
            }
            Phase::Thinking(left) => Phase::Thinking(left.saturating_sub(1)),
            Phase::Closing(tokens) => Phase::Closing(tokens.into_iter().skip(1).collect()),
            Phase::AfterThinking if self.line_breaks().any(|line_break| line_break == token) => {
                Phase::Answering
            }
            _ => {
                match (self.trigger, &mut self.matcher) {
                    (Some(trigger), _) => {
                        self.trigger =
                            Some(trigger).filter(|trigger| !self.tail.ends_with(trigger.as_bytes()))
                    }
                    (None, Some(matcher)) => matcher.consume_token(token).map_err(unenforceable)?,
                    (None, None) => {}
                }
                Phase::Answering
            }
        };
        self.look_ahead()
    }

    fn line_breaks(&self) -> impl Iterator<Item = u32> {
        let is_single = |tokens: &Vec<u32>| tokens.len() == 1;
        ["\n", "\n\n"]
            .into_iter()
            .filter_map(|text| self.vocabulary.encode(text).ok())
            .filter(is_single)
            .flatten()
    }

    fn look_ahead(&mut self) -> Result<()> {
        if matches!(self.phase, Phase::Thinking(0)) {
            self.phase = Phase::Closing(self.vocabulary.encode(self.close)?.into());
        }
        let size = self.vocabulary.size();
        let set = |mut flags: Vec<bool>, tokens: &[u32], to: bool| {
            tokens.iter().for_each(|&token| flags[token as usize] = to);
            flags
        };
        let extras: Vec<u32> = match self.phase {
            Phase::MayThink(opener) => vec![opener],
            Phase::AfterThinking => self.line_breaks().collect(),
            _ => Vec::new(),
        };
        self.allowed = match (&self.phase, self.matcher.as_mut().filter(|_| self.trigger.is_none()))
        {
            (Phase::Closing(tokens), _) => {
                tokens.front().map(|&next| set(vec![false; size], &[next], true))
            }
            (_, None) => None,
            (Phase::Thinking(_), Some(_)) => Some(set(vec![true; size], &self.end_tokens, false)),
            (_, Some(matcher)) => {
                let mask = matcher.compute_mask_or_eos().map_err(unenforceable)?;
                Some(set(
                    (0..size as u32).map(|token| mask.is_allowed(token)).collect(),
                    &extras,
                    true,
                ))
            }
        };
        Ok(())
    }
}
