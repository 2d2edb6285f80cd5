//! Finds a Perch that has a model: the running one, or else one in this process.

use std::path::Path;

use anyhow::{Result, anyhow};
use perch_api::{Server, termination};
use perch_pool::{CacheSettings, Code, Home, Pool};

use crate::Folders;
use crate::client::Client;

/// `model` is a name, a model's folder or a repo id to download. `work` gets the name to use.
pub async fn with_model(
    home: &Home,
    mut model: String,
    mut folders: Folders,
    work: impl AsyncFnOnce(&Client, String) -> Result<()>,
) -> Result<()> {
    if model.contains('/') && Path::new(&model).join("config.json").exists() {
        let dir = std::fs::canonicalize(&model)?;
        model = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        folders.model_dirs = vec![dir];
    }
    if let Some(client) = running_with_model(home, &model).await? {
        return work(&client, model).await;
    }
    let (terminated, pool) =
        (termination()?, folders.open_with(home, CacheSettings::default()).await?);
    let outcome = tokio::select! {
        outcome = run_here(&pool, model, work) => outcome,
        () = terminated => Err(anyhow!("interrupted")),
    };
    pool.shut_down().await;
    outcome
}

async fn running_with_model(home: &Home, model: &str) -> Result<Option<Client>> {
    let Some(client) = Client::of_running(home)? else { return Ok(None) };
    Ok(client.get(&["v1", "models", model]).await.is_ok().then_some(client))
}

async fn run_here(
    pool: &Pool,
    mut model: String,
    work: impl AsyncFnOnce(&Client, String) -> Result<()>,
) -> Result<()> {
    let names_profile = model.rsplit('/').next().is_some_and(|name| name.contains(':'));
    match pool.model(&model).await {
        Err(failure)
            if failure.code == Code::ModelNotFound && model.contains('/') && !names_profile =>
        {
            model = crate::pull::download(pool, &model).await?;
        }
        known => drop(known?),
    }
    if let Some(client) = running_with_model(pool.home(), &model).await? {
        return work(&client, model).await;
    }
    let server = Server::private(pool).await?;
    work(&Client::new(&server.url().unwrap_or_default(), server.settings().api_key)?, model).await
}
