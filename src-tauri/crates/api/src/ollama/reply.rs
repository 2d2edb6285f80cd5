//! Writes a reply as Ollama does: whole, or as a line for each piece.

use std::time::{Instant, SystemTime};

use perch_pool::{ChatEvent, Delta, FinishReason, Result, Summary, TokenChoice};
use serde_json::{Map, Value, json};

use super::{envelope, nanoseconds, timestamp};
use crate::blocks::{Block, Blocks, Change, Content};
use crate::openai::logprob_entries;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// The output is a `message`.
    Chat,
    /// The output is a `response`, at the top level.
    Generate,
}

/// What one line, or a whole reply, says.
#[derive(Default, PartialEq)]
struct Output {
    text: String,
    thinking: String,
    calls: Vec<Value>,
}

pub(super) struct Writer {
    shape: Shape,
    /// As the client spelled it, since clients match replies by it.
    model: String,
    since: Instant,
    blocks: Blocks,
    calls: usize,
}

impl Writer {
    pub fn new(shape: Shape, model: String) -> Self {
        Self { shape, model, since: Instant::now(), blocks: Blocks::default(), calls: 0 }
    }

    pub fn name_if_unnamed(&mut self, model: &str) {
        if self.model.is_empty() {
            self.model = model.into();
        }
    }

    /// The answer to a request that only loads or unloads.
    pub fn switched(&self, reason: &str) -> Value {
        let mut line = self.line(Output::default(), &[]);
        (line["done"], line["done_reason"]) = (true.into(), reason.into());
        line
    }

    pub fn whole(
        mut self,
        deltas: Vec<Delta>,
        logprobs: &[TokenChoice],
        summary: &Summary,
    ) -> Value {
        let blocks = Blocks::whole(deltas);
        let output = Output {
            text: blocks.joined(&Content::Text),
            thinking: blocks.joined(&Content::Reasoning),
            calls: blocks.0.iter().filter_map(|block| call(block, &mut self.calls)).collect(),
        };
        self.with_totals(self.line(output, logprobs), summary)
    }

    pub fn lines(&mut self, event: Result<ChatEvent>) -> Vec<Value> {
        match event {
            Ok(ChatEvent::Output { deltas, logprobs }) => {
                let changes =
                    deltas.into_iter().flat_map(|delta| self.blocks.apply(delta)).collect();
                self.piece(changes, &logprobs).into_iter().collect()
            }
            Ok(ChatEvent::Done(summary)) => {
                let last_call = self.piece(self.blocks.close().into_iter().collect(), &[]);
                let totals = self.with_totals(self.line(Output::default(), &[]), &summary);
                last_call.into_iter().chain([totals]).collect()
            }
            Ok(_) => Vec::new(),
            Err(failure) => vec![envelope(&failure)],
        }
    }

    /// A call's arguments are an object, so it is sent whole, when its block closes.
    fn piece(&mut self, changes: Vec<Change>, logprobs: &[TokenChoice]) -> Option<Value> {
        let (mut output, blocks) = (Output::default(), &self.blocks.0);
        for change in changes {
            match change {
                Change::Grew(at, text) if blocks[at].content == Content::Text => {
                    output.text += &text
                }
                Change::Grew(at, text) if blocks[at].content == Content::Reasoning => {
                    output.thinking += &text
                }
                Change::Closed(at) => output.calls.extend(call(&blocks[at], &mut self.calls)),
                _ => {}
            }
        }
        (output != Output::default() || !logprobs.is_empty()).then(|| self.line(output, logprobs))
    }

    fn line(&self, Output { text, thinking, calls }: Output, logprobs: &[TokenChoice]) -> Value {
        let mut line = json!({"model": self.model, "created_at": timestamp(SystemTime::now())});
        let output = match self.shape {
            Shape::Chat => {
                line["message"] = json!({"role": "assistant", "content": text});
                &mut line["message"]
            }
            Shape::Generate => {
                line["response"] = text.into();
                &mut line
            }
        };
        if !thinking.is_empty() {
            output["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            output["tool_calls"] = calls.into();
        }
        if !logprobs.is_empty() {
            line["logprobs"] = logprob_entries(logprobs);
        }
        line["done"] = false.into();
        line
    }

    fn with_totals(&self, mut line: Value, summary: &Summary) -> Value {
        let is_whole = matches!(summary.finish, FinishReason::Stop | FinishReason::ToolCalls);
        let duration = |seconds: f64| Value::from((seconds * 1e9) as u64);
        line["done"] = true.into();
        line["done_reason"] = if is_whole { "stop" } else { "length" }.into();
        line["total_duration"] = nanoseconds(self.since.elapsed()).into();
        line["load_duration"] = duration(summary.stats.queue_seconds);
        line["prompt_eval_count"] = summary.prompt_tokens.into();
        line["prompt_eval_duration"] = duration(summary.stats.prefill_seconds);
        line["eval_count"] = summary.completion_tokens.into();
        // Clients divide by it.
        line["eval_duration"] = duration(summary.stats.decode_seconds.max(1e-6));
        line["stats"] = json!(summary.stats);
        line
    }
}

/// `None` unless the block is a finished call. `count` is of those so far.
fn call(block: &Block, count: &mut usize) -> Option<Value> {
    let Content::Call(name) = &block.content else { return None };
    let arguments: Map<String, Value> =
        serde_json::from_str(&block.text).ok().filter(|_| !block.is_broken)?;
    *count += 1;
    Some(
        json!({"id": format!("call_{}", block.id), "function": {"index": *count - 1, "name": name, "arguments": arguments}}),
    )
}
