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
    model: String,
    mut folders: Folders,
    work: impl AsyncFnOnce(&Client, String) -> Result<()>,
) -> Result<()> {
    let is_folder = model.contains('/') && Path::new(&model).join("config.json").exists();
    let dir = is_folder.then(|| std::fs::canonicalize(&model)).transpose()?;
    let running = match &dir {
        Some(dir) => running_with_folder(home, dir).await?,
        None => running_with_model(home, &model).await?.map(|client| (client, model.clone())),
    };
    if let Some((client, name)) = running {
        return work(&client, name).await;
    }
    folders.model_dirs = dir.clone().map_or(folders.model_dirs, |dir| vec![dir]);
    let (terminated, pool) =
        (termination()?, folders.open_with(home, CacheSettings::default()).await?);
    let in_folder =
        pool.models().into_iter().find(|own| Some(Path::new(&own.path)) == dir.as_deref());
    let model = in_folder.map_or(model, |own| own.id);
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

/// With the id that it has there.
async fn running_with_folder(home: &Home, dir: &Path) -> Result<Option<(Client, String)>> {
    let Some(client) = Client::of_running(home)? else { return Ok(None) };
    let listed = client.get(&["v1", "models"]).await.unwrap_or_default();
    let is_there = |path: &str| std::fs::canonicalize(path).is_ok_and(|path| path == dir);
    let mut models = listed["data"].as_array().into_iter().flatten();
    let model = models.find(|model| model["path"].as_str().is_some_and(is_there));
    Ok(model.and_then(|model| Some((client, model["id"].as_str()?.to_owned()))))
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
            if let Some(client) = running_with_model(pool.home(), &model).await? {
                return work(&client, model).await;
            }
        }
        known => drop(known?),
    }
    let server = Server::private(pool).await?;
    work(&Client::new(&server.url().unwrap_or_default(), server.settings().api_key)?, model).await
}
