//! The `perch` command.

mod benchmarks;
mod chat;
mod client;
mod config;
mod launch;
mod loaded;
mod logs;
mod models;
mod names;
mod output;
mod pull;
mod remove;
mod serve;
mod session;
mod show;
mod transcribe;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use perch_pool::{CacheSettings, Home, Pool, PoolOptions, ResourceSettings, start_logging};

use crate::output::{note, printable};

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
    /// Write down what is said in a recording or a video
    Transcribe(transcribe::Args),
    /// Start a coding agent on a local model
    Launch(launch::Args),
    /// List the models that Perch finds
    #[command(visible_alias = "list")]
    Models(models::Args),
    /// List the models that are loaded
    Ps(loaded::PsArgs),
    /// Load a model in the running Perch
    Load(loaded::Args),
    /// Unload a model, and free its memory
    Unload(loaded::Args),
    /// Describe a model
    Show(show::Args),
    /// Print or change a model's settings
    Config(config::Args),
    /// Download a model from Hugging Face
    Pull(pull::Args),
    /// Move a model to the Trash, or delete a profile
    Rm(remove::Args),
    /// Measure a model's speed
    Bench(benchmarks::BenchArgs),
    /// Measure a model's accuracy, on generated questions or on your own
    Eval(benchmarks::EvalArgs),
    /// Check that this machine computes correctly, and print a report
    Doctor(benchmarks::Target),
    /// Print the end of the log
    Logs(logs::Args),
    /// Print a shell's script for tab completion
    Completions { shell: Shell },
}

#[derive(Clone, Args)]
struct Folders {
    /// Use only this folder of models; may be repeated
    #[arg(long = "model-dir", value_name = "DIR")]
    model_dirs: Vec<PathBuf>,
}

impl Folders {
    /// With none named, those that the running Perch was started with.
    async fn or_running(&self, home: &Home) -> Result<Self> {
        let running = client::Client::of_running(home)?.filter(|_| self.model_dirs.is_empty());
        let Some(client) = running else { return Ok(self.clone()) };
        let mut status = client.get(&["v1", "status"]).await.unwrap_or_default();
        let theirs: Vec<PathBuf> =
            serde_json::from_value(status["model_dirs"].take()).unwrap_or_default();
        Ok(Self { model_dirs: theirs.into_iter().filter(|dir| dir.is_dir()).collect() })
    }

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
        for notice in pool.notifier().notices() {
            note(&format!("warning: {}", notice.text));
        }
        Ok(pool)
    }
}

async fn run(command: Command) -> Result<()> {
    let home = Home::locate()?;
    start_logging(&home, matches!(command, Command::Serve(_)));
    match command {
        Command::Serve(args) => serve::run(home, args).await,
        Command::Chat(args) => chat::run(&home, args).await,
        Command::Transcribe(args) => transcribe::run(&home, args).await,
        Command::Launch(args) => launch::run(&home, args).await,
        Command::Models(args) => models::run(&home, args).await,
        Command::Ps(args) => loaded::list(&home, args).await,
        Command::Load(args) => loaded::load(&home, args).await,
        Command::Unload(args) => loaded::unload(&home, args).await,
        Command::Show(args) => show::run(&home, args).await,
        Command::Config(args) => config::run(&home, args).await,
        Command::Pull(args) => pull::run(&home, args).await,
        Command::Rm(args) => remove::run(&home, args).await,
        Command::Bench(args) => benchmarks::bench(&home, args).await,
        Command::Eval(args) => benchmarks::eval(&home, args).await,
        Command::Doctor(target) => benchmarks::doctor(&home, target).await,
        Command::Logs(args) => logs::run(&home, args).await,
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // `generate` panics if a write fails, as it does when a pipe's reader leaves.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "perch", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

#[global_allocator]
static ALLOCATOR: perch_pool::CappedAllocator = perch_pool::CappedAllocator;

fn main() -> Result<ExitCode> {
    perch_pool::serve_reader_if_asked();
    perch_benchmarks::self_check_if_asked();
    let command = Cli::parse_from(chat::repeat_image_flag(std::env::args_os())).command;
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
            note(&format!("error: {error:#}"));
            Ok(ExitCode::FAILURE)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
