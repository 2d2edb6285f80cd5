//! Asks a Perch about the model that an agent is to use.

use anyhow::{Result, anyhow, ensure};
use perch_connect::{Candidate, Target, choose};
use serde_json::Value;

use crate::client::Client;
use crate::{names, printable};

pub async fn target(url: String, api_key: Option<String>, name: Option<&str>) -> Result<Target> {
    let client = Client::new(&url, api_key.clone())?;
    let listed = client.get(&["v1", "models"]).await?;
    let entries = listed["data"].as_array().map_or(&[][..], Vec::as_slice);
    let name = match name {
        // Perch answers an unknown name with the nearest ones.
        Some(name) => names::resolve(name, entries)?.unwrap_or_else(|| name.to_owned()),
        None => unnamed(&client, entries).await?,
    };
    let model = client.get(&["v1", "models", &name]).await?;
    let text = |field: &str| model[field].as_str().unwrap_or_default();
    let shown = printable(text("id"));
    ensure!(
        can_chat(&model),
        "{shown} cannot chat (its kind is {}); name an LLM or a VLM",
        text("kind")
    );
    ensure!(is_usable(&model), "{shown} cannot be loaded: {}", printable(text("reason")));
    let window = model["context_window"].as_u64();
    if let Some((fits, window)) = model["fit"]["longest_context"].as_u64().zip(window)
        && fits < window
    {
        eprintln!(
            "warning: there is memory for about {fits} of this model's {window} tokens of context. \
             Set its `max_context_window` below that, and the agent will compact in time."
        );
    }
    Ok(Target {
        url,
        api_key,
        model: text("id").into(),
        context_window: window.and_then(|window| window.try_into().ok()),
        sees_images: model["kind"] == "vlm",
    })
}

async fn unnamed(client: &Client, entries: &[Value]) -> Result<String> {
    let mut candidates = Vec::new();
    for model in names::distinct_models(entries) {
        if !can_chat(model) || model["state"] == "missing" {
            continue;
        }
        let id = model["id"].as_str().unwrap_or_default();
        let settings = client.get(&["v1", "models", id, "settings"]).await.unwrap_or_default();
        let is_default = settings["is_default"] == true;
        // A default that is broken is reported, rather than passed over.
        if is_default || is_usable(model) {
            let is_loaded = model["state"] == "loaded" || model["state"] == "loading";
            candidates.push(Candidate { id: id.into(), is_default, is_loaded });
        }
    }
    choose(&candidates).map(Into::into).map_err(|message| anyhow!(printable(&message)))
}

fn can_chat(model: &Value) -> bool {
    model["kind"] == "llm" || model["kind"] == "vlm"
}

fn is_usable(model: &Value) -> bool {
    model["state"] != "failed" && model["state"] != "missing"
}
