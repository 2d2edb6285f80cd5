//! `/api/tags`, `/api/ps` and `/api/show`.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use perch_pool::{Kind, LATEST_TAG, ModelFacts, ModelInfo, ModelSettings, ModelState, Pool};
use serde_json::{Value, json};

use super::{model_name, timestamp};
use crate::body::Body;
use crate::error::ApiResult;

/// Ollama has no word for "never", and gives a date this far off.
const FOREVER: Duration = Duration::from_nanos(i64::MAX as u64);
/// A chat template that has one of these belongs to a model that reasons.
const THINKING_SIGNS: [&str; 4] = ["<think>", "[THINK]", "<|channel>", "<|channel|>"];

/// Clients add `:latest` to a name with no tag, and then look for it in the list.
fn tagged(name: &str, model: &ModelInfo) -> String {
    let is_taken = model.profiles.contains_key(&LATEST_TAG[1..]);
    format!("{name}{}", if is_taken || name.contains(':') { "" } else { LATEST_TAG })
}

fn parameter_size(count: u64) -> String {
    match count as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    }
}

fn details(model: &ModelInfo, facts: &ModelFacts) -> Value {
    json!({
        "parent_model": "",
        "format": "safetensors",
        "family": model.family,
        "families": [model.family],
        "parameter_size": facts.parameters.map(parameter_size).unwrap_or_default(),
        "quantization_level": facts.weight_type.as_deref().unwrap_or_default(),
    })
}

fn entry(name: &str, model: &ModelInfo, facts: &ModelFacts) -> Value {
    json!({
        "name": name,
        "model": name,
        "modified_at": timestamp(facts.modified),
        "size": model.size_bytes,
        "digest": blake3::Hash::from(facts.digest).to_string(),
        "details": details(model, facts),
    })
}

/// Each model, alias and profile. Rerankers are left out, since no route here can use one.
pub(super) async fn tags(State(pool): State<Pool>) -> Json<Value> {
    let mut entries = Vec::new();
    for model in pool.models() {
        if matches!(model.kind, Kind::Reranker | Kind::Speech) || model.state == ModelState::Missing
        {
            continue;
        }
        // Its folder may have gone since the list was made.
        let Ok(facts) = pool.facts(&model.id).await else { continue };
        let alias = model.settings.model_alias.iter().filter(|alias| **alias != model.id);
        let names = [&model.id].into_iter().chain(alias).map(|name| tagged(name, &model));
        let profiles = model.profiles.keys().map(|profile| format!("{}:{profile}", model.id));
        entries.extend(names.chain(profiles).map(|name| entry(&name, &model, &facts)));
    }
    Json(json!({"models": entries}))
}

pub(super) async fn loaded(State(pool): State<Pool>) -> Json<Value> {
    let (mut entries, is_on_gpu) = (Vec::new(), json!(pool.status().device) == "metal");
    for model in pool.models().into_iter().filter(|model| model.state == ModelState::Loaded) {
        let Ok(facts) = pool.facts(&model.id).await else { continue };
        let time_left = pool.time_left(&model.id).map_or(FOREVER, |left| left.min(FOREVER));
        let mut entry = entry(&tagged(&model.id, &model), &model, &facts);
        entry["size"] = model.memory_bytes.into();
        entry["size_vram"] = if is_on_gpu { model.memory_bytes } else { 0 }.into();
        entry["expires_at"] = timestamp(SystemTime::now() + time_left).into();
        entry["context_length"] = model.context_window().into();
        entries.push(entry);
    }
    Json(json!({"models": entries}))
}

pub(super) async fn show(State(pool): State<Pool>, body: Body) -> ApiResult<Json<Value>> {
    let (name, _) = body.translate(|body, _| model_name(body)).await?;
    let (model, facts) = (pool.model(&name).await?, pool.facts(&name).await?);
    let (mut settings, template) =
        (pool.settings_in_force(&name).await?, pool.chat_template(&name).await?);
    settings.max_context_window =
        settings.max_context_window.into_iter().chain(model.inherited.max_context_window).min();
    let family = &model.family;
    let mut info = json!({
        "general.architecture": family,
        "general.basename": model.name,
        "general.parameter_count": facts.parameters,
        format!("{family}.context_length"): settings.max_context_window,
        format!("{family}.embedding_length"): facts.hidden_size,
        format!("{family}.block_count"): facts.layers,
    });
    info.as_object_mut().into_iter().for_each(|info| info.retain(|_, value| !value.is_null()));
    Ok(Json(json!({
        "modelfile": "",
        "parameters": parameters(&settings),
        "system": settings.system_prompt.unwrap_or_default(),
        "capabilities": capabilities(model.kind, template.as_deref()),
        "template": template.unwrap_or_default(),
        "details": details(&model, &facts),
        "model_info": info,
        "modified_at": timestamp(facts.modified),
    })))
}

/// Any model with a chat template can call tools: if the template has no place for them, they are
/// offered as text.
fn capabilities(kind: Kind, template: Option<&str>) -> Vec<&'static str> {
    let writes = matches!(kind, Kind::Llm | Kind::Vlm);
    let reasons = |source: &str| THINKING_SIGNS.iter().any(|sign| source.contains(sign));
    let all = [
        ("completion", writes),
        ("vision", kind == Kind::Vlm),
        ("tools", writes && template.is_some()),
        ("thinking", writes && template.is_some_and(reasons)),
        ("embedding", kind == Kind::Embedding),
    ];
    all.into_iter().filter_map(|(name, holds)| holds.then_some(name)).collect()
}

/// A line for each option, as in a Modelfile.
fn parameters(settings: &ModelSettings) -> String {
    let all = [
        ("num_ctx", settings.max_context_window.map(f64::from)),
        ("num_predict", settings.max_tokens.map(f64::from)),
        ("temperature", settings.temperature),
        ("top_k", settings.top_k.map(f64::from)),
        ("top_p", settings.top_p),
        ("min_p", settings.min_p),
        ("repeat_penalty", settings.repetition_penalty),
        ("presence_penalty", settings.presence_penalty),
    ];
    let lines = all.into_iter().filter_map(|(name, value)| Some(format!("{name:<30} {}", value?)));
    lines.collect::<Vec<_>>().join("\n")
}
