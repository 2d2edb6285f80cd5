//! `mcp.json`, in Perch's home folder.

use std::collections::BTreeMap;

use perch_settings::Format;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::Config;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct File {
    #[serde(rename = "mcpServers")]
    pub servers: BTreeMap<String, Config>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Format for File {
    const FILE: &str = "mcp.json";
    const VERSION: u64 = 1;
    const NAME: &str = "MCP servers";

    /// The words are those of `try_from`.
    fn explain(error: serde_json::Error) -> String {
        error.to_string()
    }
}

/// Serde's own errors quote the value that they refuse, which may be a secret.
impl TryFrom<Map<String, Value>> for File {
    type Error = String;

    fn try_from(mut fields: Map<String, Value>) -> Result<Self, String> {
        let entries = match fields.shift_remove("mcpServers") {
            Some(Value::Object(entries)) => entries,
            Some(_) => return Err("\"mcpServers\" must be an object".into()),
            None => Map::new(),
        };
        let read = |(name, entry): (String, Value)| match Config::read(entry) {
            Ok(config) => Ok((name, config)),
            Err(cause) => Err(format!("“{name}” {cause}")),
        };
        let servers = entries.into_iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self { servers, unknown: fields })
    }
}
