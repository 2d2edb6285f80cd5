//! `/v1/models`. A name may hold a slash, so the action is read from the end of the path.

use axum::Json;
use axum::extract::{Path, State};
use perch_pool::{ModelInfo, Pool};
use serde_json::{Value, json};

use crate::body::Body;
use crate::error::{ApiResult, invalid};

fn entry(model: ModelInfo) -> Value {
    json!({
        "id": model.id,
        "object": "model",
        "created": 0,
        "owned_by": "perch",
        "kind": model.kind,
        "state": model.state,
        "reason": model.reason,
        "alias": model.settings.model_alias,
        "family": model.family,
        "detected_kind": model.detected_kind,
        "detection": model.detection,
        "load_progress": model.load_progress,
        "size_bytes": model.size_bytes,
        "memory_bytes": model.memory_bytes,
        "tower_bytes": model.tower_bytes,
        "context_window": model.context_window(),
    })
}

pub(crate) async fn list(State(pool): State<Pool>) -> Json<Value> {
    Json(json!({"object": "list", "data": pool.models().into_iter().map(entry).collect::<Value>()}))
}

pub(crate) async fn read(
    State(pool): State<Pool>,
    Path(path): Path<String>,
) -> ApiResult<Json<Value>> {
    Ok(Json(match path.strip_suffix("/settings") {
        Some(name) => pool.model_settings(name).await?.fields().into(),
        None => entry(pool.model(&path).await?),
    }))
}

pub(crate) async fn switch(
    State(pool): State<Pool>,
    Path(path): Path<String>,
) -> ApiResult<Json<Value>> {
    let (name, action) = path.rsplit_once('/').unwrap_or_default();
    match action {
        "load" => pool.load(name).await?,
        "unload" => pool.unload(name).await?,
        _ => return Err(invalid("POST to /v1/models/{id}/load or /v1/models/{id}/unload.").into()),
    }
    Ok(Json(entry(pool.model(name).await?)))
}

pub(crate) async fn patch(
    State(pool): State<Pool>,
    Path(path): Path<String>,
    body: Body,
) -> ApiResult<Json<Value>> {
    let name =
        path.strip_suffix("/settings").ok_or_else(|| invalid("PATCH /v1/models/{id}/settings."))?;
    let patch = body.translate(|body, _| Ok(body.map.clone())).await?;
    Ok(Json(pool.patch_model_settings(name, patch).await?.fields().into()))
}
