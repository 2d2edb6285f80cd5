//! The local HTTP API. Each protocol is a translation to and from the pool's one request type.

mod access;
mod body;
mod chat_completions;
mod error;
mod fields;
mod images;
mod models;
mod server;
mod tokenize;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use perch_pool::{CacheStatus, Pool, Status};
use serde_json::{Value, json};

pub use server::{ServeArgs, Server, termination};

fn routes(pool: Pool) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/v1/status", get(status))
        .route("/v1/cache", get(caches).delete(clear_caches))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*path}", get(models::read).post(models::switch).patch(models::patch))
        .route("/v1/chat/completions", post(chat_completions::create))
        .route("/tokenize", post(tokenize::encode))
        .route("/detokenize", post(tokenize::decode))
        .fallback(error::no_route)
        .method_not_allowed_fallback(error::wrong_method)
        .with_state(pool)
}

async fn health() -> Json<Value> {
    Json(json!({"status": "ok", "version": env!("CARGO_PKG_VERSION")}))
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
