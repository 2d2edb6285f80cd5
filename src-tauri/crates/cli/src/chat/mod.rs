//! `perch chat`: one prompt, a message for each piped line, or an interactive session.

mod commands;
mod conversation;
mod editor;
mod files;
mod images;
mod interactive;
mod piped;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use perch_pool::Home;

use self::commands::Line;
use self::conversation::Conversation;
pub use self::images::repeat_image_flag;
use self::piped::PipedText;
use crate::Folders;
use crate::client::Client;
use crate::session::{Purpose, with_model_for};

#[derive(clap::Args)]
pub struct Args {
    /// A name, part of one, or a model's folder; a repo id that is not on disk is downloaded
    model: String,
    /// Answer this, with any piped text, and exit; without it, each line of input is a message
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,
    /// The same as PROMPT
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "words")]
    prompt: Option<String>,
    /// Add images to the first message: --image a.png b.png; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
    /// Add a document, a recording or a video to the first message; may be repeated
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Wait for piped text however late it starts, and not only for 10 seconds
    #[arg(long)]
    wait_for_stdin: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    folders: Folders,
}

/// What goes with every request.
#[derive(clap::Args)]
struct Options {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// How much a reasoning model thinks; a model gets the nearest level that it has
    #[arg(long, value_name = "LEVEL", value_parser = ["none", "minimal", "low", "medium", "high", "xhigh", "max"])]
    effort: Option<String>,
    #[command(flatten)]
    file_choice: files::FileChoice,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    // Bad input is reported before any model is downloaded or loaded.
    let images = images::read(&args.images)?;
    files::check(&args.files)?;
    let is_terminal = io::stdin().is_terminal();
    let prompt = args.prompt.or((!args.words.is_empty()).then(|| args.words.join(" ")));
    let message = match prompt {
        Some(prompt) if !is_terminal => Some(with_piped_text(prompt, args.wait_for_stdin).await?),
        prompt => prompt,
    };
    let purpose = if message.is_none() && is_terminal { Purpose::Interact } else { Purpose::Run };
    let work = async |client: &Client, model: String| {
        client.model(&model).await?;
        let mut conversation = Conversation::new(client, model, args.options, images);
        let outcome = async {
            conversation.attach_files(&args.files).await?;
            match message {
                Some(message) => conversation.ask(&message, std::future::pending()).await,
                None if is_terminal => interactive::run(home, &mut conversation).await,
                None => answer_lines(&mut conversation).await,
            }
        };
        let outcome = outcome.await;
        conversation.delete_uploads().await;
        outcome
    };
    with_model_for(purpose, home, args.model, args.folders, work).await
}

/// The question comes last, where a model is least likely to lose it behind a long text.
async fn with_piped_text(prompt: String, waits: bool) -> Result<String> {
    if !waits && !piped::starts_in_time().await? {
        return Ok(prompt);
    }
    let text = tokio::task::spawn_blocking(|| PipedText::of_stdin().all()).await??;
    Ok(match text.trim_end() {
        "" => prompt,
        text if prompt.is_empty() => text.into(),
        text => format!("{text}\n\n{prompt}"),
    })
}

/// Each line is answered as it arrives, so another program can hold a conversation through pipes.
async fn answer_lines(conversation: &mut Conversation<'_>) -> Result<()> {
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let mut text = PipedText::of_stdin();
        while let Some(line) = text.next_line().transpose() {
            let has_failed = line.is_err();
            if sender.blocking_send(line).is_err() || has_failed {
                break;
            }
        }
    });
    while let Some(line) = lines.recv().await.transpose()? {
        match Line::parse(&line) {
            Line::Blank => {}
            Line::Bye => break,
            Line::Clear => conversation.clear(),
            Line::Help => crate::output::note(commands::HELP),
            Line::Image(typed) => conversation.attach(images::read(&images::paths_in(typed)?)?),
            Line::File(typed) => conversation.attach_files(&images::paths_in(typed)?).await?,
            Line::Message(_) | Line::Unknown(_) => {
                conversation.ask(&line, std::future::pending()).await?
            }
        }
    }
    ensure!(
        conversation.unsent() == 0,
        "the images or files were not sent, because no message came with them; use --prompt"
    );
    Ok(())
}
