//! From a request to a running reply: estimate, admit, submit.

mod attachments;
mod pixels;
mod prepare;
mod reasoning;
mod reply;
mod request;
mod text;

use std::time::Instant;

use perch_engine::{Job, RequestEstimate, Stats};
use perch_models::KvBits;
use perch_prompt::Constraint;
use perch_residency::Component;

pub use attachments::placeholder;
pub use reasoning::ReasoningChoices;
pub use reply::{ChatEvent, FinishReason, Observer, Reply, Summary};
pub use request::ChatRequest;
pub(crate) use request::MAX_IMAGES;
pub use text::{TokenChoice, TokenLogprob};

use self::pixels::PixelSource;
use self::prepare::Prepared;
use self::reply::ReplyTask;
use self::text::ReplyText;
use crate::{Code, Pool, Result, checks};

impl Pool {
    /// Loads the model if need be, and answers once the request is running. Dropping the future
    /// or the reply cancels it.
    pub async fn chat(&self, request: ChatRequest) -> Result<Reply> {
        self.chat_reporting(request, |_, _| ()).await
    }

    /// The same. `on_queued` is told the model's name and the prompt's length once the request is
    /// found valid, before it waits for its turn.
    pub async fn chat_reporting(
        &self,
        mut request: ChatRequest,
        on_queued: impl FnOnce(&str, usize),
    ) -> Result<Reply> {
        let (arrived, mut on_queued) = (Instant::now(), Some(on_queued));
        loop {
            // Damage shows only as an image is decoded. An agent's request then starts again without it.
            let conversation = &request.conversation;
            let has_attachments =
                conversation.images().next().is_some() || conversation.files().next().is_some();
            let may_restart = !conversation.tools.is_empty() && has_attachments;
            let (mut spare, mut damaged) = (None, Vec::new());
            let started = async {
                self.read_files(&mut request, None).await?;
                spare = may_restart.then(|| request.clone());
                let prepared = self.prepare(&mut request, None).await?;
                on_queued
                    .take()
                    .into_iter()
                    .for_each(|own| own(&request.model, prepared.prompt.tokens.len()));
                let damaged = spare.is_some().then_some(&mut damaged);
                self.start_reply(request, prepared, arrived, damaged).await
            };
            let started = started.await.inspect_err(|failure| self.alert_if_load_failed(failure));
            match spare.filter(|_| !damaged.is_empty()) {
                Some(spare) => request = spare,
                None => return started,
            }
            request.omit_damaged_images(damaged);
        }
    }

    async fn start_reply(
        &self,
        request: ChatRequest,
        prepared: Prepared,
        arrived: Instant,
        damaged: Option<&mut Vec<(usize, String)>>,
    ) -> Result<Reply> {
        let Prepared { tokenizer, model, prompt, constraint, options, window, is_continuation } =
            prepared;
        let (prompter, settings) = (tokenizer.prompter()?, self.settings().model(&model.key));
        let (blueprint, ticket) = (checks::runnable(&model, &settings)?, request.ticket.clone());
        checks::embeddable(&model, &prompter, prompt.tokens.iter().copied())?;
        if !prompt.images.is_empty() {
            checks::sees(&model, &settings)?;
        }
        let parts = self.parts(&model, &settings).await?;
        let Some(costs) = parts.text_costs() else {
            return Err(Code::InvalidRequest.because(format!("{} does not write text.", model.id)));
        };
        let tower_costs = blueprint.tower.as_ref().ok().map(|tower| &tower.1);
        let sampling = request.sampling(&options);
        let kv_bits = options.kv_bits.and_then(KvBits::new);
        let costs = &costs.with_kv_bits(kv_bits);
        let estimate = RequestEstimate::new(&prompt, &sampling, costs, tower_costs);
        let pixel_bytes = PixelSource::estimate(&prompt.images);
        let grammar_bytes = constraint.as_ref().map_or(0, Constraint::retained_bytes);
        let host = (pixel_bytes + grammar_bytes, pixel_bytes > 0);
        let (mut hold, model_key, claim) = self
            .admit_sequence(&ticket, &parts, &estimate, &prompt.tokens, host, Some(tokenizer))
            .await?;
        let mut reservation = hold.reservation.split_off(hold.reservation.bytes() - grammar_bytes);
        let queue_seconds = arrived.elapsed().as_secs_f64();
        let (pixels, image_keys) = PixelSource::prepare(
            &prompt.images,
            reservation.split_off(pixel_bytes),
            &self.guard.cache,
            damaged,
        )
        .await?;
        if image_keys.len() < prompt.images.len() {
            return Err(Code::InvalidImage.because("An image is damaged."));
        }
        self.report_omitted(&request.model, &request.omitted);
        self.report_notes(&request.file_notes);

        let (prompt_tokens, images) = (prompt.tokens.len(), prompt.images.len());
        let (name, ignores_end, vocabulary) =
            (request.model.clone(), request.ignores_end, prompter.vocabulary());
        let room = window - prompt_tokens;
        let known = Stats {
            queue_seconds,
            attachments_omitted: request.omitted.len(),
            attachments_read: request.files_read,
            attachment_notes: request.file_notes.clone(),
            ..Stats::default()
        };
        let max_tokens = options.max_tokens.map_or(usize::MAX, |most| most as usize);
        let text =
            ReplyText::new(vocabulary.clone(), prompt.reply_format, request, is_continuation);
        let job = self.guard.engine.submit(Job {
            text: hold.weights(Component::Text).ok_or(perch_engine::Error::Stopped)?,
            tower: hold.weights(Component::Tower).filter(|_| images > 0),
            drafter: hold.weights(Component::Drafter),
            prompt_lookup: options.prompt_lookup == Some(true),
            model_key,
            kv_bits,
            prompt,
            image_keys,
            claim,
            reservation,
            sampling,
            constraint,
            max_tokens: max_tokens.min(room),
            end_tokens: if ignores_end { Vec::new() } else { prompter.end_tokens().to_vec() },
            may_stop_early: text.may_stop,
            vocabulary_size: vocabulary.size(),
            lent: None,
        });
        Ok(ReplyTask {
            pool: self.clone(),
            images,
            known,
            is_window_bound: room < max_tokens,
            model: name,
            job,
            hold,
            ticket,
            pixels: Some(pixels),
            text,
            prompt_tokens,
        }
        .start())
    }
}
