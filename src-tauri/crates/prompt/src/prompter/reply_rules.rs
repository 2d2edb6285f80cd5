//! The format in which the model will write its reply, and the constraint on that reply.

use super::Prompter;
use crate::calls::CallFormat;
use crate::{Constraint, Conversation, Demands, ReplyFormat, Result, Tool};

/// Each entry is the text that shows a template uses these markers, then the markers that open and
/// close reasoning.
pub(super) const THINKING: [(&str, [&str; 2]); 3] = [
    ("<|channel>", ["<|channel>thought", "<channel|>"]),
    ("<think>", ["<think>", "</think>"]),
    ("[THINK]", ["[THINK]", "[/THINK]"]),
];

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
            self.template.as_ref().and_then(|template| template.thinking).or_else(in_vocabulary);
        let [starts_thinking, has_closed] = markers
            .map_or([false; 2], |markers| markers.map(|marker| text.trim_end().ends_with(marker)));
        ReplyFormat {
            calls: Some(calls).filter(|_| !conversation.tools.is_empty()),
            thinking: markers.filter(|_| !has_closed),
            starts_thinking,
        }
    }

    /// An upper bound on the memory that [`Self::constraint`] uses. It is 0 for a grammar that is
    /// past a limit, since that call then refuses it before compiling anything.
    pub fn constraint_bytes(&self, demands: &Demands, tools: &[Tool]) -> u64 {
        let estimate = demands.estimate(tools).unwrap_or_default();
        self.grammars.compile_bytes(estimate, &self.vocabulary)
    }

    /// Compiles the request's grammar. `None` if the reply is unconstrained.
    pub fn constraint(
        &self,
        demands: &Demands,
        tools: &[Tool],
        mut format: ReplyFormat,
    ) -> Result<Option<Constraint>> {
        // If the template has no reasoning markers, the grammar does not allow them either.
        format.thinking.take_if(|_| {
            !format.starts_thinking
                && self.template.as_ref().is_none_or(|template| template.thinking.is_none())
        });
        Constraint::new(
            demands,
            (tools, format),
            (&self.grammars, &self.vocabulary, &self.end_tokens),
        )
    }
}
