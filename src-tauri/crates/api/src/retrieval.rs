//! `/v1/embeddings` in OpenAI's shape, and `/v1/rerank` in Cohere's and Jina's.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use perch_pool::{EmbedRequest, Pool, RerankRequest, Result};
use serde_json::{Value, json};

use crate::blocks::random_id;
use crate::body::Body;
use crate::common::{NUMBER_JSON_BYTES, reserve_for_answer};
use crate::error::ApiResult;
use crate::request_log;

const BASE64_NUMBER_BYTES: u64 = 24;

/// The request's own `truncate`, or else its profile's or its model's.
pub(crate) async fn truncates(pool: &Pool, model: &str, own: Option<bool>) -> Result<Option<bool>> {
    Ok(own.or(pool.settings_in_force(model).await?.truncate))
}

pub(crate) async fn embed(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let read = body.translate(|body, _| {
        let is_base64 = match body.get("encoding_format")?.unwrap_or("float") {
            "float" => false,
            "base64" => true,
            _ => return Err(body.invalid("encoding_format", "must be float or base64")),
        };
        let (model, inputs) = (body.get("model")?.unwrap_or_default(), body.inputs("input")?);
        let request =
            EmbedRequest { model, inputs, dimensions: body.get("dimensions")?, truncates: false };
        Ok((request, body.get("truncate")?, is_base64))
    });
    let ((mut request, truncate, is_base64), ticket) = read.await?;
    request.truncates = truncates(&pool, &request.model, truncate).await?.unwrap_or(false);
    let embedded = pool.embed(&ticket, request).await?;
    request_log::served(&embedded.model, embedded.tokens);
    drop(ticket);
    let numbers: usize = embedded.results.iter().map(Vec::len).sum();
    let bytes_each = if is_base64 { BASE64_NUMBER_BYTES } else { NUMBER_JSON_BYTES };
    let _room = reserve_for_answer(&pool, numbers as u64 * bytes_each).await?;
    let data = embedded.results.into_iter().enumerate().map(|(index, vector)| {
        let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        json!({"object": "embedding", "index": index, "embedding": if is_base64 { json!(STANDARD.encode(bytes())) } else { json!(vector) }})
    });
    let usage = json!({"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens});
    let mut answer =
        json!({"object": "list", "model": embedded.model, "data": null, "usage": usage});
    answer["data"] = data.collect();
    Ok(Json(answer).into_response())
}

pub(crate) async fn rerank(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let read = body.translate(|body, _| {
        body.refuse(&["max_tokens_per_doc", "rank_fields"])?;
        let text = |document: &Value| {
            let only_text = document.get("text").filter(|_| document.get("image").is_none());
            only_text.unwrap_or(document).as_str().map(str::to_owned)
        };
        let documents = body
            .raw("documents")
            .as_array()
            .and_then(|documents| documents.iter().map(text).collect::<Option<Vec<_>>>());
        let documents = documents.ok_or_else(|| {
            body.invalid("documents", "must be a list of strings, or of objects with a `text`")
        })?;
        let returned = body.get("return_documents")?.unwrap_or(true).then(|| documents.clone());
        let (model, query) = (body.get("model")?.unwrap_or_default(), body.require("query")?);
        let request = RerankRequest {
            model,
            query,
            documents,
            instruction: body.get("instruction")?,
            truncates: false,
        };
        Ok((
            request,
            body.get("truncate")?,
            returned,
            body.get::<std::num::NonZero<usize>>("top_n")?,
        ))
    });
    let ((mut request, truncate, returned, top_n), ticket) = read.await?;
    request.truncates = truncates(&pool, &request.model, truncate).await?.unwrap_or(false);
    let scored = pool.rerank(&ticket, request).await?;
    request_log::served(&scored.model, scored.tokens);
    let mut ranked: Vec<(usize, f32)> = scored.results.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results =
        ranked.into_iter().take(top_n.map_or(usize::MAX, usize::from)).map(|(index, score)| {
            let mut result = json!({"index": index, "relevance_score": score});
            if let Some(documents) = &returned {
                result["document"] = json!({"text": documents[index]});
            }
            result
        });
    let (id, usage) = (format!("rerank-{}", random_id()), json!({"total_tokens": scored.tokens}));
    Ok(Json(
        json!({"id": id, "model": scored.model, "results": results.collect::<Value>(), "usage": usage}),
    ))
}
