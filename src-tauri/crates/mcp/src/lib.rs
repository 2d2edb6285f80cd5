//! Tools from MCP servers. Only the window uses them: no HTTP route reaches this crate.

use serde_json::{Map, Value};

/// A sentence that names the server and the cause.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

#[derive(Debug, Clone, PartialEq)]
pub struct OfferedTool {
    /// What the model calls it: unique, and at most 64 letters, digits, `_` and `-`.
    pub name: String,
    pub server: String,
    /// Its name on the server.
    pub tool: String,
    pub description: String,
    pub parameters: Value,
}

#[derive(Debug, Clone, Default)]
pub struct Offer {
    /// In an order that does not change, so that prompts stay cached.
    pub tools: Vec<OfferedTool>,
    /// A sentence for each server that is on and could not be used.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Output {
    pub text: String,
    /// Each is a file's bytes.
    pub images: Vec<Vec<u8>>,
    pub is_error: bool,
}

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Servers {}

impl Servers {
    /// Starts the servers that are on, if need be, and lists their tools.
    pub async fn offer(&self) -> Offer {
        Offer::default()
    }

    /// Whether the user lets this tool run without being asked.
    pub fn is_allowed(&self, _server: &str, _tool: &str) -> bool {
        false
    }

    pub async fn allow(&self, server: &str, _tool: &str) -> Result<(), Error> {
        Err(Error(format!("There is no server named {server}.")))
    }

    /// Dropping the future cancels the call.
    pub async fn call(
        &self,
        server: &str,
        _tool: &str,
        _arguments: Map<String, Value>,
    ) -> Result<Output, Error> {
        Err(Error(format!("There is no server named {server}.")))
    }
}
