//! From a request to its prompt, with no weights loaded.

use std::sync::Arc;

use perch_catalog::Model;
use perch_prompt::{Constraint, Prompt, PromptOptions, RawInput};

use super::request::ChatRequest;
use crate::{
    Conversation, Hold, ImageFile, Kind, Message, ModelSettings, Part, Pool, Result, Role, Ticket,
    checks,
};

const TOKENIZING: &str = "Reading the text";
pub(super) const MAX_COUNTED_TOKENS: usize = 1 << 21;

pub(super) struct Prepared {
    pub tokenizer: Hold,
    pub model: Arc<Model>,
    pub prompt: Prompt,
    pub constraint: Option<Constraint>,
    /// The request's own, with the rest inherited.
    pub options: ModelSettings,
    pub window: usize,
    /// The reply goes on from text in the prompt.
    pub is_continuation: bool,
}

impl Pool {
    /// Takes the messages out of `request`, and leaves in it the name that the model answers under.
    /// `window` replaces the model's own.
    pub(super) async fn prepare(
        &self,
        request: &mut ChatRequest,
        window: Option<usize>,
    ) -> Result<Prepared> {
        self.read_files(request, window).await?;
        request.check()?;
        let model = self.find_or_default(&request.model).await?;
        let settings = self.settings().model(&model.key);
        let blueprint = checks::runnable(&model, &settings)?;
        checks::serves(&model, &settings, &[Kind::Llm, Kind::Vlm])?;
        let (name, profile) = self
            .catalog()
            .profile(&request.model)
            .unwrap_or_else(|| (model.id.clone(), ModelSettings::default()));
        request.model = name;
        let options = request.options.clone().over(&profile).over(&settings).over(&model.defaults);
        let window = window.unwrap_or_else(|| options.context_window(blueprint.context_window()));
        request.adapt_to(model.kind(&settings), options.system_prompt.as_deref())?;
        if request.conversation.images().next().is_some() {
            checks::sees(&model, &settings)?;
        }

        let tokenizer = self.hold_tokenizer(&request.ticket, &model).await?;
        let prompter = tokenizer.prompter()?;
        checks::in_vocabulary(
            &model,
            &prompter,
            request.logit_bias.iter().map(|(token, _)| *token),
        )
        .map_err(|failure| failure.about("`logit_bias`"))?;
        let (mut conversation, raw, demands) = (
            std::mem::take(&mut request.conversation),
            request.raw_prompt.take(),
            request.demands.clone(),
        );
        let is_continuation = raw.is_some() || conversation.continues_reply;
        conversation.template_variables.extend(options.template_arguments());
        // A request that turns reasoning off is not to inherit a level of it.
        let own = request.options.template_arguments();
        if own.get("enable_thinking") == Some(&false.into())
            && !own.contains_key("reasoning_effort")
        {
            conversation.template_variables.shift_remove("reasoning_effort");
        }
        request.conversation.tools.clone_from(&conversation.tools);
        let text_bytes = raw.as_ref().map_or_else(|| conversation.text_bytes(), RawInput::size);
        let scratch_bytes = prompter.scratch_bytes(text_bytes, window)?
            + prompter.constraint_bytes(&demands, &conversation.tools);
        let limits =
            PromptOptions { context_window: window, max_image_side: options.max_image_side };
        let written = self.with_scratch(
            &request.ticket,
            Some(&model),
            scratch_bytes,
            TOKENIZING,
            move |_| {
                let prompt = raw.map_or_else(
                    || prompter.prompt(&conversation, limits),
                    |raw| prompter.raw_prompt(&raw, window),
                )?;
                Result::Ok((
                    prompter.constraint(&demands, &conversation.tools, prompt.reply_format)?,
                    prompt,
                ))
            },
        );
        let (constraint, prompt) = written.await??;
        Ok(Prepared { prompt, constraint, tokenizer, model, options, window, is_continuation })
    }

    /// The tokens that the model would be given.
    pub async fn prompt_tokens(&self, mut request: ChatRequest) -> Result<Vec<u32>> {
        Ok(self.prepare(&mut request, None).await?.prompt.tokens)
    }

    /// How long the prompt is, even if that is too long for the model.
    pub async fn count_tokens(&self, mut request: ChatRequest) -> Result<usize> {
        Ok(self.prepare(&mut request, Some(MAX_COUNTED_TOKENS)).await?.prompt.tokens.len())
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
    pub async fn tokenize(
        &self,
        ticket: &Ticket,
        name: &str,
        text: String,
        is_framed: bool,
    ) -> Result<Vec<u32>> {
        let model = self.find(name).await?;
        let tokenizer = self.hold_tokenizer(ticket, &model).await?;
        let prompter = tokenizer.prompter()?;
        let bytes = prompter.scratch_bytes(text.len(), usize::MAX)?;
        let encode = move |_: &_| match is_framed {
            true => prompter
                .vocabulary()
                .encode_framed(&text, None, usize::MAX)
                .map(|passage| passage.tokens),
            false => prompter.vocabulary().encode(&text),
        };
        Ok(self.with_scratch(ticket, Some(&model), bytes, TOKENIZING, encode).await??)
    }

    pub async fn detokenize(
        &self,
        ticket: &Ticket,
        name: &str,
        tokens: Vec<u32>,
    ) -> Result<String> {
        let model = self.find(name).await?;
        let prompter = self.hold_tokenizer(ticket, &model).await?.prompter()?;
        checks::in_vocabulary(&model, &prompter, tokens.iter().copied())?;
        let bytes = crate::blocking(move || {
            tokens.iter().flat_map(|&token| prompter.vocabulary().bytes(token)).collect::<Vec<_>>()
        });
        Ok(String::from_utf8_lossy(&bytes.await?).into_owned())
    }
}
