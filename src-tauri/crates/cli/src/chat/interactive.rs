//! The session at a terminal. An error or Ctrl-C ends a turn, and never the session.

use std::io;

use anyhow::{Result, anyhow, bail};
use perch_pool::Home;
use tokio::signal::ctrl_c;
use tokio::signal::unix::{SignalKind, signal};

use super::commands::{HELP, Line};
use super::conversation::Conversation;
use super::editor::{Input, LineEditor};
use super::images;
use crate::output::note;

pub async fn run(home: &Home, conversation: &mut Conversation<'_>) -> Result<()> {
    // From here on, Ctrl-C does not kill the process, even between replies.
    let _interrupts = signal(SignalKind::interrupt())?;
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = converse(LineEditor::new(home.join("chat_history")), conversation) => outcome,
        _ = terminated.recv() => bail!("interrupted"),
    }
}

async fn converse(mut editor: LineEditor, conversation: &mut Conversation<'_>) -> Result<()> {
    note(&format!("Chatting with {}. Type /help for help, and /bye to leave.", conversation.model));
    loop {
        let line = match editor.read().await? {
            Input::Line(line) => line,
            Input::Interrupt => {
                note("Type /bye or press Ctrl-D to leave.");
                continue;
            }
            Input::End => return Ok(()),
        };
        let outcome = match Line::parse(&line) {
            Line::Blank => continue,
            Line::Bye => return Ok(()),
            Line::Help => {
                note(HELP);
                continue;
            }
            Line::Clear => {
                conversation.clear();
                note("Started a new conversation.");
                continue;
            }
            Line::Image(typed) => attach(conversation, typed, true).await,
            Line::File(typed) => attach(conversation, typed, false).await,
            Line::Message(text) => ask(conversation, text).await,
            Line::Unknown(typed) => Err(anyhow!(
                "{typed:.60} is not a command; /help lists them. To send it, put a space first."
            )),
        };
        match outcome {
            // Standard output is gone, so no later reply could be shown either.
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(error) => note(&format!("error: {error:#}")),
            Ok(()) => {}
        }
    }
}

async fn attach(conversation: &mut Conversation<'_>, typed: &str, are_images: bool) -> Result<()> {
    let paths = images::paths_in(typed)?;
    match are_images {
        true => conversation.attach(images::read(&paths)?),
        false => conversation.attach_files(&paths).await?,
    }
    paths.iter().for_each(|path| note(&format!("Added {} to the next message.", path.display())));
    Ok(())
}

async fn ask(conversation: &mut Conversation<'_>, text: &str) -> Result<()> {
    match conversation.ask(text, async { drop(ctrl_c().await) }).await {
        // If the attachments were the cause, keeping them would fail every later message too.
        Err(error) if conversation.unsent() > 0 => {
            conversation.drop_unsent();
            bail!(
                "{error:#}\nThe attachments were taken off the message; /image and /file add them again."
            )
        }
        outcome => outcome,
    }
}
