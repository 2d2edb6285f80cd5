//! How the reply to a prompt will be written, and what it is held to.

use super::Prompter;
use crate::calls::CallFormat;
use crate::{Constraint, Conversation, Demands, ReplyFormat, Result, Tool, ToolChoice};

/// What opens reasoning and what closes it, after the part of the first that templates spell out.
pub(super) const THINKING: [(&str, [&str; 2]); 3] = [
    ("<|channel>", ["<|channel>thought", "<channel|>"]),
    ("<think>", ["<think>", "</think>"]),
    ("[THINK]", ["[THINK]", "[/THINK]"]),
];
/// What llguidance takes for each token of the vocabulary, while it builds its tries.
const GRAMMAR_BYTES_PER_TOKEN: u64 = 500;

impl Prompter {
    /// `text` is the rendered prompt.
    pub(super) fn reply_format(
        &self,
        conversation: &Conversation,
        text: &str,
        calls: CallFormat,
    ) -> ReplyFormat {
        let in_vocabulary = || {
            THINKING
                .into_iter()
                .find(|(sign, _)| self.vocabulary.id(sign).is_some())
                .map(|(_, markers)| markers)
        };
        let markers =
            self.dialect.as_ref().and_then(|dialect| dialect.thinking).or_else(in_vocabulary);
        let [starts_thinking, has_closed] = markers
            .map_or([false; 2], |markers| markers.map(|marker| text.trim_end().ends_with(marker)));
        ReplyFormat {
            calls: Some(calls).filter(|_| !conversation.tools.is_empty()),
            thinking: markers.filter(|_| !has_closed),
            starts_thinking,
        }
    }

    /// What [`Self::constraint`] may hold while it works.
    pub fn constraint_bytes(&self, demands: &Demands, tools: &[Tool]) -> u64 {
        let is_free = demands.format.is_none()
            && demands.tool_choice == ToolChoice::Auto
            && !tools.iter().any(|tool| tool.is_strict);
        if is_free { 0 } else { GRAMMAR_BYTES_PER_TOKEN * self.vocabulary.size() as u64 }
    }

    /// `None` if the reply is free.
    pub fn constraint(
        &self,
        demands: &Demands,
        tools: &[Tool],
        mut format: ReplyFormat,
    ) -> Result<Option<Constraint>> {
        // A model whose template knows nothing of reasoning is not invited to it.
        format.thinking.take_if(|_| {
            !format.starts_thinking
                && self.dialect.as_ref().is_none_or(|dialect| dialect.thinking.is_none())
        });
        Constraint::new(
            demands,
            (tools, format),
            (&self.grammars, &self.vocabulary, &self.end_tokens),
        )
    }
}
