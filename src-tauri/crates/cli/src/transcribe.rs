//! `perch transcribe`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use perch_pool::{FileFormat, Home};
use reqwest::multipart::Form;

use crate::Folders;
use crate::client::Client;
use crate::output::{note, print, print_json, text};
use crate::session::with_model;

#[derive(clap::Args)]
pub struct Args {
    /// A speech model: a name, part of one, or its folder; a repo id that is not on disk is downloaded
    model: String,
    /// A recording or a video
    file: PathBuf,
    #[arg(long, default_value = "text", value_parser = ["text", "json", "verbose_json", "srt", "vtt"])]
    format: String,
    /// Such as en or German; without it, the language is detected
    #[arg(long)]
    language: Option<String>,
    /// Write the text in English
    #[arg(long)]
    translate: bool,
    /// Names and terms, spelled as they should be
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    #[command(flatten)]
    folders: Folders,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    // Bad input is reported before any model is downloaded or loaded.
    let name = args.file.display().to_string();
    let format = FileFormat::of(&args.file, &name).context(name.clone())?;
    ensure!(
        matches!(format, FileFormat::Sound | FileFormat::Video),
        "{name} is {}, and has no sound",
        format.described()
    );
    let work = async |client: &Client, model: String| {
        let form = Form::new()
            .text("model", model)
            .text("stream", "true")
            .text("response_format", args.format.clone())
            .text("language", args.language.unwrap_or_default())
            .text("prompt", args.prompt.unwrap_or_default());
        let route = ["v1", "audio", if args.translate { "translations" } else { "transcriptions" }];
        let bar = ProgressBar::new(1000)
            .with_style(ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left")?);
        bar.tick();
        let mut last = serde_json::Value::Null;
        let follow = |event: &serde_json::Value| {
            bar.set_position((1000.0 * event["progress"].as_f64().unwrap_or(1.0)) as u64);
            last = event.clone();
            Ok(())
        };
        let outcome =
            client.stream_form(&route, form.file("file", &args.file).await?, follow).await;
        bar.finish_and_clear();
        outcome?;
        if last["text"] == "" {
            note("No speech was heard.");
        }
        match text(&last["formatted"]) {
            json if args.format.ends_with("json") => print_json(&serde_json::from_str(&json)?),
            lines => lines.strip_suffix('\n').map_or(Ok(()), print),
        }
    };
    with_model(home, args.model, args.folders, work).await
}
