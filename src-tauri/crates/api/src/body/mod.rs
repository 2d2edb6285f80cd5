//! Reads a JSON request body, within a limit and under the memory guard.
//!
//! A body arrives whole, in a file if it is large, before any memory is asked for. So a request
//! waits with nothing in hand, and one that is cut short or names no model unloads nothing.

mod outline;
mod surrogates;

use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_LENGTH;
use futures_util::StreamExt;
use perch_pool::{Bytes, Code, Hold, Pool, Result, Ticket, blocking, without_hub_host};
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout, timeout_at};

use self::outline::Outline;
use crate::attachments::{AttachmentReader, ImagePolicy};
use crate::error::{ApiError, invalid};
use crate::fields::Fields;
use crate::spool::Spool;
use crate::{Shared, files, ollama, request_log};

const MAX_BODY_BYTES: u64 = 256 << 20;
/// Smaller bodies pass as the process's overhead.
const UNCOUNTED_BYTES: u64 = 256 << 10;
/// The bytes, the parsed strings, and the images decoded from those.
const COPIES: u64 = 3;
/// Each JSON value gets a node when it is parsed, and a part or a message when it is translated.
const BYTES_PER_VALUE: u64 = 400;
/// How long a client may pause, and how long it may take in all.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct Body {
    fields: Map<String, Value>,
    pool: Pool,
    images: Arc<ImagePolicy>,
    uploads: files::Store,
    ticket: Ticket,
    /// With how much of it the request still needs once it is translated.
    memory: Option<(Hold, u64)>,
}

impl Body {
    /// Translates the body off the async threads, and then frees it. If it names images by path or
    /// address, those are fetched and `read` runs again. The ticket holds the request's memory.
    pub async fn translate<T: Send + 'static>(
        self,
        read: impl Fn(&Fields, &AttachmentReader) -> Result<T> + Send + Sync + 'static,
    ) -> Result<(T, Ticket)> {
        let Self { fields, pool, images, uploads, ticket, memory } = self;
        let model =
            format!("{:.1000}", Fields::new(&fields).raw("model").as_str().unwrap_or_default());
        let work = Arc::new((fields, read, memory));
        let pass = async |reader: AttachmentReader| {
            let work = work.clone();
            blocking(move || work.1(&Fields::new(&work.0), &reader).map(|own| (own, reader)))
                .await?
        };
        let (mut translated, reader) = pass(AttachmentReader::new(uploads)).await?;
        if reader.has_links() {
            drop(translated);
            translated = pass(reader.fetch(&images, &pool, &ticket, &model).await?).await?.0;
        }
        if let Some((fields, _, Some((hold, kept)))) = Arc::into_inner(work) {
            drop(fields);
            ticket.keep(hold, kept);
        }
        Ok((translated, ticket))
    }
}

impl FromRequest<Shared> for Body {
    type Rejection = ApiError;

    async fn from_request(
        request: Request,
        shared: &Shared,
    ) -> std::result::Result<Self, ApiError> {
        let (pool, ticket) = (shared.pool.clone(), Ticket::default());
        let declared = request
            .headers()
            .get(CONTENT_LENGTH)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let is_ollama = ollama::serves(request.uri());
        let mut chunks = request.into_body().into_data_stream();
        let received = receive(&mut chunks, declared, &pool, &ticket).await;
        let (spool, outline, place) = received.inspect_err(|_| discard(chunks))?;

        request_log::name_model(&outline.model().unwrap_or_default());

        let (size, nodes) = (spool.size(), outline.values * BYTES_PER_VALUE);
        let mut memory = None;
        if size + nodes > UNCOUNTED_BYTES {
            let model = outline
                .model()
                .map_err(|cause| invalid(format!("The body is not valid JSON: {cause}.")))?;
            let model = if is_ollama { without_hub_host(&model) } else { &model };
            // No model is unloaded to read what will be refused.
            let ticket =
                if outline.looks_oversized() { ticket.clone().sparing() } else { ticket.clone() };
            let hold = pool
                .reserve_input(&ticket, model, size * COPIES + nodes, outline.longest_image > 0)
                .await?;
            memory = Some((hold, size + nodes));
        }
        drop(place);
        let parse = move || {
            let mut bytes = spool.into_bytes()?;
            surrogates::replace_unpaired(&mut bytes);
            Result::Ok((serde_json::from_slice(&bytes), memory))
        };
        let (parsed, memory) = blocking(parse).await??;
        match parsed.map_err(|error| invalid(format!("The body is not valid JSON: {error}.")))? {
            Value::Object(fields) => Ok(Self {
                fields,
                images: shared.policy.lock().images.clone(),
                uploads: shared.files.clone(),
                pool,
                ticket,
                memory,
            }),
            _ => Err(invalid("The body must be a JSON object.").into()),
        }
    }
}

/// A large body takes a place in the queue as it arrives, which bounds how many are spooled at once.
async fn receive(
    chunks: &mut BodyDataStream,
    declared: Option<u64>,
    pool: &Pool,
    ticket: &Ticket,
) -> Result<(Spool, Outline, Option<Hold>)> {
    let (mut spool, mut outline, mut place) = (Spool::new(pool), Outline::default(), None);
    let deadline = Instant::now() + TIMEOUT;
    while spool.size().max(declared.unwrap_or(0)) <= MAX_BODY_BYTES {
        if spool.size() > UNCOUNTED_BYTES && place.is_none() {
            place = Some(pool.reserve(ticket, 0, "Receiving the request").await?);
        }
        let chunk =
            match timeout_at(deadline.min(Instant::now() + IDLE_TIMEOUT), chunks.next()).await {
                Ok(Some(Ok(chunk))) => chunk,
                Ok(None) => return Ok((spool, outline, place)),
                _ => return Err(invalid("The request's body broke off.")),
            };
        outline.extend(&chunk);
        spool.append(&chunk)?;
    }
    let limit = Bytes(MAX_BODY_BYTES);
    Err(Code::RequestTooLarge.because(format!("The request is larger than the limit of {limit}.")))
}

/// A client that is cut off while it sends never reads the answer.
pub(crate) fn discard(rest: BodyDataStream) {
    tokio::spawn(timeout(IDLE_TIMEOUT, rest.all(|chunk| std::future::ready(chunk.is_ok()))));
}
