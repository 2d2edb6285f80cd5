//! `perch chat`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use perch_pool::{Home, ImageFile};
use serde_json::{Value, json};

use crate::client::Client;
use crate::session::with_model;
use crate::{Folders, printable};

#[derive(clap::Args)]
pub struct Args {
    /// An id, an alias or a model's folder; a repo id that is not on disk is downloaded
    model: String,
    /// Answer this and exit; without it, each line of input is a message
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Add an image to the first message; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    #[command(flatten)]
    folders: Folders,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let images = args.images.iter().map(|path| image_part(path)).collect::<Result<Vec<_>>>()?;
    let (name, folders) = (args.model.clone(), args.folders.clone());
    let talk =
        async |client: &Client, model| converse(client, &Args { model, ..args }, images).await;
    with_model(home, name, folders, talk).await
}

fn image_part(path: &Path) -> Result<Value> {
    let file = ImageFile::read(path).with_context(|| path.display().to_string())?;
    Ok(json!({"type": "image_url", "image_url": {"url": STANDARD.encode(file.bytes())}}))
}

async fn converse(client: &Client, args: &Args, mut parts: Vec<Value>) -> Result<()> {
    let mut messages: Vec<Value> =
        args.system.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let is_interactive = args.prompt.is_none() && io::stdin().is_terminal();
    if is_interactive {
        eprintln!(
            "Chatting with {}. Type /image FILE to add an image, and Ctrl-D to leave.",
            args.model
        );
    }
    loop {
        let text = match &args.prompt {
            Some(prompt) => prompt.clone(),
            None => match read_message(is_interactive).await? {
                Some(line) => line,
                None if parts.is_empty() => return Ok(()),
                None => bail!(
                    "the images were not sent, because no message came with them; use --prompt"
                ),
            },
        };
        let outcome = match text.strip_prefix("/image ").filter(|_| args.prompt.is_none()) {
            Some(path) => image_part(Path::new(path.trim())).map(|image| parts.push(image)),
            None => {
                let content: Value =
                    parts.iter().cloned().chain([json!({"type": "text", "text": text})]).collect();
                let asked =
                    [&messages[..], &[json!({"role": "user", "content": content})]].concat();
                answer(client, args, &asked).await.map(|reply| {
                    parts.clear();
                    messages =
                        [asked, vec![json!({"role": "assistant", "content": reply})]].concat();
                })
            }
        };
        match outcome {
            Err(error) if is_interactive => eprintln!("error: {error:#}"),
            Ok(()) if args.prompt.is_none() => {}
            last => return last,
        }
    }
}

/// The next line that is not blank.
async fn read_message(is_interactive: bool) -> Result<Option<String>> {
    if is_interactive {
        eprint!("> ");
    }
    let next =
        || io::stdin().lines().find(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
    Ok(tokio::task::spawn_blocking(next).await?.transpose()?)
}

async fn answer(client: &Client, args: &Args, messages: &[Value]) -> Result<String> {
    let body = json!({
        "model": args.model,
        "messages": messages,
        "stream": true,
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
    });
    let (mut reply, mut was_cut, mut is_thinking) = (String::new(), false, false);
    let streamed = client.stream(&["v1", "chat", "completions"], &body, |chunk| {
        let [thought, delta] = ["reasoning_content", "content"]
            .map(|name| chunk["choices"][0]["delta"][name].as_str().unwrap_or_default());
        // Reasoning goes to standard error, so that a pipe gets the answer alone.
        let has_ended =
            std::mem::replace(&mut is_thinking, !thought.is_empty()) && thought.is_empty();
        eprint!("{}{}", printable(thought), if has_ended { "\n\n" } else { "" });
        let delta = if reply.is_empty() { delta.trim_start() } else { delta };
        was_cut |= chunk["choices"][0]["finish_reason"] == "length";
        reply.push_str(delta);
        write!(io::stdout(), "{}", printable(delta))?;
        Ok(io::stdout().flush()?)
    });
    let outcome = streamed.await;
    if !reply.is_empty() {
        writeln!(io::stdout())?;
    }
    if was_cut {
        eprintln!("(The reply reached its length limit.)");
    }
    outcome.map(|()| reply)
}
