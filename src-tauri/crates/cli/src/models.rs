//! `perch models`.

use anyhow::Result;
use perch_pool::Home;
use serde_json::Value;

use crate::Folders;
use crate::client::Client;
use crate::output::{print, print_json, size, table, text};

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
        && let Ok(running) = client.models().await
    {
        for theirs in &running {
            let is_same =
                |ours: &&mut Value| ours["id"] == theirs["id"] && ours["path"] == theirs["path"];
            for ours in models.iter_mut().filter(is_same) {
                (ours["state"], ours["reason"]) =
                    (theirs["state"].clone(), theirs["reason"].clone());
            }
        }
    }

    if args.json {
        print_json(&models.into())
    } else if models.is_empty() {
        let searched: Vec<_> =
            folders.iter().map(|folder| folder.path.display().to_string()).collect();
        print(&format!(
            "No models in {}.\nGet one with `perch pull {}`.",
            searched.join(", "),
            pool.starters()[0].repo
        ))
    } else {
        let heading = ["MODEL", "KIND", "SIZE", "STATE", "WHY"].map(String::from);
        print(&table([heading].into_iter().chain(models.iter().map(row))))
    }
}

fn row(model: &Value) -> [String; 5] {
    let why = match () {
        _ if model["reason"].is_string() => text(&model["reason"]),
        _ if model["kind"] != model["detected_kind"] => {
            "Treated so by `model_type_override`.".into()
        }
        _ => text(&model["detection"]),
    };
    let [id, kind, state] = ["id", "kind", "state"].map(|field| text(&model[field]));
    [id, kind, size(&model["size_bytes"]), state, why]
}
