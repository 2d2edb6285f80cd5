//! From a request to its prompt, with no weights loaded.

use std::sync::Arc;

use perch_prompt::{Conversation, Message, Prompt, PromptOptions, Prompter, Role};

use super::ChatRequest;
use crate::admission::Place;
use crate::catalog::Model;
use crate::error::blocking;
use crate::{Code, ModelSettings, Pool, Result};

pub(super) struct Prepared {
    pub place: Place,
    pub model: Arc<Model>,
    pub prompter: Arc<Prompter>,
    pub prompt: Prompt,
    /// The request's own, with the rest inherited.
    pub options: ModelSettings,
    pub window: usize,
}

fn check_known(
    model: &Model,
    prompter: &Prompter,
    mut tokens: impl Iterator<Item = u32>,
) -> Result<()> {
    match tokens.find(|&token| token as usize >= prompter.vocabulary().size()) {
        Some(token) => {
            Err(Code::InvalidRequest.because(format!("{} has no token {token}.", model.id)))
        }
        None => Ok(()),
    }
}

impl Pool {
    /// Takes the conversation out of `request`.
    pub(super) async fn prepare(&self, request: &mut ChatRequest) -> Result<Prepared> {
        request.check()?;
        let model = self.find(&request.model).await?;
        let blueprint = model.runnable()?;
        let settings = self.0.settings.get().model(&model.id);
        if request.conversation.images().next().is_some() {
            model.check_sees(&settings)?;
        }
        let options = request.options.clone().over(&settings).over(&model.defaults);
        let window = options.max_context_window.map_or(usize::MAX, |window| window as usize);
        let window = window.min(blueprint.spec.text.context_window);

        let place = self.queue_up(&model.id, true)?;
        let prompter = self.prompter(&model, &place).await?;
        check_known(&model, &prompter, request.logit_bias.iter().map(|(token, _)| *token))
            .map_err(|failure| failure.about("`logit_bias`"))?;
        let mut conversation = std::mem::take(&mut request.conversation);
        conversation.template_variables.extend(options.template_arguments());
        let limits =
            PromptOptions { context_window: window, max_image_side: options.max_image_side };
        let scratch = place
            .scratch(prompter.scratch_bytes(&conversation, limits)?, "Reading the text")
            .await?;
        let writer = prompter.clone();
        let prompt = blocking(move || {
            let _scratch = scratch;
            writer.prompt(&conversation, limits)
        });
        Ok(Prepared { prompt: prompt.await??, place, model, prompter, options, window })
    }

    /// The tokens that the model would be given.
    pub async fn prompt_tokens(&self, mut request: ChatRequest) -> Result<Vec<u32>> {
        Ok(self.prepare(&mut request).await?.prompt.tokens)
    }

    /// Without the chat template. Special tokens are recognised.
    pub async fn tokenize(&self, name: &str, text: String) -> Result<Vec<u32>> {
        let model = self.find(name).await?;
        let place = self.queue_up(&model.id, false)?;
        let prompter = self.prompter(&model, &place).await?;
        let as_message = Conversation::new(vec![Message::text(Role::User, text.clone())]);
        let unlimited = PromptOptions { context_window: usize::MAX, max_image_side: None };
        let _scratch = place
            .scratch(prompter.scratch_bytes(&as_message, unlimited)?, "Reading the text")
            .await?;
        Ok(blocking(move || prompter.vocabulary().encode(&text)).await??)
    }

    pub async fn detokenize(&self, name: &str, tokens: Vec<u32>) -> Result<String> {
        let model = self.find(name).await?;
        let prompter = self.prompter(&model, &self.queue_up(&model.id, false)?).await?;
        check_known(&model, &prompter, tokens.iter().copied())?;
        let bytes = blocking(move || {
            tokens.iter().flat_map(|&token| prompter.vocabulary().bytes(token)).collect::<Vec<_>>()
        });
        Ok(String::from_utf8_lossy(&bytes.await?).into_owned())
    }
}
