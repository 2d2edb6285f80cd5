//! `/tokenize` and `/detokenize`, in vLLM's shapes. Neither loads a model's weights.

use axum::Json;
use axum::extract::State;
use perch_pool::{ChatRequest, Pool};
use serde_json::{Value, json};

use crate::body::Body;
use crate::common::{NUMBER_JSON_BYTES, reserve_for_answer};
use crate::error::ApiResult;
use crate::openai::read_chat_request;

pub(crate) async fn encode(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let read = body.translate(|body, images| {
        Ok((
            read_chat_request(body, images)?,
            body.get::<String>("prompt")?,
            body.get("add_special_tokens")?.unwrap_or(true),
        ))
    });
    let ((request, text, is_framed), ticket) = read.await?;
    let window = pool.model(&request.model).await?.context_window();
    let tokens = match text {
        Some(text) => pool.tokenize(&ticket, &request.model, text, is_framed).await?,
        None => pool.prompt_tokens(ChatRequest { ticket: ticket.clone(), ..request }).await?,
    };
    drop(ticket);
    let _room = reserve_for_answer(&pool, tokens.len() as u64 * NUMBER_JSON_BYTES).await?;
    Ok(Json(json!({"count": tokens.len(), "max_model_len": window, "tokens": tokens})))
}

pub(crate) async fn decode(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let ((model, tokens), ticket) = body
        .translate(|body, _| {
            Ok((body.get::<String>("model")?.unwrap_or_default(), body.require("tokens")?))
        })
        .await?;
    Ok(Json(json!({"prompt": pool.detokenize(&ticket, &model, tokens).await?})))
}
