//! One entry of `mcpServers`. Errors here may be logged, so they name fields and never quote values.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::limits::{MAX_TIMEOUT_SECONDS, excerpt};
use crate::{Error, http};

const MAX_NAME_CHARS: usize = 64;

pub type Pairs = BTreeMap<String, String>;

#[derive(Clone, PartialEq, Serialize)]
pub struct Program {
    pub command: String,
    pub args: Vec<String>,
    pub env: Pairs,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Endpoint {
    pub url: String,
    pub headers: Pairs,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Target {
    Stdio(Program),
    Http(Endpoint),
}

/// A server is restarted when this changes.
#[derive(Clone, PartialEq, Serialize)]
pub struct Launch {
    #[serde(flatten)]
    pub target: Target,
    /// In seconds, for the start and for each call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub launch: Launch,
    pub disabled: bool,
    /// Those that run without approval.
    pub allowed_tools: BTreeSet<String>,
    /// Fields from a later release, kept when the file is saved.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl Target {
    /// Variables and headers do not count, so that a token can be renewed.
    pub fn is_same_server(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stdio(a), Self::Stdio(b)) => {
                (&a.command, &a.args, &a.cwd) == (&b.command, &b.args, &b.cwd)
            }
            (Self::Http(a), Self::Http(b)) => a.url == b.url,
            _ => false,
        }
    }
}

impl Launch {
    pub fn check(&self) -> Result<(), String> {
        if self.timeout.is_some_and(|seconds| !(1..=MAX_TIMEOUT_SECONDS).contains(&seconds)) {
            return Err(format!("needs a timeout of 1 to {MAX_TIMEOUT_SECONDS} seconds"));
        }
        match &self.target {
            Target::Http(endpoint) => http::check(endpoint),
            Target::Stdio(program) if program.command.trim().is_empty() => {
                Err("has no command".into())
            }
            Target::Stdio(program) => {
                let is_bad = |name: &String| name.is_empty() || name.contains(['=', ' ', '\0']);
                if program.env.keys().any(is_bad) {
                    return Err("has a variable whose name is empty, or holds a space or =".into());
                }
                Ok(())
            }
        }
    }
}

impl Config {
    pub fn new(launch: Launch) -> Self {
        Self { launch, disabled: false, allowed_tools: BTreeSet::new(), unknown: Map::new() }
    }

    /// An error continues a sentence that starts with the server's name.
    pub fn read(entry: Value) -> Result<Self, String> {
        let Value::Object(mut fields) = entry else {
            return Err("must be an object with a \"command\" or a \"url\"".into());
        };
        let target = read_target(&mut fields)?;
        let timeout = take(&mut fields, "timeout", "a whole number of seconds")?;
        let launch = Launch { target, timeout };
        launch.check()?;
        Ok(Self {
            launch,
            disabled: take(&mut fields, "disabled", "true or false")?.unwrap_or(false),
            allowed_tools: take(&mut fields, "allowed_tools", "a list")?.unwrap_or_default(),
            unknown: fields,
        })
    }
}

pub fn check_name(name: &str) -> Result<(), Error> {
    if name.trim().is_empty() {
        Err(Error("A server needs a name.".into()))
    } else if name.chars().count() > MAX_NAME_CHARS || name.contains(char::is_control) {
        Err(Error(format!("A server’s name is one line of at most {MAX_NAME_CHARS} characters.")))
    } else {
        Ok(())
    }
}

/// Makes a sentence of a cause such as "has no command".
pub fn about(server: &str, cause: &str) -> Error {
    Error(format!("The MCP server “{server}” {cause}."))
}

fn read_target(fields: &mut Map<String, Value>) -> Result<Target, String> {
    let kind = take::<String>(fields, "type", "text")?;
    let wants_url = match kind.map(|kind| kind.to_lowercase().replace(['-', '_'], "")).as_deref() {
        None => None,
        Some("stdio" | "local") => Some(false),
        Some("http" | "streamablehttp" | "remote") => Some(true),
        Some("sse") => {
            return Err("uses the legacy SSE transport, which Perch does not support. Use its \
                streamable HTTP address, which usually ends in /mcp, with the type \"http\""
                .into());
        }
        Some(_) => return Err("has a \"type\" that is not \"stdio\" or \"http\"".into()),
    };
    match (take(fields, "command", "text")?, take(fields, "url", "text")?, wants_url) {
        (Some(_), Some(_), _) => Err("has both a \"command\" and a \"url\". Keep one".into()),
        (None, None, _) => Err("needs a \"command\" or a \"url\"".into()),
        (Some(_), None, Some(true)) => Err("has the type \"http\" but no \"url\"".into()),
        (None, Some(_), Some(false)) => Err("has the type \"stdio\" but no \"command\"".into()),
        (Some(command), None, _) => Ok(Target::Stdio(Program {
            command,
            args: take::<Vec<Value>>(fields, "args", "a list")?
                .unwrap_or_default()
                .into_iter()
                .map(|arg| to_text(arg).ok_or("has an item in \"args\" that is not text"))
                .collect::<Result<_, _>>()?,
            env: take_pairs(fields, "env")?,
            cwd: take(fields, "cwd", "text")?,
        })),
        (None, Some(url), _) => {
            if !take_pairs(fields, "env")?.is_empty() {
                return Err("has a \"url\" and \"env\", which only a command can read. Send a \
                    token in \"headers\""
                    .into());
            }
            Ok(Target::Http(Endpoint { url, headers: take_pairs(fields, "headers")? }))
        }
    }
}

fn take<T: DeserializeOwned>(
    fields: &mut Map<String, Value>,
    key: &str,
    expected: &str,
) -> Result<Option<T>, String> {
    serde_json::from_value(fields.shift_remove(key).unwrap_or_default())
        .map_err(|_| format!("needs \"{key}\" to be {expected}"))
}

fn take_pairs(fields: &mut Map<String, Value>, key: &str) -> Result<Pairs, String> {
    let pairs = take::<Map<String, Value>>(fields, key, "an object of names and values")?;
    let read = |(name, value): (String, Value)| match to_text(value) {
        Some(text) => Ok((name, text)),
        None => Err(format!("needs \"{}\" in \"{key}\" to be text", excerpt(name))),
    };
    pairs.unwrap_or_default().into_iter().map(read).collect()
}

/// People leave ports and flags unquoted.
fn to_text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
