//! Prompts with no chat template: raw completions, and the inputs of embedding and reranking.

use super::{Prompter, too_long};
use crate::{Error, Prompt, Result};

/// What Qwen3's rerankers were trained with.
const RERANK_OPENING: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n";
const RERANK_CLOSING: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const RERANK_INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";

#[derive(Debug, Clone)]
pub enum RawInput {
    Text(String),
    Tokens(Vec<u32>),
}

impl RawInput {
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => tokens.len(),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// For each token, whether it belongs to the first text of a pair or the second.
    pub segments: Vec<u32>,
}

#[derive(Debug, Clone, Copy)]
pub struct PassageLimit {
    pub tokens: usize,
    /// A longer passage is cut to fit. If not, it is an error.
    pub truncates: bool,
}

impl PassageLimit {
    fn check(self, tokens: usize) -> Result<()> {
        match tokens {
            0 => Err(Error::InvalidRequest("The input is empty.".into())),
            _ if tokens <= self.tokens => Ok(()),
            _ => Err(Error::TooLong(format!(
                "The input has {tokens} tokens, and the model reads {}. Shorten it, or set `truncate` to true.",
                self.tokens
            ))),
        }
    }

    fn cut_to(self) -> usize {
        if self.truncates { self.tokens } else { usize::MAX }
    }
}

impl Prompter {
    fn raw_tokens(&self, input: &RawInput, most: usize) -> Result<Passage> {
        match input {
            RawInput::Text(text) => self.vocabulary.encode_framed(text, None, most),
            RawInput::Tokens(tokens) => {
                match tokens.iter().find(|&&token| token as usize >= self.vocabulary.size()) {
                    Some(token) => {
                        Err(Error::InvalidRequest(format!("The model has no token {token}.")))
                    }
                    None => Ok(Passage {
                        tokens: tokens.iter().copied().take(most).collect(),
                        segments: Vec::new(),
                    }),
                }
            }
        }
    }

    /// Special tokens in the text become those tokens, and the tokenizer adds its own, such as BOS.
    pub fn raw_prompt(&self, input: &RawInput, window: usize) -> Result<Prompt> {
        let tokens = self.raw_tokens(input, usize::MAX)?.tokens;
        match tokens.len() {
            0 => Err(Error::InvalidRequest("The prompt is empty.".into())),
            length if length >= window => Err(too_long(length, window)),
            length => Ok(Prompt { tokens, reply_start: length, ..Prompt::default() }),
        }
    }

    pub fn passage(&self, input: &RawInput, limit: PassageLimit) -> Result<Passage> {
        let passage = match input {
            RawInput::Tokens(tokens) if !tokens.is_empty() => self.own_tokens(tokens, limit)?,
            _ => self.raw_tokens(input, limit.cut_to())?,
        };
        limit.check(passage.tokens.len()).map(|()| passage)
    }

    /// Another tokenizer's ids would give a wrong vector and no sign of it. They show in that they
    /// lack the special tokens that this one puts around a text. A cut keeps those.
    fn own_tokens(&self, tokens: &[u32], limit: PassageLimit) -> Result<Passage> {
        let framed = |text| self.vocabulary.encode_framed(text, None, usize::MAX);
        let (frame, sample) = (framed("")?.tokens, framed("a")?.tokens);
        let (opening, closing) = frame.split_at(super::shared_length(&frame, &sample));
        let is_known = tokens.iter().all(|&token| (token as usize) < self.vocabulary.size());
        let text = tokens.strip_prefix(opening).and_then(|rest| rest.strip_suffix(closing));
        let text = text.filter(|_| is_known).ok_or_else(|| {
            Error::InvalidRequest(format!(
                "The token ids are not this model's, since they {}. Send text, or ids from /tokenize. In LangChain, set `check_embedding_ctx_length` to false.",
                if is_known { "lack its special tokens" } else { "go beyond its vocabulary" }
            ))
        })?;
        let kept = &text[..text.len().min(limit.cut_to().saturating_sub(frame.len()))];
        Ok(Passage { tokens: [opening, kept, closing].concat(), segments: Vec::new() })
    }

    /// A query and a document as one input, for a cross-encoder.
    pub fn pair(&self, query: &str, document: &str, limit: PassageLimit) -> Result<Passage> {
        let passage = self.vocabulary.encode_framed(query, Some(document), limit.cut_to())?;
        limit.check(passage.tokens.len()).map(|()| passage)
    }

    /// The prompt for a reranker like Qwen3's, which answers with one of [`Self::verdict_tokens`].
    pub fn judgement(
        &self,
        instruction: Option<&str>,
        query: &str,
        document: &str,
        limit: PassageLimit,
    ) -> Result<Passage> {
        let body = format!(
            "<Instruct>: {}\n<Query>: {query}\n<Document>: {document}",
            instruction.unwrap_or(RERANK_INSTRUCTION)
        );
        let guard = super::guard_for([body.as_str()].into_iter())?;
        let mut body =
            self.vocabulary.encode_guarded(&self.escaper.escape(&body, guard), Some(guard))?;
        let (opening, closing) =
            (self.vocabulary.encode(RERANK_OPENING)?, self.vocabulary.encode(RERANK_CLOSING)?);
        body.truncate(limit.cut_to().saturating_sub(opening.len() + closing.len()));
        let tokens = [opening, body, closing].concat();
        limit.check(tokens.len()).map(|()| Passage { tokens, segments: Vec::new() })
    }

    /// The ids of "no" and "yes".
    pub fn verdict_tokens(&self) -> Result<[u32; 2]> {
        let missing = || {
            Error::InvalidRequest(
                "The model has no tokens for \"yes\" and \"no\", so it cannot rerank.".into(),
            )
        };
        Ok([
            self.vocabulary.id("no").ok_or_else(missing)?,
            self.vocabulary.id("yes").ok_or_else(missing)?,
        ])
    }
}
