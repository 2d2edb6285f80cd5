//! Ollama's API, and what its routes share: names, times, errors and streams of JSON lines.

mod embed;
mod generate;
mod models;
mod options;
mod pull;
mod reply;
mod request;

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use axum::extract::Request;
use axum::http::Uri;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use perch_pool::{Failure, Result, without_hub_host};
use serde_json::{Value, json};

use crate::Shared;
use crate::fields::Fields;

/// Clients turn features on by this number, so it is a version of Ollama's and not of Perch's.
const API_VERSION: &str = "0.14.0";
/// Clients that look for a server match on these words.
const GREETING: &str = "Ollama is running";

pub(crate) fn routes() -> Router<Shared> {
    Router::new()
        .route("/", get(GREETING))
        .route("/api/version", get(version))
        .route("/api/chat", post(generate::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::many))
        .route("/api/embeddings", post(embed::one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::loaded))
        .route("/api/show", post(models::show))
        .route("/api/pull", post(pull::pull))
}

pub(crate) fn serves(uri: &Uri) -> bool {
    uri.path().starts_with("/api/")
}

async fn version() -> Json<Value> {
    Json(json!({"version": API_VERSION, "perch_version": env!("CARGO_PKG_VERSION")}))
}

fn envelope(failure: &Failure) -> Value {
    let mut error = json!({"error": failure.message, "code": failure.code});
    if let Some((estimated, limit)) = failure.bytes {
        (error["estimated_bytes"], error["limit_bytes"]) = (estimated.into(), limit.into());
    }
    error
}

/// A layer, so that errors from the key check and the body's reader get Ollama's envelope too.
pub(crate) async fn rewrap_errors(request: Request, next: Next) -> Response {
    let is_ours = serves(request.uri());
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get().filter(|_| is_ours).map(envelope) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = error.to_string().into();
    }
    response
}

/// The name as the pool knows it. Older clients send `name` in place of `model`.
fn model_name(body: &Fields) -> Result<String> {
    let model = body.get::<&str>("model")?.filter(|name| !name.is_empty());
    Ok(without_hub_host(model.or(body.get("name")?).unwrap_or_default()).to_owned())
}

fn streams(body: &Fields) -> Result<bool> {
    Ok(body.get("stream")?.unwrap_or(true))
}

fn json_lines(lines: impl Stream<Item = Value> + Send + 'static) -> Response {
    let lines = lines.map(|line| Ok::<_, Infallible>(format!("{line}\n")));
    ([(CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines)).into_response()
}

/// RFC 3339, always with a fraction: some clients parse one fixed pattern.
fn timestamp(time: SystemTime) -> String {
    format!("{:.6}", Timestamp::try_from(time).unwrap_or_default())
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
