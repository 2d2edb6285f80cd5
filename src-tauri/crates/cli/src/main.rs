//! The `perch` command.

mod benchmarks;
mod chat;
mod client;
mod launch;
mod models;
mod pull;
mod serve;
mod session;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use perch_pool::{CacheSettings, Home, Pool, PoolOptions, ResourceSettings, start_logging};

/// Runs language and vision models on this machine
#[derive(Parser)]
#[command(name = "perch", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the HTTP API
    Serve(serve::Args),
    /// Chat in the terminal
    Chat(chat::Args),
    /// Start a coding agent on a local model
    Launch(launch::Args),
    /// List the models that Perch finds
    Models(models::Args),
    /// Download a model from Hugging Face
    Pull(pull::Args),
    /// Measure a model's speed
    Bench(benchmarks::BenchArgs),
    /// Measure a model's accuracy, on generated questions or on your own
    Eval(benchmarks::EvalArgs),
    /// Check that this machine computes correctly, and print a report
    Doctor(benchmarks::Target),
}

#[derive(Clone, Args)]
struct Folders {
    /// Use only this folder of models; may be repeated
    #[arg(long = "model-dir", value_name = "DIR")]
    model_dirs: Vec<PathBuf>,
}

impl Folders {
    /// For work that runs no model, and so leaves the caches alone.
    async fn open(&self, home: &Home) -> Result<Pool> {
        self.open_with(home, CacheSettings::OFF).await
    }

    async fn open_with(&self, home: &Home, cache: CacheSettings) -> Result<Pool> {
        let resources = ResourceSettings { cache, ..ResourceSettings::default() };
        let options = PoolOptions {
            model_dirs: self.model_dirs.clone(),
            resources,
            ..PoolOptions::default()
        };
        let pool = Pool::open(home.clone(), options).await?;
        pool.notifier().notices().iter().for_each(|notice| eprintln!("warning: {}", notice.text));
        Ok(pool)
    }
}

async fn run(command: Command) -> Result<()> {
    let home = Home::locate()?;
    start_logging(&home, matches!(command, Command::Serve(_)));
    match command {
        Command::Serve(args) => serve::run(home, args).await,
        Command::Chat(args) => chat::run(&home, args).await,
        Command::Launch(args) => launch::run(&home, args).await,
        Command::Models(args) => models::run(&home, args).await,
        Command::Pull(args) => pull::run(&home, args).await,
        Command::Bench(args) => benchmarks::bench(&home, args).await,
        Command::Eval(args) => benchmarks::eval(&home, args).await,
        Command::Doctor(target) => benchmarks::doctor(&home, target).await,
    }
}

fn main() -> Result<ExitCode> {
    perch_benchmarks::self_check_if_asked();
    let command = Cli::parse().command;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(command));
    // A read from the terminal may never return.
    runtime.shutdown_background();
    let reader_left = |error: &anyhow::Error| {
        error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Err(error) if !reader_left(&error) => {
            eprintln!("error: {error:#}");
            Ok(ExitCode::FAILURE)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Text from a model or its files must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "")
}
