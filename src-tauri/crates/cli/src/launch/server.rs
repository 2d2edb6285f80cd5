//! Starts a `perch serve` that outlives the agent, because other agents may come to share it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use perch_pool::{Home, Instance};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::{Folders, printable};

const LOCK: &str = "launch.lock";
/// The server's standard error, which must not be written over the agent's screen.
const OUTPUT: &str = "launch.log";

/// `port` is the one in the settings.
pub async fn start(home: &Home, folders: &Folders, port: u16) -> Result<Instance> {
    let create = |name| {
        let path = home.join(name);
        File::create(&path).with_context(|| format!("cannot write {}", path.display()))
    };
    // Two launches at once must not start two servers.
    let lock = create(LOCK)?;
    lock.lock().context("cannot wait for another `perch launch`")?;
    if let Some(running) = Instance::find(home) {
        return Ok(running);
    }

    let mut command = Command::new(std::env::current_exe()?);
    command.arg("serve");
    for dir in &folders.model_dirs {
        command.arg("--model-dir").arg(std::path::absolute(dir)?);
    }
    // The agent is told the address, so any port will do.
    if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_err() {
        command.args(["--port", "0"]);
    }
    // In a process group of its own, it gets none of the terminal's signals.
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(create(OUTPUT)?);
    let mut server = command.spawn().context("cannot start `perch serve`")?;

    // It prints once it has announced itself. Polling for that could hold the lock that it needs.
    let stdout = server.stdout.take().context("`perch serve` has no output")?;
    if BufReader::new(stdout).lines().next_line().await?.is_none() {
        let status = server.wait().await?;
        let output = fs::read_to_string(home.join(OUTPUT)).unwrap_or_default();
        let cause = output.lines().last().map(|line| line.trim_start_matches("error: "));
        bail!("Perch did not start: {}", cause.map_or(status.to_string(), printable));
    }
    let Some(instance) = Instance::find(home) else {
        server.kill().await?;
        bail!("Perch could not save its address in {}", home.dir().display());
    };
    eprintln!(
        "Started Perch at {}. It keeps running after the agent ends; stop it with `kill {}`.",
        instance.url,
        server.id().unwrap_or_default()
    );
    Ok(instance)
}
