//! Reads a JSON request body, within a limit and under the memory guard.

use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_LENGTH;
use futures_util::StreamExt;
use perch_pool::{Bytes, Code, Failure, Reservation};
use serde_json::{Map, Value};

use crate::Shared;
use crate::error::{ApiError, invalid};
use crate::fields::Fields;
use crate::images::ImageReader;

const MAX_BODY_BYTES: u64 = 256 << 20;
/// Smaller bodies pass as the process's overhead.
const UNCOUNTED_BYTES: u64 = 256 << 10;
/// The bytes, the parsed strings, and the images decoded from those.
const COPIES: u64 = 3;
/// Parsing gives each JSON value a node of about this size, however short its text.
const BYTES_PER_VALUE: u64 = 160;
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Body {
    fields: Map<String, Value>,
    images: ImageReader,
    _reservations: Vec<Reservation>,
}

impl Body {
    /// Translates the body off the async threads, and then frees it.
    pub async fn translate<T: Send + 'static>(
        self,
        read: impl FnOnce(&Fields, &ImageReader) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        perch_pool::blocking(move || {
            let whole = self;
            read(&Fields::new(&whole.fields), &whole.images)
        })
        .await?
    }
}

impl FromRequest<Shared> for Body {
    type Rejection = ApiError;

    async fn from_request(
        request: Request,
        Shared { pool, policy, .. }: &Shared,
    ) -> Result<Self, ApiError> {
        let declared = request
            .headers()
            .get(CONTENT_LENGTH)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let (mut bytes, mut reservations, mut covered) = (Vec::new(), Vec::new(), UNCOUNTED_BYTES);
        let mut chunks = request.into_body().into_data_stream();
        loop {
            let size = (bytes.len() as u64).max(declared.unwrap_or(0));
            if size > MAX_BODY_BYTES {
                discard(chunks);
                let limit = Bytes(MAX_BODY_BYTES);
                return Err(Code::RequestTooLarge
                    .because(format!("The request is larger than the limit of {limit}."))
                    .into());
            }
            if size > covered {
                // A body of unknown size is reserved for in growing steps.
                let next = declared.unwrap_or(size + size / 2);
                match pool.reserve((next - covered) * COPIES, "Reading the request").await {
                    Ok(reservation) => reservations.push(reservation),
                    Err(refusal) => {
                        discard(chunks);
                        return Err(refusal.into());
                    }
                }
                covered = next;
            }
            match tokio::time::timeout(PATIENCE, chunks.next()).await {
                Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
                Ok(None) => break,
                _ => return Err(invalid("The request's body broke off.").into()),
            }
        }

        let nodes = count_values(&bytes) * BYTES_PER_VALUE;
        if nodes > UNCOUNTED_BYTES {
            reservations.push(pool.reserve(nodes, "Reading the request").await?);
        }
        let parsed = perch_pool::blocking(move || serde_json::from_slice(&bytes)).await?;
        match parsed.map_err(|error| invalid(format!("The body is not valid JSON: {error}.")))? {
            Value::Object(fields) => Ok(Self {
                fields,
                images: ImageReader::new(policy.lock().images.clone(), pool.clone()),
                _reservations: reservations,
            }),
            _ => Err(invalid("The body must be a JSON object.").into()),
        }
    }
}

/// A client that is cut off while it sends never reads the answer.
fn discard(rest: axum::body::BodyDataStream) {
    tokio::spawn(tokio::time::timeout(
        PATIENCE,
        rest.all(|chunk| std::future::ready(chunk.is_ok())),
    ));
}

/// At least as many as there are. Commas inside strings count too, which only errs upwards.
fn count_values(json: &[u8]) -> u64 {
    json.iter().filter(|byte| matches!(byte, b',' | b'[' | b':')).count() as u64
}
