//! A chat as one file.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::{History, Result};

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

impl History {
    /// The chat as Markdown, with thumbnails for its images.
    pub fn markdown(&self, id: u32) -> Result<String> {
        let chat = self.chat(id)?;
        let mut blocks = vec![format!("# {}", escaped(&chat.title))];
        blocks.extend(
            (!chat.system_prompt.is_empty())
                .then(|| format!("## System\n\n{}", chat.system_prompt)),
        );
        for exchange in chat.exchanges {
            let reply = exchange.reply;
            blocks.push("## You".into());
            blocks.extend(
                exchange
                    .images
                    .iter()
                    .map(|image| format!("![{}]({})", escaped(&image.name), image.thumbnail)),
            );
            blocks.extend([exchange.text, format!("## {}", escaped(&reply.model))]);
            blocks.push(
                reply
                    .reasoning
                    .trim()
                    .lines()
                    .map(|line| format!("> {line}"))
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
            blocks.push(reply.text);
            blocks.extend(reply.failure.map(|failure| format!("*{}*", escaped(&failure))));
        }
        blocks.retain(|block| !block.is_empty());
        Ok(blocks.join("\n\n") + "\n")
    }

    /// The whole chat as JSON, with each image's original file.
    pub fn json(&self, id: u32) -> Result<String> {
        let chat = self.chat(id)?;
        let mut exchanges = Vec::new();
        for exchange in chat.exchanges {
            let mut images = Vec::new();
            for image in exchange.images {
                images.push(
                    json!({"name": image.name, "base64": STANDARD.encode(self.image(image.id)?)}),
                );
            }
            exchanges
                .push(json!({"text": exchange.text, "images": images, "reply": exchange.reply}));
        }
        let whole = json!({"version": EXPORT_VERSION, "title": chat.title, "system_prompt": chat.system_prompt, "exchanges": exchanges});
        Ok(format!("{whole:#}\n"))
    }
}
