//! Writes a response object, and the events that build it up.

use perch_pool::{ChatEvent, Failure, FinishReason, Summary, TokenChoice};
use serde_json::{Value, json};

use crate::blocks::{Block, Blocks, Change, Content};
use crate::error::ApiError;
use crate::openai::logprob_entries;

pub(super) struct Writer {
    pub response: Value,
    pub blocks: Blocks,
    pub logprobs: Vec<TokenChoice>,
    pub sent: usize,
}

impl Writer {
    fn part(&self, block: &Block, text: &str) -> Value {
        match block.content {
            Content::Reasoning => json!({"type": "reasoning_text", "text": text}),
            _ => {
                let logprobs = logprob_entries(if text.is_empty() { &[] } else { &self.logprobs });
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
            }
        }
    }

    fn item(&self, block: &Block, is_done: bool) -> Value {
        let status = match (is_done, block.is_broken) {
            (false, _) => "in_progress",
            (true, true) => "incomplete",
            (true, false) => "completed",
        };
        let (id, content) =
            (&block.id, Vec::from_iter(is_done.then(|| self.part(block, &block.text))));
        match &block.content {
            Content::Reasoning => {
                json!({"type": "reasoning", "id": format!("rs_{id}"), "status": status, "summary": [], "content": content})
            }
            Content::Text => {
                json!({"type": "message", "id": format!("msg_{id}"), "status": status, "role": "assistant", "content": content})
            }
            Content::Call(name) => json!({
                "type": "function_call",
                "id": format!("fc_{id}"),
                "status": status,
                "call_id": format!("call_{id}"),
                "name": name,
                "arguments": if is_done { &block.text } else { "" },
            }),
        }
    }

    pub fn finish(&mut self, summary: &Summary) {
        let is_cut = summary.finish == FinishReason::Length;
        self.response["output"] =
            self.blocks.0.iter().map(|block| self.item(block, true)).collect();
        self.response["status"] = if is_cut { "incomplete" } else { "completed" }.into();
        self.response["incomplete_details"] =
            is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        self.response["usage"] = json!({
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": {"cached_tokens": summary.stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        });
    }

    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) =
            (format!("response.{name}").into(), self.sent.into());
        self.sent += 1;
        fields
    }

    pub fn snapshot(&mut self, name: &str) -> Value {
        self.event(name, json!({"response": self.response}))
    }

    pub fn events(&mut self, event: Result<ChatEvent, Failure>) -> Vec<Value> {
        match event {
            Ok(ChatEvent::Progress { .. }) => Vec::new(),
            Ok(ChatEvent::Output { deltas, logprobs }) => {
                let mut fresh = logprob_entries(&logprobs);
                self.logprobs.extend(logprobs);
                let changes: Vec<Change> =
                    deltas.into_iter().flat_map(|delta| self.blocks.apply(delta)).collect();
                changes
                    .into_iter()
                    .flat_map(|change| self.block_events(change, &mut fresh))
                    .collect()
            }
            Ok(ChatEvent::Done(summary)) => {
                let mut events = self
                    .blocks
                    .close()
                    .map(|change| self.block_events(change, &mut json!([])))
                    .unwrap_or_default();
                self.finish(&summary);
                events.push(self.snapshot(if summary.finish == FinishReason::Length {
                    "incomplete"
                } else {
                    "completed"
                }));
                events
            }
            Err(failure) => {
                (self.response["status"], self.response["error"]) =
                    ("failed".into(), ApiError(failure).envelope()["error"].take());
                vec![self.snapshot("failed")]
            }
        }
    }

    /// The first delta takes the `logprobs`.
    fn block_events(&mut self, change: Change, logprobs: &mut Value) -> Vec<Value> {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let block = &self.blocks.0[index];
        let (is_call, id) =
            (matches!(block.content, Content::Call(_)), self.item(block, false)["id"].take());
        let stream = match block.content {
            Content::Reasoning => "reasoning_text",
            Content::Text => "output_text",
            Content::Call(_) => "function_call_arguments",
        };
        let of_item = |stage: &str, is_done| {
            (format!("output_item.{stage}"), json!({"item": self.item(block, is_done)}))
        };
        let of_part = |stage: &str, text| {
            (!is_call)
                .then(|| (format!("content_part.{stage}"), json!({"part": self.part(block, text)})))
        };
        let of_stream = |stage: &str, mut fields: Value, logprobs: Value| {
            if block.content == Content::Text {
                fields["logprobs"] = logprobs;
            }
            (format!("{stream}.{stage}"), fields)
        };
        let events: Vec<(String, Value)> = match change {
            Change::Opened(_) => {
                [of_item("added", false)].into_iter().chain(of_part("added", "")).collect()
            }
            Change::Grew(_, text) => vec![of_stream(
                "delta",
                json!({"delta": text}),
                std::mem::replace(logprobs, json!([])),
            )],
            Change::Closed(_) => {
                let whole = match &block.content {
                    Content::Call(name) => json!({"name": name, "arguments": block.text}),
                    _ => json!({"text": block.text}),
                };
                let done = of_stream("done", whole, logprob_entries(&self.logprobs));
                [done]
                    .into_iter()
                    .chain(of_part("done", &block.text))
                    .chain([of_item("done", true)])
                    .collect()
            }
        };
        let placed = events.into_iter().map(|(name, mut fields)| {
            fields["output_index"] = index.into();
            if fields["item"].is_null() {
                fields["item_id"] = id.clone();
            }
            if fields["item"].is_null() && !is_call {
                fields["content_index"] = 0.into();
            }
            self.event(&name, fields)
        });
        placed.collect()
    }
}
