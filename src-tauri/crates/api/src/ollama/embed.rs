//! `/api/embed`, and the older `/api/embeddings`, which takes one text.

use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use perch_pool::{EmbedRequest, Pool, RawInput, Result, Retrieved, normalise};
use serde_json::json;

use super::generate::switch;
use super::{model_name, nanoseconds, options};
use crate::body::Body;
use crate::common::{NUMBER_JSON_BYTES, reserve_for_answer};
use crate::error::ApiResult;
use crate::fields::Fields;
use crate::{request_log, retrieval};

pub(super) async fn many(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let since = Instant::now();
    let texts = |body: &Fields| {
        if body.raw("input") == "" { Ok(Vec::new()) } else { body.strings("input") }
    };
    let Retrieved { model, mut results, tokens } = embed(&pool, body, texts).await?;
    // Ollama promises unit vectors on this route, whatever the model's own modules do.
    results.iter_mut().for_each(|vector| normalise(vector));
    let numbers: usize = results.iter().map(Vec::len).sum();
    let _room = reserve_for_answer(&pool, numbers as u64 * NUMBER_JSON_BYTES).await?;
    let duration = nanoseconds(since.elapsed());
    let answer = json!({"model": model, "embeddings": results, "total_duration": duration, "prompt_eval_count": tokens});
    Ok(Json(answer).into_response())
}

pub(super) async fn one(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let texts = |body: &Fields| {
        Ok(body.get::<String>("prompt")?.into_iter().filter(|text| !text.is_empty()).collect())
    };
    let embedded = embed(&pool, body, texts).await?;
    Ok(Json(json!({"embedding": embedded.results.concat()})).into_response())
}

/// With no texts, it loads or unloads the model. The result names it as the client did.
async fn embed(
    pool: &Pool,
    body: Body,
    texts: fn(&Fields) -> Result<Vec<String>>,
) -> Result<Retrieved<Vec<f32>>> {
    let read = body.translate(move |body, _| {
        body.refuse(&["images"])?;
        let request = EmbedRequest {
            model: model_name(body)?,
            inputs: texts(body)?.into_iter().map(RawInput::Text).collect(),
            dimensions: body.get("dimensions")?.filter(|count| *count != 0),
            truncates: true,
        };
        let limits = (body.get("truncate")?, options::context_window(body)?);
        Ok((request, limits, options::keep_alive(body)?, body.get::<String>("model")?))
    });
    let ((mut request, (truncate, window), keep_alive, name), ticket) = read.await?;
    if request.inputs.is_empty() {
        drop(ticket);
        switch(pool, &request.model, keep_alive).await?;
        return Ok(Retrieved { model: name.unwrap_or_default(), results: Vec::new(), tokens: 0 });
    }
    request.truncates = retrieval::truncates(pool, &request.model, truncate).await?.unwrap_or(true);
    let _keep_alive = pool.keep_alive(&request.model, keep_alive).await?;
    let embedded = pool.embed_within(&ticket, request, window).await?;
    request_log::served(&embedded.model, embedded.tokens);
    Ok(Retrieved { model: name.unwrap_or(embedded.model), ..embedded })
}
