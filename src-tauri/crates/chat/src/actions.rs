//! What the user can do to a chat.

use perch_history::{ChatOptions, History, NewMessage, Version};
use perch_pool::{Code, Kind, Result};
use serde::Deserialize;
use specta::Type;

use crate::live::Claim;
use crate::prompt::sampling;
use crate::run::Task;
use crate::{Approval, Chats};

#[derive(Debug, Clone, Deserialize, Type)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Action {
    Send {
        text: String,
        images: Vec<u32>,
        #[serde(default)]
        files: Vec<u32>,
    },
    Edit {
        message: u32,
        text: String,
    },
    Regenerate {
        message: u32,
        remedy: Option<Remedy>,
    },
    Continue {
        reply: u32,
        remedy: Option<Remedy>,
    },
    Stop,
    /// Of the call that `reply` waits on; `call` counts all of that reply's calls from 0.
    Approve {
        reply: u32,
        call: usize,
        approval: Approval,
    },
    Choose {
        version: Version,
    },
    DismissSetback,
    /// Lets the model see the whole chat again.
    RestoreContext,
    SetOptions {
        options: ChatOptions,
    },
    SetSystemPrompt {
        text: String,
    },
    Rename {
        title: String,
    },
    Delete,
}

/// What to do first about a reply that could not be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Type)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    WithholdImages,
    DropOldest,
    Summarise,
}

type Stored<T> = perch_history::Result<T>;

impl Chats {
    /// Answers once the change is stored. A reply that it starts goes on by itself.
    pub async fn act(&self, chat: u32, action: Action) -> Result<()> {
        let outcome = self.apply(chat, action).await;
        self.changed(chat);
        outcome
    }

    async fn apply(&self, chat: u32, action: Action) -> Result<()> {
        match action {
            Action::Send { text, images, files }
                if text.trim().is_empty() && images.is_empty() && files.is_empty() =>
            {
                Err(Code::InvalidRequest.because("The message is empty."))
            }
            Action::Send { text, images, files } => {
                self.ask(chat, NewMessage::Next { text, images, files }).await
            }
            Action::Edit { message, text } => {
                self.ask(chat, NewMessage::Edit { of: message, text }).await
            }
            Action::Regenerate { message, remedy } => {
                let add = move |history: &mut History, models: &[String]| {
                    Ok((message, history.add_replies(chat, message, models)?))
                };
                self.answer(self.claim(chat)?, remedy, add).await
            }
            Action::Continue { reply, remedy } => {
                let reopen = move |history: &mut History, _: &[String]| {
                    history.reopen_reply(chat, reply).map(|(message, reply)| (message, vec![reply]))
                };
                self.answer(self.claim(chat)?, remedy, reopen).await
            }
            Action::Stop => {
                self.stop(chat);
                Ok(())
            }
            Action::Approve { reply, call, approval } => {
                self.deliver(chat, (reply, call), approval);
                Ok(())
            }
            Action::Choose { version } => {
                let _idle = self.claim(chat)?;
                self.stored(move |history| history.choose(chat, version)).await
            }
            Action::DismissSetback => {
                self.stored(move |history| history.dismiss_setback(chat)).await
            }
            Action::RestoreContext => {
                let _idle = self.claim(chat)?;
                self.stored(move |history| history.restore_context(chat)).await
            }
            Action::SetOptions { options } => {
                sampling(&options).check()?;
                self.stored(move |history| history.set_options(chat, &options)).await
            }
            Action::SetSystemPrompt { text } => {
                self.stored(move |history| history.set_system_prompt(chat, &text)).await
            }
            Action::Rename { title } => {
                self.stored(move |history| history.rename(chat, &title)).await
            }
            Action::Delete => {
                self.stop(chat);
                self.stored(move |history| history.delete(chat)).await?;
                self.0.files_deleted.send_replace(());
                Ok(())
            }
        }
    }

    async fn ask(&self, chat: u32, message: NewMessage) -> Result<()> {
        let add = move |history: &mut History, models: &[String]| {
            history.add_message(chat, &message, models)
        };
        self.answer(self.claim(chat)?, None, add).await
    }

    /// `begin` is given the chat's models. It stores the replies to write, and gives their message.
    async fn answer(
        &self,
        claim: Claim,
        remedy: Option<Remedy>,
        begin: impl FnOnce(&mut History, &[String]) -> Stored<(u32, Vec<perch_history::Reply>)>
        + Send
        + 'static,
    ) -> Result<()> {
        let chat = claim.chat;
        let options = self.stored(move |history| history.chat(chat, 0)).await?.options;
        let model =
            options.model.ok_or_else(|| Code::InvalidRequest.because("Choose a model first."))?;
        let sees = self.0.pool.model(&model).await.is_ok_and(|model| model.kind == Kind::Vlm);
        let models: Vec<String> = [model].into_iter().chain(options.second_model).collect();
        let withholds = remedy == Some(Remedy::WithholdImages);
        let begun = self.stored(move |history| {
            // Images that were left out for an LLM come back once the model can see.
            if withholds || sees {
                history.withhold_images(chat, withholds)?;
            }
            begin(history, &models)
        });
        let (message, replies) = begun.await?;
        self.start(claim, Task { message, remedy }, replies);
        Ok(())
    }
}
