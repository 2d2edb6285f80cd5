//! From a request to a running reply: estimate, admit, submit.

mod pixels;
mod prepare;
mod reply;
mod request;
mod text;

use std::time::Instant;

use perch_engine::{Job, RequestEstimate};
use perch_models::Costs;

pub use reply::{ChatEvent, FinishReason, Observer, Reply, Summary};
pub use request::ChatRequest;
pub use text::{TokenChoice, TokenLogprob};

use self::pixels::PixelSource;
use self::prepare::Prepared;
use self::reply::Pump;
use self::text::ReplyText;
use crate::admission::{Demand, Purpose};
use crate::error::blocking;
use crate::{Code, ImageFile, Pool, Result};

impl Pool {
    /// Loads the model if need be, and answers once the request is running. Dropping the future
    /// or the reply cancels it.
    pub async fn chat(&self, request: ChatRequest) -> Result<Reply> {
        self.start_reply(request).await.inspect_err(|failure| self.alert_if_load_failed(failure))
    }

    async fn start_reply(&self, mut request: ChatRequest) -> Result<Reply> {
        let arrived = Instant::now();
        let is_continuation = request.raw_prompt.is_some() || request.conversation.continues_reply;
        let Prepared { place, model, prompter, prompt, constraint, options, window } =
            self.prepare(&mut request).await?;
        let (blueprint, vocabulary) = (model.runnable()?, prompter.vocabulary().clone());
        let Costs::Decoder(costs) = &blueprint.costs else {
            return Err(Code::InvalidRequest.because(format!("{} does not write text.", model.id)));
        };
        let tower_costs = blueprint.tower.as_ref().ok().map(|tower| &tower.1);
        let sampling = request.sampling(&options);
        let estimate = RequestEstimate::new(&prompt, &sampling, costs, tower_costs);
        let pixel_bytes = PixelSource::estimate(&prompt.images);
        let drafter = self.drafter(&model, &self.0.settings.get().model(&model.id)).await?;
        let purpose = Purpose::Request { estimate, pixel_bytes, tokens: prompt.tokens.clone() };
        let demand = Demand { model, prompter, drafter, purpose };
        let (mut lease, mut reservation) =
            place.admit(&demand).await?.ok_or(perch_engine::Error::Stopped)?;
        let queue_seconds = arrived.elapsed().as_secs_f64();
        let (pixels, image_keys) =
            PixelSource::prepare(&prompt.images, reservation.split_off(pixel_bytes), &self.0.cache)
                .await?;

        let (prompt_tokens, images) = (prompt.tokens.len(), prompt.images.len());
        let (model, ignores_end, vocabulary_size) =
            (request.model.clone(), request.ignores_end, vocabulary.size());
        let text = ReplyText::new(vocabulary, prompt.reply_format, request, is_continuation);
        let ticket = self.0.engine.submit(Job {
            text: lease.text.clone(),
            tower: lease.tower.clone().filter(|_| pixel_bytes > 0),
            drafter: lease.drafter.clone().filter(|_| demand.drafter.is_some()),
            prompt_lookup: options.prompt_lookup == Some(true),
            model_key: demand.model.key,
            prompt,
            image_keys,
            claim: lease.claim.take(),
            reservation,
            sampling,
            constraint,
            max_tokens: options
                .max_tokens
                .map_or(usize::MAX, |most| most as usize)
                .min(window - prompt_tokens),
            end_tokens: if ignores_end {
                Vec::new()
            } else {
                demand.prompter.end_tokens().to_vec()
            },
            may_be_cut: text.may_stop,
            vocabulary_size,
        });
        Ok(Pump {
            pool: self.clone(),
            images,
            model,
            ticket,
            lease,
            pixels: Some(pixels),
            text,
            prompt_tokens,
            queue_seconds,
        }
        .start())
    }

    /// A small PNG of the image, as a data URL. Making it shows that the file decodes.
    pub async fn thumbnail(&self, file: ImageFile, side: u32) -> Result<String> {
        let scratch = self.reserve(file.decode_bytes(), "Decoding the image").await?;
        Ok(blocking(move || file.thumbnail(side, &scratch)).await??)
    }
}
