//! Writes a response object, and the events that build it up.

use perch_pool::{ChatEvent, Failure, FinishReason, Summary, TokenChoice};
use serde_json::{Value, json};

use super::toolbox::{CallKind, Toolbox, free_form_text};
use crate::blocks::{Block, Blocks, Change, Content};
use crate::error::ApiError;
use crate::openai::{logprob_entries, stats};

pub(super) struct Writer {
    pub response: Value,
    pub blocks: Blocks,
    pub logprobs: Vec<TokenChoice>,
    toolbox: Toolbox,
    sent: usize,
    /// The index of the text or reasoning that the length limit cut off.
    cut: Option<usize>,
}

impl Writer {
    pub fn new(response: Value, toolbox: Toolbox) -> Self {
        Self {
            response,
            blocks: Blocks::default(),
            logprobs: Vec::new(),
            toolbox,
            sent: 0,
            cut: None,
        }
    }

    fn part(&self, block: &Block, text: &str) -> Value {
        match block.content {
            Content::Reasoning => json!({"type": "reasoning_text", "text": text}),
            _ => {
                let logprobs = logprob_entries(if text.is_empty() { &[] } else { &self.logprobs });
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
            }
        }
    }

    fn item(&self, index: usize, is_done: bool) -> Value {
        let block = &self.blocks.0[index];
        let status = match (is_done, block.is_broken || self.cut == Some(index)) {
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
            Content::Call(name) => {
                let origin = self.toolbox.origin(name);
                let text = if is_done { &block.text[..] } else { "" };
                let mut item = match origin.kind {
                    CallKind::Function => {
                        json!({"type": "function_call", "id": format!("fc_{id}"), "name": origin.name, "arguments": text})
                    }
                    CallKind::Custom => {
                        let input =
                            if block.is_broken { String::new() } else { free_form_text(text) };
                        json!({"type": "custom_tool_call", "id": format!("ctc_{id}"), "name": origin.name, "input": input})
                    }
                    CallKind::Search => {
                        let arguments: Value = serde_json::from_str(text).unwrap_or(json!({}));
                        json!({"type": "tool_search_call", "id": format!("tsc_{id}"), "execution": "client", "arguments": arguments})
                    }
                };
                (item["status"], item["call_id"]) = (status.into(), format!("call_{id}").into());
                origin
                    .namespace
                    .into_iter()
                    .for_each(|namespace| item["namespace"] = namespace.into());
                item
            }
        }
    }

    pub fn finish(&mut self, summary: &Summary) {
        let (is_cut, blocks) = (summary.finish == FinishReason::Length, &self.blocks.0);
        let is_prose = |&last: &usize| !matches!(blocks[last].content, Content::Call(_));
        self.cut = blocks.len().checked_sub(1).filter(|_| is_cut).filter(is_prose);
        self.response["output"] = (0..blocks.len()).map(|index| self.item(index, true)).collect();
        self.response["stats"] = stats(summary);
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
                self.finish(&summary);
                let last = self.blocks.close();
                let mut events =
                    last.map_or(Vec::new(), |own| self.block_events(own, &mut json!([])));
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
            (matches!(block.content, Content::Call(_)), self.item(index, false)["id"].take());
        let stream = match block.content {
            Content::Reasoning => "reasoning_text",
            Content::Text => "output_text",
            Content::Call(_) => "function_call_arguments",
        };
        let kind = match &block.content {
            Content::Call(name) => self.toolbox.origin(name).kind,
            _ => CallKind::Function,
        };
        let of_item = |stage: &str, is_done| {
            (format!("output_item.{stage}"), json!({"item": self.item(index, is_done)}))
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
            // These calls are not what the model wrote, so they are known only once they are whole.
            Change::Grew(..) if kind != CallKind::Function => Vec::new(),
            Change::Closed(_) if block.is_broken || kind == CallKind::Search => {
                vec![of_item("done", true)]
            }
            Change::Closed(_) if kind == CallKind::Custom => {
                let input = free_form_text(&block.text);
                vec![
                    ("custom_tool_call_input.delta".into(), json!({"delta": input})),
                    ("custom_tool_call_input.done".into(), json!({"input": input})),
                    of_item("done", true),
                ]
            }
            Change::Grew(_, text) => vec![of_stream(
                "delta",
                json!({"delta": text}),
                std::mem::replace(logprobs, json!([])),
            )],
            Change::Closed(_) => {
                let whole = match &block.content {
                    Content::Call(name) => {
                        json!({"name": self.toolbox.origin(name).name, "arguments": block.text})
                    }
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
