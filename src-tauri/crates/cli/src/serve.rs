//! `perch serve`.

use std::io::Write;

use anyhow::Result;
use perch_api::{ServeArgs, Server, termination};
use perch_pool::{Home, Kind, ModelInfo, ModelState, Pool};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServeArgs,
    /// Download a small model first, if there is none
    #[arg(long)]
    starter: bool,
}

pub async fn run(home: Home, args: Args) -> Result<()> {
    let terminated = termination()?;
    let pool = Pool::open(home, args.server.pool_options()).await?;
    let outcome = tokio::select! {
        outcome = serve(&pool, &args) => outcome,
        () = terminated => Ok(()),
    };
    pool.shut_down().await;
    outcome
}

async fn serve(pool: &Pool, args: &Args) -> Result<()> {
    let server = Server::start(pool, &args.server).await?;
    pool.resume();
    let smallest = || {
        pool.models()
            .into_iter()
            .filter(|model| {
                !matches!(model.state, ModelState::Failed | ModelState::Missing)
                    && matches!(model.kind, Kind::Llm | Kind::Vlm)
            })
            .min_by_key(|model| model.memory_bytes)
    };
    if args.starter && smallest().is_none() {
        crate::pull::download(pool, &pool.starters()[0].repo).await?;
    }
    // The server is of use even if nobody reads this.
    drop(writeln!(
        std::io::stdout(),
        "Perch is serving at {}/v1\n{}",
        server.url().unwrap_or_default(),
        suggestion(&server, smallest())
    ));
    std::future::pending().await
}

fn suggestion(server: &Server, model: Option<ModelInfo>) -> String {
    let Some(model) = model else {
        return "There is no model to run yet; get one with `perch pull`.".into();
    };
    let body = json!({"model": model.id, "messages": [{"role": "user", "content": "What is the capital of France?"}]});
    let key = if server.settings().api_key.is_some() {
        " -H \"Authorization: Bearer $PERCH_API_KEY\""
    } else {
        ""
    };
    format!(
        "Try:\n  curl {}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{}'",
        server.url().unwrap_or_default(),
        body.to_string().replace('\'', r"'\''")
    )
}
