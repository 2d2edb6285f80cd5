//! `/tokenize` and `/detokenize`, in vLLM's shapes. Neither loads a model's weights.

use axum::Json;
use axum::extract::State;
use perch_pool::Pool;
use serde_json::{Value, json};

use crate::body::Body;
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
    let (request, text, is_framed) = read.await?;
    let window = pool.model(&request.model).await?.context_window();
    let tokens = match text {
        Some(text) => pool.tokenize(&request.model, text, is_framed).await?,
        None => pool.prompt_tokens(request).await?,
    };
    Ok(Json(json!({"count": tokens.len(), "max_model_len": window, "tokens": tokens})))
}

pub(crate) async fn decode(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let (model, tokens) = body
        .translate(|body, _| {
            Ok((body.get::<String>("model")?.unwrap_or_default(), body.require("tokens")?))
        })
        .await?;
    Ok(Json(json!({"prompt": pool.detokenize(&model, tokens).await?})))
}
