//! The messages so far, and streaming the next reply to the terminal.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::{Options, files};
use crate::client::Client;
use crate::output::{note, printable, spinner, text};

pub struct Conversation<'a> {
    client: &'a Client,
    pub model: String,
    options: Options,
    /// The user's and the model's turns, without the system message.
    turns: Vec<Value>,
    /// Content parts that go with the next message.
    attachments: Vec<Value>,
    /// The ids of the files that the server keeps for it.
    uploads: Vec<String>,
    /// What has been said of its attachments. The server repeats it with each reply.
    notes: Vec<String>,
}

impl<'a> Conversation<'a> {
    pub fn new(client: &'a Client, model: String, options: Options, images: Vec<Value>) -> Self {
        Self {
            client,
            model,
            options,
            turns: Vec::new(),
            attachments: images,
            uploads: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn attach(&mut self, images: Vec<Value>) {
        self.attachments.extend(images);
    }

    pub async fn attach_files(&mut self, paths: &[PathBuf]) -> Result<()> {
        let parts = files::upload(self.client, paths, &self.options.file_choice).await?;
        self.uploads.extend(parts.iter().map(|part| text(&part["file"]["file_id"])));
        self.attachments.extend(parts);
        Ok(())
    }

    /// One that cannot be deleted goes when the server quits.
    pub async fn delete_uploads(self) {
        for id in &self.uploads {
            drop(self.client.delete(&["v1", "files", id]).await);
        }
    }

    pub fn unsent(&self) -> usize {
        self.attachments.len()
    }

    pub fn drop_unsent(&mut self) {
        self.attachments.clear();
    }

    pub fn clear(&mut self) {
        self.turns.clear();
        self.attachments.clear();
    }

    /// Prints the reply until it ends or `stop` completes. What was printed stays in the
    /// conversation. A turn that fails, or is stopped before its first word, leaves no trace.
    pub async fn ask(&mut self, text: &str, stop: impl Future<Output = ()>) -> Result<()> {
        let parts = self.attachments.iter().cloned().chain([json!({"type": "text", "text": text})]);
        let question = json!({"role": "user", "content": parts.collect::<Value>()});
        let system = self.options.system.iter();
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let messages = system.chain(self.turns.iter().chain([&question]).cloned());
        let body = json!({
            "model": self.model,
            "messages": messages.collect::<Value>(),
            "stream": true,
            "stream_options": {"include_usage": true},
            "max_tokens": self.options.max_tokens,
            "temperature": self.options.temperature,
            "reasoning_effort": self.options.effort,
        });
        let mut reply = Reply { waiting: Some(spinner("")), ..Reply::default() };
        let path = ["v1", "chat", "completions"];
        let (outcome, was_stopped) = tokio::select! {
            outcome = self.client.stream(&path, &body, |chunk| reply.print(chunk)) => (outcome, false),
            () = stop => (Ok(()), true),
        };
        let notes = std::mem::take(&mut reply.notes);
        let text = reply.finish(was_stopped)?;
        notes
            .iter()
            .filter(|own| !self.notes.contains(own))
            .for_each(|own| note(&format!("warning: {own}")));
        self.notes.extend(notes);
        outcome?;
        if !(was_stopped && text.is_empty()) {
            self.attachments.clear();
            self.turns.extend([question, json!({"role": "assistant", "content": text})]);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Reply {
    text: String,
    /// Shown while the model loads and the prompt is prefilled.
    waiting: Option<ProgressBar>,
    is_thinking: bool,
    was_cut: bool,
    notes: Vec<String>,
}

impl Reply {
    fn print(&mut self, chunk: &Value) -> Result<()> {
        let choice = &chunk["choices"][0];
        self.notes
            .extend(chunk["stats"]["attachment_notes"].as_array().into_iter().flatten().map(text));
        let [thought, delta] = ["reasoning_content", "content"]
            .map(|name| choice["delta"][name].as_str().unwrap_or_default());
        let delta = if self.text.is_empty() { delta.trim_start() } else { delta };
        self.was_cut |= choice["finish_reason"] == "length";
        if thought.is_empty() && delta.is_empty() {
            return Ok(());
        }
        self.stop_spinner();
        // Reasoning goes to standard error, so that a pipe gets the answer alone.
        drop(write!(io::stderr(), "{}", printable(thought)));
        self.is_thinking |= !thought.is_empty();
        if !delta.is_empty() && std::mem::take(&mut self.is_thinking) {
            note("\n");
        }
        self.text.push_str(delta);
        write!(io::stdout(), "{}", printable(delta))?;
        Ok(io::stdout().flush()?)
    }

    fn stop_spinner(&mut self) {
        if let Some(spinner) = self.waiting.take() {
            spinner.finish_and_clear();
        }
    }

    fn finish(mut self, was_stopped: bool) -> Result<String> {
        self.stop_spinner();
        if !self.text.is_empty() {
            writeln!(io::stdout())?;
        } else if self.is_thinking {
            note("");
        }
        if was_stopped {
            note("(Stopped.)");
        } else if self.was_cut {
            note("(The reply reached its length limit.)");
        }
        Ok(self.text)
    }
}
