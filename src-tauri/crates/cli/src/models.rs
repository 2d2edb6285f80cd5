//! `perch models`.

use std::io::Write;

use anyhow::Result;
use perch_pool::{Bytes, Home};
use serde_json::Value;

use crate::client::Client;
use crate::{Folders, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    folders: Folders,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let pool = args.folders.open(home).await?;
    let mut models: Vec<Value> =
        pool.models().iter().map(serde_json::to_value).collect::<Result<_, _>>()?;
    let folders = pool.catalog().folders();
    pool.shut_down().await;
    // Only the running Perch knows what is loaded.
    if let Some(client) = Client::of_running(home)?
        && let Ok(running) = client.get(&["v1", "models"]).await
    {
        for theirs in running["data"].as_array().into_iter().flatten() {
            let is_same =
                |ours: &&mut Value| ours["id"] == theirs["id"] && ours["path"] == theirs["path"];
            for ours in models.iter_mut().filter(is_same) {
                (ours["state"], ours["reason"]) =
                    (theirs["state"].clone(), theirs["reason"].clone());
            }
        }
    }

    let text = if args.json {
        serde_json::to_string_pretty(&models)?
    } else if models.is_empty() {
        let searched: Vec<_> =
            folders.iter().map(|folder| folder.path.display().to_string()).collect();
        format!(
            "No models in {}.\nGet one with `perch pull {}`.",
            searched.join(", "),
            pool.starters()[0].repo
        )
    } else {
        printable(&table(&models))
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn table(models: &[Value]) -> String {
    let text = |model: &Value, field: &str| model[field].as_str().unwrap_or_default().to_owned();
    let width = models.iter().map(|model| text(model, "id").chars().count()).fold(5, usize::max);
    let row = |[id, kind, size, state, why]: [String; 5]| {
        format!("{id:width$}  {kind:9}  {size:>8}  {state:8}  {why}")
    };
    let rows = models.iter().map(|model| {
        let size = Bytes(model["size_bytes"].as_u64().unwrap_or(0)).to_string();
        let why = match () {
            _ if model["reason"].is_string() => text(model, "reason"),
            _ if model["kind"] != model["detected_kind"] => {
                "Treated so by `model_type_override`.".into()
            }
            _ => text(model, "detection"),
        };
        [text(model, "id"), text(model, "kind"), size, text(model, "state"), why]
    });
    let heading = ["MODEL", "KIND", "SIZE", "STATE", "WHY"].map(String::from);
    [heading].into_iter().chain(rows).map(row).collect::<Vec<_>>().join("\n")
}
