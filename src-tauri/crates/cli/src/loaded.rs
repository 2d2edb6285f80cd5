//! `perch ps`, `load` and `unload`, which concern the running Perch's memory.

use anyhow::{Context, Result};
use perch_pool::Home;
use serde_json::{Value, json};

use crate::client::Client;
use crate::names;
use crate::output::{note, print, print_json, size, spinner, table, text};
use crate::session::whole_name_in;

const NOT_RUNNING: &str = "Perch is not running, so no model is loaded.";

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Args {
    /// A name, or part of one
    model: String,
}

pub async fn list(home: &Home, args: PsArgs) -> Result<()> {
    let Some(client) = Client::of_running(home)? else {
        if !args.json {
            return print(NOT_RUNNING);
        }
        note(NOT_RUNNING);
        return print_json(&json!([]));
    };
    let mut models = Vec::new();
    for entry in names::distinct_models(&client.models().await?).into_iter().filter(|e| is_on(e)) {
        // It may have been removed since it was listed.
        let settings = client.get(&["v1", "models", &text(&entry["id"]), "settings"]).await;
        let (mut model, settings) = (entry.clone(), settings.unwrap_or_default());
        model["is_pinned"] = (settings["is_pinned"] == true).into();
        model["ttl_seconds"] = settings["ttl_seconds"].clone();
        models.push(model);
    }
    if args.json {
        print_json(&models.into())
    } else if models.is_empty() {
        print("No model is loaded.")
    } else {
        let heading = ["MODEL", "KIND", "MEMORY", "CONTEXT", "STATE", "UNTIL"].map(String::from);
        print(&table([heading].into_iter().chain(models.iter().map(row))))
    }
}

fn is_on(entry: &Value) -> bool {
    entry["state"] == "loaded" || entry["state"] == "loading"
}

fn row(model: &Value) -> [String; 6] {
    let [id, kind, context, state] =
        ["id", "kind", "context_window", "state"].map(|field| text(&model[field]));
    let state = match model["load_progress"].as_f64() {
        Some(share) => format!("{state} {:.0}%", share * 100.0),
        None => state,
    };
    let until = match model["ttl_seconds"].as_u64() {
        _ if model["is_pinned"] == true => "unloaded (pinned)".into(),
        Some(seconds) => format!("idle for {seconds} s"),
        None => "its memory is needed".into(),
    };
    [id, kind, size(&model["memory_bytes"]), context, state, until]
}

pub async fn load(home: &Home, args: Args) -> Result<()> {
    let client = Client::of_running(home)?.context(
        "Perch is not running, so nothing would keep the model loaded. Open the app or run \
         `perch serve`, and try again. `perch chat` works without either.",
    )?;
    let id = text(&entry_of(&client, &args.model).await?["id"]);
    let waiting = spinner(&format!("Loading {id}"));
    let loaded = client.post(&["v1", "models", &id, "load"]).await?;
    drop(waiting);
    print(&format!("Loaded {id} ({}).", size(&loaded["memory_bytes"])))
}

pub async fn unload(home: &Home, args: Args) -> Result<()> {
    let Some(client) = Client::of_running(home)? else { return print(NOT_RUNNING) };
    let before = entry_of(&client, &args.model).await?;
    let id = text(&before["id"]);
    unload_from(&client, &id).await?;
    match is_on(&before) || before["state"] == "missing" {
        true => print(&format!("Unloaded {id}.")),
        false => print(&format!("{id} was not loaded.")),
    }
}

pub async fn unload_from(client: &Client, id: &str) -> Result<()> {
    let _waiting = spinner(&format!("Unloading {id}, once its requests have ended"));
    client.post(&["v1", "models", id, "unload"]).await.map(drop)
}

async fn entry_of(client: &Client, model: &str) -> Result<Value> {
    let name = match whole_name_in(client, model).await {
        Some(name) => Some(name),
        None => names::resolve(model, &client.models().await?)?,
    };
    client.model(name.as_deref().unwrap_or(model)).await
}
