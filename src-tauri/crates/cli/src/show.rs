//! `perch show`.

use std::path::Path;

use anyhow::Result;
use perch_catalog::{generation_defaults, quantization_of};
use perch_pool::Home;
use serde_json::Value;

use crate::client::Client;
use crate::output::{print, print_json, size, table, text};
use crate::session::{Purpose, with_model_for};
use crate::{Folders, config};

#[derive(clap::Args)]
pub struct Args {
    /// A name, part of one, or a model's folder
    model: String,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folders: Folders,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let work = async |client: &Client, name: String| {
        let mut model = client.model(&name).await?;
        let dir = text(&model["path"]);
        model["quantization"] = quantization_of(Path::new(&dir)).into();
        model["defaults"] = generation_defaults(Path::new(&dir)).fields().into();
        // A model whose folder is missing has none to read.
        let settings = client.get(&["v1", "models", &name, "settings"]).await;
        model["settings"] = settings.unwrap_or_default();
        if args.json { print_json(&model) } else { print(&describe(&model)) }
    };
    with_model_for(Purpose::Inspect, home, args.model, args.folders, work).await
}

fn describe(model: &Value) -> String {
    let field = |name: &str| text(&model[name]);
    let tokens = |count: &Value| count.as_u64().map(|n| format!("{n} tokens")).unwrap_or_default();
    let profiles: Vec<_> = model["profiles"].as_array().into_iter().flatten().map(text).collect();
    let stage = |own: &Value| {
        let place = own["peer"].as_str().map_or("here".into(), |peer| format!("on {peer}"));
        format!("{}–{} {place}", own["first_layer"], own["last_layer"])
    };
    let stages: Vec<_> = model["stages"].as_array().into_iter().flatten().map(stage).collect();
    let facts = [
        ("Model", field("id")),
        ("Alias", field("alias")),
        ("Kind", field("kind")),
        ("Detected as", format!("{}. {}", field("detected_kind"), field("detection"))),
        ("Family", field("family")),
        ("Quantization", field("quantization")),
        ("Context window", tokens(&model["context_window"])),
        ("Fits in memory", tokens(&model["fit"]["longest_context"])),
        ("Size on disk", size(&model["size_bytes"])),
        ("Size in memory", size(&model["memory_bytes"])),
        ("Layers", stages.join(", ")),
        ("State", field("state")),
        ("Reason", field("reason")),
        ("Folder", field("path")),
        ("Profiles", profiles.join(", ")),
    ];
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    let mut description = table(known.map(|(label, value)| [label.to_owned(), value]));
    let mut defaults = model["defaults"].as_object().cloned().unwrap_or_default();
    defaults.retain(|key, _| model["settings"][key].is_null());
    for (heading, values) in [("Settings", &model["settings"]), ("Defaults", &defaults.into())] {
        let lines = config::lines(values);
        if !lines.is_empty() {
            description += &format!("\n\n{heading}\n  {}", lines.join("\n  "));
        }
    }
    description
}
