//! `/tokenize` and `/detokenize`, in vLLM's shapes. Neither loads a model's weights.

use axum::Json;
use axum::extract::State;
use perch_pool::Pool;
use serde_json::{Value, json};

use crate::body::Body;
use crate::chat_completions::read_request;
use crate::error::ApiResult;
use crate::fields::Fields;

pub(crate) async fn encode(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let (request, text) = body
        .translate(|fields| {
            let fields = Fields::new(fields);
            Ok((read_request(&fields)?.0, fields.get::<String>("prompt")?))
        })
        .await?;
    let window = pool.model(&request.model).await?.context_window();
    let tokens = match text {
        Some(text) => pool.tokenize(&request.model, text).await?,
        None => pool.prompt_tokens(request).await?,
    };
    Ok(Json(json!({"count": tokens.len(), "max_model_len": window, "tokens": tokens})))
}

pub(crate) async fn decode(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let (model, tokens) = body
        .translate(|fields| {
            let fields = Fields::new(fields);
            Ok((fields.get::<String>("model")?.unwrap_or_default(), fields.require("tokens")?))
        })
        .await?;
    Ok(Json(json!({"prompt": pool.detokenize(&model, tokens).await?})))
}
