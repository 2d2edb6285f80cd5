//! `perch launch`.

use anyhow::{Result, bail};
use perch_pool::Home;

#[derive(clap::Args)]
pub struct Args {
    agent: String,
}

pub async fn run(_: &Home, args: Args) -> Result<()> {
    bail!("there is no recipe for {}", args.agent)
}
