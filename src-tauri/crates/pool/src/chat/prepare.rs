//! From a request to its prompt, with no weights loaded.

use std::sync::Arc;

use perch_prompt::{Constraint, Prompt, PromptOptions, Prompter, RawInput};

use super::ChatRequest;
use crate::admission::Place;
use crate::catalog::Model;
use crate::error::blocking;
use crate::{
    Code, Conversation, ImageFile, Kind, Message, ModelSettings, Part, Pool, Result, Role,
};

pub(super) struct Prepared {
    pub place: Place,
    pub model: Arc<Model>,
    pub prompter: Arc<Prompter>,
    pub prompt: Prompt,
    pub constraint: Option<Constraint>,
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
    async fn find_or_default(&self, name: &str) -> Result<Arc<Model>> {
        let falls_back =
            self.0.options.falls_back_to_default || self.0.settings.get().fallback_to_default;
        let found = self.find(name).await;
        found.or_else(|failure| {
            self.look_up("")
                .filter(|_| falls_back && failure.code == Code::ModelNotFound)
                .ok_or(failure)
        })
    }

    /// Takes the messages out of `request`, and leaves in it the name that the model answers under.
    pub(super) async fn prepare(&self, request: &mut ChatRequest) -> Result<Prepared> {
        request.check()?;
        let model = self.find_or_default(&request.model).await?;
        let (blueprint, settings) = (model.runnable()?, self.0.settings.get().model(&model.id));
        model.check_serves(&settings, &[Kind::Llm, Kind::Vlm])?;
        request.adapt_to(model.kind(&settings));
        if request.conversation.images().next().is_some() {
            model.check_sees(&settings)?;
        }
        let (name, profile) = self
            .profile_named(&request.model)
            .unwrap_or_else(|| (model.id.clone(), ModelSettings::default()));
        request.model = name;
        let options = request.options.clone().over(&profile).over(&settings).over(&model.defaults);
        let window = options
            .max_context_window
            .map_or(usize::MAX, |window| window as usize)
            .min(blueprint.context_window());

        let place = self.queue_up(&model.id, true)?.sparing(request.spares_models);
        let prompter = self.prompter(&model, &place).await?;
        check_known(&model, &prompter, request.logit_bias.iter().map(|(token, _)| *token))
            .map_err(|failure| failure.about("`logit_bias`"))?;
        let (mut conversation, raw, demands) = (
            std::mem::take(&mut request.conversation),
            request.raw_prompt.take(),
            request.demands.clone(),
        );
        conversation.template_variables.extend(options.template_arguments());
        request.conversation.tools.clone_from(&conversation.tools);
        let text_bytes = raw.as_ref().map_or_else(|| conversation.text_bytes(), RawInput::size);
        let scratch_bytes = prompter.scratch_bytes(text_bytes, window)?
            + prompter.constraint_bytes(&demands, &conversation.tools);
        let (scratch, writer) =
            (place.scratch(scratch_bytes, "Reading the text").await?, prompter.clone());
        let limits =
            PromptOptions { context_window: window, max_image_side: options.max_image_side };
        let written = blocking(move || {
            let _scratch = scratch;
            let prompt = raw.map_or_else(
                || writer.prompt(&conversation, limits),
                |raw| writer.raw_prompt(&raw, window),
            )?;
            Result::Ok((
                writer.constraint(&demands, &conversation.tools, prompt.reply_format)?,
                prompt,
            ))
        });
        let (constraint, prompt) = written.await??;
        Ok(Prepared { prompt, constraint, place, model, prompter, options, window })
    }

    /// The tokens that the model would be given.
    pub async fn prompt_tokens(&self, mut request: ChatRequest) -> Result<Vec<u32>> {
        Ok(self.prepare(&mut request).await?.prompt.tokens)
    }

    /// How many tokens an image adds to a prompt.
    pub async fn image_tokens(&self, model: &str, file: ImageFile) -> Result<usize> {
        let count = async |image: Option<ImageFile>| {
            let parts = image.map(Part::Image).into_iter().chain([Part::Text("?".into())]);
            let conversation = Conversation::new(vec![Message::new(Role::User, parts.collect())]);
            let request = ChatRequest { model: model.into(), conversation, ..Default::default() };
            self.prompt_tokens(request).await.map(|tokens| tokens.len())
        };
        let (with, without) = tokio::try_join!(count(Some(file)), count(None))?;
        Ok(with.saturating_sub(without))
    }

    /// Without the chat template. If `is_framed`, the tokenizer adds its own special tokens.
    pub async fn tokenize(&self, name: &str, text: String, is_framed: bool) -> Result<Vec<u32>> {
        let model = self.find(name).await?;
        let place = self.queue_up(&model.id, false)?;
        let prompter = self.prompter(&model, &place).await?;
        let _scratch = place
            .scratch(prompter.scratch_bytes(text.len(), usize::MAX)?, "Reading the text")
            .await?;
        let encode = move || match is_framed {
            true => prompter
                .vocabulary()
                .encode_framed(&text, None, usize::MAX)
                .map(|passage| passage.tokens),
            false => prompter.vocabulary().encode(&text),
        };
        Ok(blocking(encode).await??)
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
