//! `perch launch`: becomes a coding agent that uses Perch.

mod model;
mod server;

use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Error, Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use perch_api::Server;
use perch_connect::{Agent, Environment, Recipe, Target};
use perch_pool::{Home, Instance, ServerSettings};

use crate::Folders;

#[derive(clap::Args)]
pub struct Args {
    /// The coding agent to start
    #[arg(value_parser = agent_parser())]
    agent: Agent,
    /// The model to use [default: the default model, else the only loaded one, else the only one]
    #[arg(long, short, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// Print the agent's command, with its variables, and start nothing
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    folders: Folders,
    /// Passed on to the agent
    #[arg(last = true, value_name = "ARGS")]
    agent_args: Vec<String>,
}

fn agent_parser() -> impl TypedValueParser<Value = Agent> {
    PossibleValuesParser::new(Agent::ALL.map(Agent::program)).try_map(|name| {
        Agent::ALL.into_iter().find(|agent| agent.program() == name).ok_or("unknown agent")
    })
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let agent = args.agent;
    ensure!(
        args.print || is_installed(agent.program()),
        "{} is not installed: there is no `{}` on PATH. Install it with:\n  {}",
        agent.title(),
        agent.program(),
        agent.install_command()
    );
    let target = match Instance::find(home) {
        Some(running) => {
            if !args.folders.model_dirs.is_empty() {
                eprintln!("warning: Perch is already running, so --model-dir is ignored.");
            }
            model::target(running.url, running.api_key, args.model.as_deref()).await?
        }
        None => without_a_server(home, &args).await?,
    };
    if let Some(warning) = target.warning() {
        eprintln!("warning: {warning}");
    }
    let recipe = recipe(&args, &target)?;
    if args.print {
        return Ok(writeln!(std::io::stdout(), "{}", recipe.to_shell())?);
    }
    Err(become_agent(agent, recipe))
}

fn recipe(args: &Args, target: &Target) -> Result<Recipe> {
    let inherited: Environment = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect();
    let mut recipe = args.agent.recipe(target, &inherited).map_err(Error::msg)?;
    recipe.args.extend_from_slice(&args.agent_args);
    Ok(recipe)
}

/// Checks everything first, so that a mistake leaves no server behind.
async fn without_a_server(home: &Home, args: &Args) -> Result<Target> {
    let pool = args.folders.open(home).await?;
    let ServerSettings { port, api_key, .. } = pool.settings().server.clone();
    let found = async {
        let private = Server::private(&pool).await?;
        let url = private.url().unwrap_or_default();
        model::target(url, private.settings().api_key, args.model.as_deref()).await
    };
    let found = found.await;
    pool.shut_down().await;
    let found = found?;
    recipe(args, &found)?;
    if !args.print {
        let started = server::start(home, &args.folders, port).await?;
        return Ok(Target { url: started.url, api_key: started.api_key, ..found });
    }
    ensure!(
        port != 0,
        "Perch picks its port when it starts (the port is set to 0); start it first"
    );
    eprintln!("Perch is not running. Open the app or run `perch serve` before this command.");
    let api_key = std::env::var("PERCH_API_KEY").ok().filter(|key| !key.is_empty()).or(api_key);
    Ok(Target { url: format!("http://127.0.0.1:{port}"), api_key, ..found })
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .filter_map(|dir| dir.join(program).metadata().ok())
        .any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The agent replaces this process, so the terminal, the signals and the exit code are its own.
fn become_agent(agent: Agent, recipe: Recipe) -> Error {
    let mut command = Command::new(recipe.program);
    for name in recipe.unset {
        command.env_remove(name);
    }
    let error = command.envs(recipe.set).args(recipe.args).exec();
    let advice = match error.kind() {
        // The file is there, so what is missing is its interpreter.
        ErrorKind::NotFound => format!(". Install it again with:\n  {}", agent.install_command()),
        _ => String::new(),
    };
    anyhow!("cannot start `{}`: {error}{advice}", recipe.program)
}
