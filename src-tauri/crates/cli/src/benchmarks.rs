//! `perch bench`, `perch eval` and `perch doctor`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use perch_benchmarks::{
    AccuracyOptions, Benchmark, MAX_FILE_BYTES, Outcome, Progress, QuestionFile, SpeedOptions,
};
use perch_pool::Home;
use serde_json::json;

use crate::client::Client;
use crate::output::{print, print_json};
use crate::session::with_model;
use crate::{Folders, printable};

#[derive(clap::Args)]
pub struct Target {
    /// A name, part of one, or a model's folder; a repo id that is not on disk is downloaded
    model: String,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folders: Folders,
}

#[derive(clap::Args)]
pub struct BenchArgs {
    #[command(flatten)]
    target: Target,
    /// About how long each prompt is [default: 512]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<u32>,
    /// How long each reply is [default: 64]
    #[arg(long, value_name = "N")]
    reply_tokens: Option<u32>,
    /// Requests in the batch [default: 4]
    #[arg(long, value_name = "N")]
    batch: Option<u32>,
}

#[derive(clap::Args)]
pub struct EvalArgs {
    #[command(flatten)]
    target: Target,
    /// JSONL or CSV, in the form of MMLU or GSM8K; without it, questions are generated
    file: Option<PathBuf>,
    /// Ask only the first N questions of the file, or N generated ones
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Of the generated questions [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// The longest reply [default: by the kind of question]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// Let a reasoning model think first
    #[arg(long)]
    thinking: bool,
}

pub async fn bench(
    home: &Home,
    BenchArgs { target, prompt_tokens, reply_tokens, batch }: BenchArgs,
) -> Result<()> {
    run(home, target, Benchmark::Speed(SpeedOptions { prompt_tokens, reply_tokens, batch })).await
}

pub async fn eval(
    home: &Home,
    EvalArgs { target, file, limit, seed, max_tokens, thinking }: EvalArgs,
) -> Result<()> {
    let file = file.as_deref().map(read_questions).transpose()?;
    run(
        home,
        target,
        Benchmark::Accuracy(AccuracyOptions {
            file,
            limit,
            seed,
            max_tokens,
            thinks: Some(thinking),
        }),
    )
    .await
}

pub async fn doctor(home: &Home, target: Target) -> Result<()> {
    run(home, target, Benchmark::Doctor).await
}

/// A fault in the file is reported before any model is downloaded or loaded.
fn read_questions(path: &Path) -> Result<QuestionFile> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| path.display().to_string())?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    QuestionFile::checked(&name, &bytes)
        .map_err(|failure| anyhow::anyhow!(printable(&failure.message)))
}

async fn run(home: &Home, target: Target, benchmark: Benchmark) -> Result<()> {
    let work = async |client: &Client, model: String| {
        let mut body = json!(benchmark);
        body["model"] = model.into();
        let outcome = follow(client, &body).await?;
        match target.json {
            true => print_json(&serde_json::to_value(&outcome)?)?,
            false => print(outcome.text.trim_end())?,
        }
        ensure!(outcome.report.is_healthy(), "some checks failed");
        Ok(())
    };
    with_model(home, target.model, target.folders, work).await
}

async fn follow(client: &Client, body: &serde_json::Value) -> Result<Outcome> {
    let bar = ProgressBar::new(0)
        .with_style(ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}")?);
    let mut outcome = None;
    let streamed = client.stream(&["v1", "trials"], body, |event| {
        match serde_json::from_value(event["progress"].clone())? {
            Some(Progress { step, done, total }) => {
                bar.set_length(total as u64);
                bar.set_position(done as u64);
                bar.set_message(printable(&step));
            }
            None => outcome = serde_json::from_value(event["outcome"].clone())?,
        }
        Ok(())
    });
    let streamed = streamed.await;
    bar.finish_and_clear();
    streamed?;
    outcome.context("Perch gave no report")
}
