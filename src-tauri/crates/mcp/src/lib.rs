//! Tools from MCP servers. Only the window uses them: no HTTP route reaches this crate.

mod config;
mod file;
mod flood;
mod form;
mod http;
mod limits;
mod listing;
mod output;
mod paste;
mod process;
mod run;
mod servers;
mod session;
mod tools;

use serde_json::Value;

pub use form::{McpForm, McpPair, McpTarget};
pub use listing::{McpServer, McpState, McpTool};
pub use servers::{McpAddition, McpChange, Servers};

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
