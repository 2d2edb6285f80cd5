//! The local HTTP API. Each protocol is a translation to and from the pool's one request type.
//! Unknown fields are ignored; a known one that Perch cannot honour is an error.

mod access;
mod anthropic;
mod args;
mod attachments;
mod audio;
mod benchmarks;
mod blocks;
mod body;
mod common;
mod error;
mod fields;
mod files;
mod form;
mod metrics;
mod models;
mod ollama;
mod openai;
mod replies;
mod request_log;
mod responses;
mod retrieval;
mod server;
mod share;
mod spool;
mod sse;
mod tokenize;
mod tools;

use std::sync::Arc;

use axum::extract::{FromRef, State};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::{Json, Router};
use perch_pool::{CacheStatus, Code, Pool, SHARE_PATH, Status};
use serde_json::{Value, json};

pub use args::ServeArgs;
pub use request_log::RequestRecord;
pub use server::{Server, termination};

/// Replaced whole when the settings change. A request keeps the one that it came under.
#[derive(Default)]
struct Policy {
    access: Arc<access::Access>,
    images: Arc<attachments::ImagePolicy>,
}

#[derive(Clone)]
struct Shared {
    pool: Pool,
    policy: Arc<parking_lot::Mutex<Policy>>,
    request_log: request_log::RequestLog,
    responses: responses::Store,
    files: files::Store,
    /// The API key, while Perch lends its memory. A change ends all loans.
    lending_key: tokio::sync::watch::Sender<Option<String>>,
}

impl FromRef<Shared> for Pool {
    fn from_ref(shared: &Shared) -> Self {
        shared.pool.clone()
    }
}

impl FromRef<Shared> for responses::Store {
    fn from_ref(shared: &Shared) -> Self {
        shared.responses.clone()
    }
}

impl FromRef<Shared> for files::Store {
    fn from_ref(shared: &Shared) -> Self {
        shared.files.clone()
    }
}

fn routes(shared: Shared) -> Router {
    let routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics::scrape))
        .route("/v1/status", get(status))
        .route("/v1/requests", get(request_log::list))
        .route("/v1/trials", post(benchmarks::run))
        .route("/v1/cache", get(caches).delete(clear_caches))
        .route("/v1/models", get(models::list))
        .route(
            "/v1/models/{*path}",
            get(models::read).post(models::switch).patch(models::patch).delete(models::delete),
        )
        .route("/v1/chat/completions", post(openai::chat::create))
        .route("/v1/completions", post(openai::completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::read).delete(responses::delete))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(retrieval::embed))
        .route("/v1/rerank", post(retrieval::rerank))
        .route("/v1/audio/transcriptions", post(audio::transcribe))
        .route("/v1/audio/translations", post(audio::translate))
        .route("/v1/files", get(files::list).post(files::upload))
        .route("/v1/files/{id}", get(files::read).delete(files::delete))
        .route(SHARE_PATH, get(share::upgrade))
        .route("/tokenize", post(tokenize::encode))
        .route("/detokenize", post(tokenize::decode))
        .merge(ollama::routes())
        .fallback(error::no_route)
        .method_not_allowed_fallback(error::wrong_method)
        .with_state(shared.clone());
    access::protect(routes, &shared)
        .layer(from_fn_with_state(shared, request_log::keep))
        .layer(from_fn(ollama::rewrap_errors))
        .layer(from_fn(anthropic::rewrap_errors))
}

async fn health(State(pool): State<Pool>) -> error::ApiResult<Json<Value>> {
    match pool.is_healthy() {
        true => Ok(Json(json!({"status": "ok", "version": env!("CARGO_PKG_VERSION")}))),
        false => Err(Code::DeviceError.because("The engine failed, and is restarting.").into()),
    }
}

async fn status(State(pool): State<Pool>) -> Json<Status> {
    Json(pool.status())
}

async fn caches(State(pool): State<Pool>) -> Json<CacheStatus> {
    Json(pool.cache_status())
}

async fn clear_caches(State(pool): State<Pool>) -> error::ApiResult<Json<CacheStatus>> {
    pool.clear_caches().await?;
    Ok(Json(pool.cache_status()))
}
