//! The stored servers, and a run for each one that is on.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_settings::{Home, Notify, Store};
use serde::Deserialize;
use serde_json::{Map, Value};
use specta::Type;
use tokio::sync::watch;

use crate::config::{Config, about};
use crate::file::File;
use crate::limits::TOOLS;
use crate::run::{Run, Status};
use crate::tools::assign_names;
use crate::{Error, McpForm, McpServer, Offer, Output, paste};

#[derive(Debug, Clone, Deserialize, Type)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum McpAddition {
    Form { form: McpForm },
    Paste { text: String },
}

#[derive(Debug, Clone, Deserialize, Type)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum McpChange {
    Switch { on: bool },
    Edit { form: McpForm },
    Allow { tool: String, allowed: bool },
    Restart,
    Remove,
}

/// Cheap to clone. The default has no file and no servers.
#[derive(Clone, Default)]
pub struct Servers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    store: Option<Store<File>>,
    runs: Mutex<Runs>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Runs {
    /// A failed run stays here, so that the server is not tried again until it is restarted.
    current: BTreeMap<String, Run>,
    /// Told to stop, and perhaps not ended yet.
    stopping: Vec<Run>,
    is_shut_down: bool,
}

impl Runs {
    fn stop(&mut self, should_stop: impl Fn(&str, &Run) -> bool) {
        self.stopping.retain(|run| !matches!(run.status(), Status::Ended { .. }));
        for (_, run) in self.current.extract_if(.., |name, run| should_stop(name, run)) {
            run.stop();
            self.stopping.push(run);
        }
    }
}

impl Drop for Runs {
    fn drop(&mut self) {
        self.stop(|_, _| true);
    }
}

impl Servers {
    /// Reads `mcp.json`, and starts the servers that are on.
    pub fn open(home: &Home, notify: Notify) -> Self {
        let store = Some(Store::open(home, notify));
        let servers = Self(Arc::new(Shared { store, ..Shared::default() }));
        servers.match_file(None);
        servers
    }

    /// Waits for the servers that are still starting, and lists the tools of all that are on.
    pub async fn offer(&self) -> Offer {
        let mut changes = self.changes();
        let mut statuses = self.statuses();
        while statuses.values().any(|status| matches!(status, Status::Starting)) {
            // It cannot fail: `self` holds the sender.
            changes.changed().await.ok();
            statuses = self.statuses();
        }
        let mut offer = Offer::default();
        for (name, status) in statuses {
            match status {
                Status::Ready(_, tools) if offer.tools.len() + tools.usable.len() > TOOLS => {
                    let cause = format!("is left out: a chat can have at most {TOOLS} tools");
                    offer.problems.push(about(&name, &cause).0);
                }
                Status::Ready(_, tools) => offer.tools.extend(tools.offered(&name)),
                Status::Ended { cause, .. } => offer.problems.push(about(&name, &cause).0),
                Status::Starting => {}
            }
        }
        assign_names(&mut offer.tools);
        offer
    }

    /// Whether the user lets this tool run without being asked.
    pub fn is_allowed(&self, server: &str, tool: &str) -> bool {
        self.file().servers.get(server).is_some_and(|config| config.allowed_tools.contains(tool))
    }

    pub async fn allow(&self, server: &str, tool: &str) -> Result<(), Error> {
        let (servers, name) = (self.clone(), server.to_owned());
        let change = McpChange::Allow { tool: tool.to_owned(), allowed: true };
        let saved = tokio::task::spawn_blocking(move || servers.change(&name, change)).await;
        saved.map_err(|error| about(server, &format!("was not changed: {error}")))?
    }

    /// Dropping the future cancels the call.
    pub async fn call(
        &self,
        server: &str,
        tool: &str,
        arguments: Map<String, Value>,
    ) -> Result<Output, Error> {
        let run = self.0.runs.lock().current.get(server).cloned();
        match run {
            Some(run) => run.call(tool, arguments).await.map_err(|cause| about(server, &cause)),
            None if self.file().servers.contains_key(server) => Err(about(server, "is off")),
            None => Err(missing(server)),
        }
    }

    pub fn list(&self) -> Vec<McpServer> {
        let mut statuses = self.statuses();
        let row = |(name, config): (&String, _)| McpServer::of(name, config, statuses.remove(name));
        self.file().servers.iter().map(row).collect()
    }

    /// Signalled whenever `list` may give something else.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    /// Adds all of them or none.
    pub fn add(&self, addition: McpAddition) -> Result<(), Error> {
        let new = match addition {
            McpAddition::Form { form } => {
                form.read().map(|(name, launch)| vec![(name, Config::new(launch))])?
            }
            McpAddition::Paste { text } => paste::parse(&text)?,
        };
        self.update(None, |servers| {
            let (count, first) = (servers.len(), new.first().map(|(name, _)| name.clone()));
            for (name, config) in new {
                // A whole file is often pasted again, with one more server in it.
                if servers.entry(name.clone()).or_insert(config.clone()).launch != config.launch {
                    return Err(taken(&name));
                }
            }
            match first {
                Some(name) if servers.len() == count => Err(about(&name, "has already been added")),
                _ => Ok(()),
            }
        })
    }

    pub fn change(&self, name: &str, change: McpChange) -> Result<(), Error> {
        let restarted = matches!(change, McpChange::Restart).then_some(name);
        self.update(restarted, |servers| {
            let mut config = servers.remove(name).ok_or_else(|| missing(name))?;
            let mut name = name.to_owned();
            match change {
                McpChange::Remove => return Ok(()),
                McpChange::Restart => config.disabled = false,
                McpChange::Switch { on } => config.disabled = !on,
                McpChange::Allow { tool, allowed: true } => _ = config.allowed_tools.insert(tool),
                McpChange::Allow { tool, allowed: false } => _ = config.allowed_tools.remove(&tool),
                McpChange::Edit { form } => {
                    let (new_name, launch) = form.read()?;
                    if !launch.target.is_same_server(&config.launch.target) {
                        config.allowed_tools.clear();
                    }
                    (name, config.launch) = (new_name, launch);
                }
            }
            servers.insert(name.clone(), config).map_or(Ok(()), |_| Err(taken(&name)))
        })
    }

    /// Stops every server, and waits for their processes to end.
    pub async fn shut_down(&self) {
        let stopping = {
            let mut runs = self.0.runs.lock();
            runs.is_shut_down = true;
            runs.stop(|_, _| true);
            runs.stopping.clone()
        };
        for run in stopping {
            run.ended().await;
        }
    }

    fn file(&self) -> Arc<File> {
        self.0.store.as_ref().map(Store::get).unwrap_or_default()
    }

    fn statuses(&self) -> BTreeMap<String, Status> {
        self.0.runs.lock().current.iter().map(|(name, run)| (name.clone(), run.status())).collect()
    }

    fn update(
        &self,
        restarted: Option<&str>,
        change: impl FnOnce(&mut BTreeMap<String, Config>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let store =
            self.0.store.as_ref().ok_or(Error("MCP servers cannot be saved here.".into()))?;
        let invalid = |Error(message)| perch_settings::Error::Invalid(message);
        let saved = store.update(|file| change(&mut file.servers).map_err(invalid));
        saved.map_err(|error| Error(error.to_string()))?;
        self.match_file(restarted);
        Ok(())
    }

    /// Stops and starts runs until there is one for each server that is on, as it is now stored.
    fn match_file(&self, restarted: Option<&str>) {
        let mut runs = self.0.runs.lock();
        let file = self.file();
        let wanted = |name: &str| file.servers.get(name).filter(|config| !config.disabled);
        runs.stop(|name, run| {
            restarted == Some(name) || wanted(name).is_none_or(|new| new.launch != *run.launch)
        });
        for (name, config) in &file.servers {
            if !config.disabled && !runs.is_shut_down && !runs.current.contains_key(name) {
                let run = Run::start(&config.launch, runs.stopping.clone(), self.0.changes.clone());
                runs.current.insert(name.clone(), run);
            }
        }
        self.0.changes.send_replace(());
    }
}

fn missing(name: &str) -> Error {
    Error(format!("There is no MCP server named “{name}”."))
}

fn taken(name: &str) -> Error {
    Error(format!("There is already a server named “{name}”. Use another name, or edit that one."))
}
