//! A chat as one file.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::{Call, CallState, Ending, FileInfo, History, Reply, Result};

const EXPORT_VERSION: u32 = 1;

/// Escapes plain text, such as a title, for Markdown.
fn escaped(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\n' | '\r' => " ".into(),
        _ if r"\`*_[]<>&#!|~".contains(letter) => format!("\\{letter}"),
        _ => letter.to_string(),
    };
    text.chars().map(escape).collect()
}

/// `text`, with a code block that it leaves open closed, so that the block takes in no later turn.
fn closed(text: &str) -> String {
    let mut open: Option<(&str, &str)> = None;
    for line in text.lines() {
        let start = line.trim_start();
        let Some(mark) = start.chars().next().filter(|mark| "`~".contains(*mark)) else { continue };
        let (fence, rest) = start.split_at(start.len() - start.trim_start_matches(mark).len());
        open = match open {
            Some((_, opening)) if fence.starts_with(opening) && rest.trim().is_empty() => None,
            None if fence.len() >= 3 && !rest.contains('`') => {
                Some((&line[..line.len() - start.len()], fence))
            }
            unchanged => unchanged,
        };
    }
    open.map_or(text.into(), |(indent, fence)| format!("{text}\n{indent}{fence}"))
}

fn code_block(text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{text}\n{fence}")
}

fn ending(reply: &Reply) -> Option<&str> {
    let finish = reply.summary.as_ref().map(|summary| summary.finish);
    Some(match (&reply.failure, finish) {
        (Some(failure), _) => &failure.message,
        (_, Some(Ending::Stop)) => return None,
        (_, Some(Ending::Cancelled)) => "Stopped.",
        (_, Some(Ending::Length)) => "Cut off at the length limit.",
        (_, Some(Ending::ContextFull)) => "Cut off, because the context was full.",
        (_, Some(Ending::CallLimit)) => "Paused after many tool calls.",
        (_, None) => "Still being written.",
    })
}

impl History {
    /// The chosen versions as Markdown, with thumbnails for their images.
    pub fn markdown(&self, id: u32) -> Result<String> {
        let chat = self.chat(id, usize::MAX)?;
        let mut blocks = vec![format!("# {}", escaped(&chat.title))];
        if !chat.system_prompt.is_empty() {
            blocks.extend(["## System".into(), closed(&chat.system_prompt)]);
        }
        for exchange in &chat.exchanges {
            blocks.extend([
                "## You".into(),
                self.pictures(&exchange.images)?,
                self.file_blocks(&exchange.files)?,
                closed(&exchange.text),
            ]);
            for reply in [&exchange.reply].into_iter().chain(&exchange.beside) {
                blocks.push(format!("## {}", escaped(&reply.model)));
                for step in &reply.steps {
                    let quoted: Vec<_> =
                        step.reasoning.trim().lines().map(|line| format!("> {line}")).collect();
                    blocks.extend([quoted.join("\n"), closed(&step.text)]);
                    for call in &step.calls {
                        blocks.extend(self.call_blocks(call)?);
                    }
                }
                blocks.extend(ending(reply).map(|mark| format!("*{}*", escaped(mark))));
            }
        }
        blocks.retain(|block| !block.is_empty());
        Ok(blocks.join("\n\n") + "\n")
    }

    fn call_blocks(&self, call: &Call) -> Result<[String; 4]> {
        let result = match call.state {
            CallState::Done | CallState::Failed => code_block(&call.output),
            CallState::Running => "*It did not finish.*".into(),
            _ => "*It was not run.*".into(),
        };
        let heading = format!("**Tool: {}**", escaped(&call.name));
        Ok([heading, code_block(&call.arguments), result, self.pictures(&call.images)?])
    }

    /// Each file's name, and its transcript if it has one.
    fn file_blocks(&self, ids: &[u32]) -> Result<String> {
        let mut blocks = Vec::new();
        for &id in ids {
            let FileInfo { name, choice, transcript, .. } = self.file(id)?.info;
            let pages = choice.pages.map(|pages| format!(", pages {pages}")).unwrap_or_default();
            blocks.push(format!("**File: {}**{pages}", escaped(&name)));
            blocks.extend(
                transcript.filter(|text| !text.is_empty()).map(|text| code_block(text.trim_end())),
            );
        }
        Ok(blocks.join("\n\n"))
    }

    fn pictures(&self, ids: &[u32]) -> Result<String> {
        let picture = |&id: &u32| {
            self.attachment(id)
                .map(|image| format!("![{}]({})", escaped(&image.name), image.thumbnail))
        };
        Ok(ids.iter().map(picture).collect::<Result<Vec<_>>>()?.join("\n\n"))
    }

    /// The chosen versions as JSON, with each image's original file. Other files are only named.
    pub fn json(&self, id: u32) -> Result<String> {
        let (chat, mut exchanges) = (self.chat(id, usize::MAX)?, Vec::new());
        let entry = |&id: &u32| {
            let FileInfo { name, choice, transcript, .. } = self.file(id)?.info;
            Ok(json!({"name": name, "pages": choice.pages, "transcript": transcript}))
        };
        for exchange in &chat.exchanges {
            exchanges.push(json!({
                "text": exchange.text,
                "images": self.files(&exchange.images)?,
                "files": exchange.files.iter().map(entry).collect::<Result<Value>>()?,
                "reply": self.reply_json(&exchange.reply)?,
                "beside": exchange.beside.as_ref().map(|reply| self.reply_json(reply)).transpose()?,
            }));
        }
        let whole = json!({"version": EXPORT_VERSION, "title": chat.title, "system_prompt": chat.system_prompt, "exchanges": exchanges});
        Ok(format!("{whole:#}\n"))
    }

    fn reply_json(&self, reply: &Reply) -> Result<Value> {
        let mut calls = Vec::new();
        for call in reply.steps.iter().flat_map(|step| &step.calls) {
            let mut entry = json!(call);
            entry["images"] = self.files(&call.images)?;
            calls.push(entry);
        }
        Ok(json!({
            "model": reply.model,
            "reasoning": reply.joined(|step| &step.reasoning),
            "text": reply.joined(|step| &step.text),
            "calls": calls,
            "summary": reply.summary,
            "failure": reply.failure.as_ref().map(|failure| &failure.message),
        }))
    }

    fn files(&self, ids: &[u32]) -> Result<Value> {
        let file = |&id: &u32| {
            Ok(
                json!({"name": self.attachment(id)?.name, "base64": STANDARD.encode(self.image(id)?)}),
            )
        };
        ids.iter().map(file).collect()
    }
}
