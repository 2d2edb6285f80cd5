//! `/v1/models`. A name may hold a slash, so the action is read from the end of the path.

use axum::Json;
use axum::extract::{Path, State};
use perch_pool::{ModelInfo, ModelSettings, ModelState, Pool};
use serde_json::{Value, json};

use crate::body::Body;
use crate::error::{ApiResult, invalid};
use crate::request_log;

/// The protocols' fields for the context window: Perch's, vLLM's and OpenRouter's.
const WINDOW_FIELDS: [&str; 3] = ["context_window", "max_model_len", "context_length"];

fn entry(model: &ModelInfo) -> Value {
    let mut entry = json!({
        "id": model.id,
        "object": "model",
        "created": 0,
        "type": "model",
        "display_name": model.name,
        // Anthropic's value for a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "perch",
        "kind": model.kind,
        "state": model.state,
        "reason": model.reason,
        "alias": model.settings.model_alias,
        "name": model.name,
        "path": model.path,
        "family": model.family,
        "detected_kind": model.detected_kind,
        "detection": model.detection,
        "load_progress": model.load_progress,
        "size_bytes": model.size_bytes,
        "memory_bytes": model.memory_bytes,
        "stages": model.stages,
        "tower_bytes": model.tower_bytes,
        "profiles": model.profiles.keys().collect::<Vec<_>>(),
    });
    set_window(&mut entry, model.context_window());
    entry
}

fn set_window(entry: &mut Value, window: Option<u32>) {
    WINDOW_FIELDS.into_iter().for_each(|name| entry[name] = window.into());
}

/// The model, and then its profiles and its alias, so that a client's picker offers them.
fn entries(model: &ModelInfo) -> Vec<Value> {
    let profile = |(name, settings): (&String, &ModelSettings)| {
        let mut entry = entry(model);
        let window = settings.max_context_window.or(model.settings.max_context_window);
        entry["id"] = format!("{}:{name}", model.id).into();
        entry["display_name"] = format!("{}:{name}", model.name).into();
        set_window(&mut entry, window.into_iter().chain(model.inherited.max_context_window).min());
        (entry["profile_of"], entry["profiles"], entry["alias"]) =
            (json!(model.id), json!([]), Value::Null);
        entry
    };
    let alias =
        model.settings.model_alias.iter().filter(|alias| **alias != model.id).map(|alias| {
            let mut entry = entry(model);
            (entry["id"], entry["display_name"]) = (json!(alias), json!(alias));
            entry["alias_of"] = json!(model.id);
            entry
        });
    [entry(model)].into_iter().chain(model.profiles.iter().map(profile)).chain(alias).collect()
}

async fn detail(pool: &Pool, name: &str) -> ApiResult<Value> {
    let model = pool.model(name).await?;
    let id = pool.catalog().profile(name).map_or(model.id.clone(), |(id, _)| id);
    let mut entry =
        entries(&model).into_iter().find(|entry| entry["id"] == id).unwrap_or(entry(&model));
    entry["fit"] = json!(pool.fits().get(&model.id));
    Ok(entry)
}

pub(crate) async fn list(State(pool): State<Pool>) -> Json<Value> {
    let data: Vec<Value> = pool.models().iter().flat_map(entries).collect();
    let [first, last] = [data.first(), data.last()].map(|entry| entry.map(|entry| &entry["id"]));
    Json(
        json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last}),
    )
}

pub(crate) async fn read(
    State(pool): State<Pool>,
    Path(path): Path<String>,
) -> ApiResult<Json<Value>> {
    request_log::name_model(path.strip_suffix("/settings").unwrap_or(&path));
    Ok(Json(match path.strip_suffix("/settings") {
        Some(name) => pool.model_settings(name).await?.fields().into(),
        None => detail(&pool, &path).await?,
    }))
}

pub(crate) async fn switch(
    State(pool): State<Pool>,
    Path(path): Path<String>,
) -> ApiResult<Json<Value>> {
    let (name, action) = path.rsplit_once('/').unwrap_or_default();
    request_log::name_model(name);
    match action {
        "load" => pool.load(name).await?,
        "unload" => {
            let before = pool.model(name).await?;
            pool.unload(name).await?;
            // Once it is off, a missing model is no longer listed.
            if before.state == ModelState::Missing {
                return Ok(Json(entry(&ModelInfo { state: ModelState::Unloaded, ..before })));
            }
        }
        _ => return Err(invalid("POST to /v1/models/{id}/load or /v1/models/{id}/unload.").into()),
    }
    Ok(Json(detail(&pool, name).await?))
}

pub(crate) async fn patch(
    State(pool): State<Pool>,
    Path(path): Path<String>,
    body: Body,
) -> ApiResult<Json<Value>> {
    let name =
        path.strip_suffix("/settings").ok_or_else(|| invalid("PATCH /v1/models/{id}/settings."))?;
    request_log::name_model(name);
    let (patch, _ticket) = body.translate(|body, _| Ok(body.map.clone())).await?;
    Ok(Json(pool.patch_model_settings(name, patch).await?.fields().into()))
}

pub(crate) async fn delete(
    State(pool): State<Pool>,
    Path(name): Path<String>,
) -> ApiResult<Json<Value>> {
    request_log::name_model(&name);
    pool.delete_profile(&name).await?;
    Ok(Json(json!({"id": name, "object": "model", "deleted": true})))
}
