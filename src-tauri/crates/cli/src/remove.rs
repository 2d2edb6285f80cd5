//! `perch rm`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use perch_catalog::{move_to_trash, own_files};
use perch_pool::{Home, Pool};

use crate::client::Client;
use crate::names::{self, Match};
use crate::output::{note, print, printable, text};
use crate::session::{candidates, unknown_model};
use crate::{Folders, loaded};

#[derive(clap::Args)]
pub struct Args {
    /// A name, part of one, or a listed model's folder; MODEL:PROFILE deletes only the profile
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,
    /// Do not ask, when only part of the name is given
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    folders: Folders,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let pool = args.folders.open(home).await?;
    let outcome = remove(&pool, &args).await;
    pool.shut_down().await;
    outcome
}

async fn remove(pool: &Pool, args: &Args) -> Result<()> {
    let running = Client::of_running(pool.home())?;
    let listed = candidates(pool, running.as_ref(), &args.folders).await;
    let Some(found) = names::find(&args.model, &listed)? else {
        return Err(unknown_model(pool, running.as_ref(), &args.folders, &args.model).await);
    };
    if !found.is_exact && !args.yes {
        confirm(&args.model, &found.name())?;
    }
    // The running Perch may search other folders, and have another model under this id.
    let has_it = async |client: &Client| {
        client.model(found.id()).await.is_ok_and(|theirs| theirs["path"] == found.entry["path"])
    };
    let running = match running {
        Some(client) if has_it(&client).await => Some(client),
        _ => None,
    };
    if found.profile.is_none() {
        return trash(pool, running.as_ref(), &found).await;
    }
    match running {
        Some(client) => drop(client.delete(&["v1", "models", &found.name()]).await?),
        None => pool.delete_profile(&found.name()).await?,
    }
    print(&format!("Deleted the profile {}.", found.name()))
}

/// Part of a name can match a model that the user did not have in mind.
fn confirm(typed: &str, name: &str) -> Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "{typed:?} is not the whole name of {name}, so nothing was removed. Give the whole name, \
         or add --yes."
    );
    write!(io::stderr(), "Remove {}? [y/N] ", printable(name))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was removed");
    Ok(())
}

/// Its settings stay, in case it is put back.
async fn trash(pool: &Pool, running: Option<&Client>, model: &Match<'_>) -> Result<()> {
    let (id, dir) = (model.id(), text(&model.entry["path"]));
    let dir = Path::new(&dir);
    ensure!(
        dir.exists(),
        "The folder of {id}, {}, is missing. `perch unload` takes it off the list.",
        dir.display()
    );
    let searched: Vec<_> = pool.catalog().folders().into_iter().map(|folder| folder.path).collect();
    let files = own_files(dir, &searched);
    ensure!(!files.is_empty(), "No file in {} is known to belong to {id}.", dir.display());
    if let Some(client) = running {
        loaded::unload_from(client, id).await?;
    }
    move_to_trash(&files).with_context(|| format!("{id} was not moved to the Trash"))?;
    if let Some(client) = running {
        // Asking for it makes Perch scan now, so the next command does not find it listed.
        drop(client.model(id).await);
    }
    print(&format!("Moved {id} to the Trash. Empty the Trash to free the space."))?;
    if dir.exists() {
        note(&format!("{} stays, with any files that are not the model's.", dir.display()));
    }
    Ok(())
}
