//! `perch config`.

mod assignments;

use anyhow::Result;
use perch_pool::{Home, ModelSettings};
use serde_json::Value;

use crate::Folders;
use crate::client::Client;
use crate::output::{note, print, print_json};
use crate::session::{Purpose, with_model_for};

#[derive(clap::Args)]
#[command(after_help = format!("The settings are {}.", setting_names().join(", ")))]
pub struct Args {
    /// A name, or part of one; MODEL:PROFILE is a profile, which is created when it is first set
    model: String,
    /// Such as temperature=0.7; KEY= or KEY=null clears a setting
    #[arg(value_name = "KEY=VALUE")]
    assignments: Vec<String>,
    /// Print every setting as a JSON object, with null for those that are not set
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folders: Folders,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let patch = assignments::parse(&args.assignments)?;
    let work = async |client: &Client, name: String| {
        let path = ["v1", "models", &name, "settings"];
        let settings = match patch.is_empty() {
            true => client.get(&path).await?,
            false => client.patch(&path, &patch.into()).await?,
        };
        match lines(&settings) {
            _ if args.json => print_json(&settings)?,
            lines if lines.is_empty() => {
                note(&format!("Nothing is set for {name}. `perch config --help` lists the keys."))
            }
            lines => print(&lines.join("\n"))?,
        }
        Ok(())
    };
    with_model_for(Purpose::Inspect, home, args.model, args.folders, work).await
}

fn setting_names() -> Vec<String> {
    ModelSettings::default().fields().into_iter().map(|(name, _)| name).collect()
}

/// `key=value` for each setting that is set. Text of several lines is written as a JSON string.
pub fn lines(settings: &Value) -> Vec<String> {
    let line = |(key, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::String(text) if !text.contains(char::is_control) => Some(format!("{key}={text}")),
        value => Some(format!("{key}={value}")),
    };
    settings.as_object().into_iter().flatten().filter_map(line).collect()
}
