//! `/api/chat` and `/api/generate`. With nothing to answer, they load or unload the model.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_pool::{ChatRequest, KeepAlive, Pool, Result};

use super::reply::{Shape, Writer};
use super::{json_lines, options, request, streams};
use crate::body::Body;
use crate::error::ApiResult;
use crate::openai::reserve_for_logprobs;
use crate::request_log;

pub(super) async fn chat(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    answer(&pool, body, Shape::Chat).await
}

pub(super) async fn generate(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    answer(&pool, body, Shape::Generate).await
}

async fn answer(pool: &Pool, body: Body, shape: Shape) -> ApiResult<Response> {
    let read = body.translate(move |body, images| {
        let writer = Writer::new(shape, body.get("model")?.unwrap_or_default());
        let request = match shape {
            Shape::Chat => request::chat(body, images)?,
            Shape::Generate => request::generate(body, images)?,
        };
        Ok((request, writer, options::keep_alive(body)?, streams(body)?))
    });
    let ((request, mut writer, keep_alive, streams), ticket) = read.await?;
    if is_empty(&request) {
        drop(ticket);
        let reason = switch(pool, &request.model, keep_alive).await?;
        return Ok(json_line(writer.switched(reason), streams));
    }
    let keep_alive = pool.keep_alive(&request.model, keep_alive).await?;
    let reply = request_log::chat(pool, request, ticket).await?;
    drop(keep_alive);
    writer.name_if_unnamed(&reply.model);
    if streams {
        return Ok(json_lines(
            reply.into_stream().flat_map(move |event| stream::iter(writer.lines(event))),
        ));
    }
    let (deltas, logprobs, summary) = reply.whole().await?;
    let _room = reserve_for_logprobs(pool, &logprobs).await?;
    Ok(Json(writer.whole(deltas, &logprobs, &summary)).into_response())
}

fn is_empty(request: &ChatRequest) -> bool {
    request.conversation.messages.is_empty() && request.raw_prompt.is_none()
}

fn json_line(line: serde_json::Value, streams: bool) -> Response {
    if streams { json_lines(stream::iter([line])) } else { Json(line).into_response() }
}

/// Loads the model, or unloads it for a `keep_alive` of 0. Gives the `done_reason`.
pub(super) async fn switch(
    pool: &Pool,
    model: &str,
    keep_alive: Option<KeepAlive>,
) -> Result<&'static str> {
    if keep_alive == Some(KeepAlive::For(Duration::ZERO)) {
        return pool.unload(model).await.map(|()| "unload");
    }
    // The keep-alive of an unknown name must not fall back to the default model.
    pool.model(model).await?;
    let _keep_alive = pool.keep_alive(model, keep_alive).await?;
    pool.load(model).await.map(|()| "load")
}
