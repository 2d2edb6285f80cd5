//! Memory for the work around a model: reading a request, tokenizing, making a thumbnail.

use std::sync::Arc;

use perch_catalog::Model;

use crate::guard::{Parts, Purpose};
use crate::{Code, Hold, ImageFile, Kind, Pool, Reservation, Result, Ticket, blocking, checks};

impl Pool {
    /// Memory for a request's body or image files; see [`Ticket::keep`]. `name` is checked first,
    /// so that nothing is unloaded for a request that names no model that could serve it.
    pub async fn reserve_input(
        &self,
        ticket: &Ticket,
        name: &str,
        bytes: u64,
        has_images: bool,
    ) -> Result<Hold> {
        let (input, sparing) = (Purpose::Input(bytes), ticket.clone().sparing());
        let model = match self.find_or_default(name).await {
            Ok(model) => model,
            // Not every route takes a model.
            Err(_) if name.is_empty() => {
                return self.guard.ask(&sparing, Parts::default(), input).await;
            }
            Err(failure) => return Err(failure),
        };
        let (settings, parts) = (self.settings().model(&model.key), Parts::none_of(&model));
        checks::runnable(&model, &settings)?;
        match checks::sees(&model, &settings) {
            // An image from a tool becomes a placeholder, so it is read if there is room as things are.
            Err(blind) if has_images => {
                self.guard.ask(&sparing, parts, input).await.map_err(|own| {
                    if own.code == Code::PrefillMemoryExceeded { blind } else { own }
                })
            }
            _ => self.guard.ask(ticket, parts, input).await,
        }
    }

    /// Memory for short work. Whoever holds it must ask for no more. `what` starts a sentence.
    pub async fn reserve(&self, ticket: &Ticket, bytes: u64, what: &'static str) -> Result<Hold> {
        self.guard.ask(ticket, Parts::default(), Purpose::Scratch(bytes, what)).await
    }

    /// Runs `work` off the async threads, with that much memory. `model` is not unloaded for it.
    pub(crate) async fn with_scratch<T: Send + 'static>(
        &self,
        ticket: &Ticket,
        model: Option<&Arc<Model>>,
        bytes: u64,
        what: &'static str,
        work: impl FnOnce(&Reservation) -> T + Send + 'static,
    ) -> Result<T> {
        let parts = model.map(Parts::none_of).unwrap_or_default();
        let hold = self.guard.ask(ticket, parts, Purpose::Scratch(bytes, what)).await?;
        blocking(move || {
            // All of it, so that it is held until the work ends even if the caller leaves.
            let hold = hold;
            work(&hold.reservation)
        })
        .await
    }

    /// Opens the tokenizer. The model is not unloaded for later requests while the result is held.
    pub(crate) async fn hold_tokenizer(&self, ticket: &Ticket, model: &Arc<Model>) -> Result<Hold> {
        let settings = self.settings().model(&model.key);
        checks::runnable(model, &settings)?;
        checks::serves(model, &settings, &[Kind::Llm, Kind::Vlm, Kind::Embedding, Kind::Reranker])?;
        self.guard.ask(ticket, Parts::tokenizer(model), Purpose::Prepare).await
    }

    /// A small PNG of the image, as a data URL. Making it shows that the file decodes.
    pub async fn thumbnail(&self, file: ImageFile, side: u32) -> Result<String> {
        // The resize's pass along one axis, and then the small image, its PNG and its base64.
        let small_bytes =
            3 * u64::from(side) * (u64::from(file.size().height) + 4 * u64::from(side));
        let (ticket, bytes) = (Ticket::default(), file.decode_bytes() + small_bytes);
        let shrink = move |scratch: &Reservation| file.thumbnail(side, scratch);
        Ok(self.with_scratch(&ticket, None, bytes, "Decoding the image", shrink).await??)
    }
}
