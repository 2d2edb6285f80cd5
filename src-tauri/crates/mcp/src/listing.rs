//! A server as its row in Settings shows it.

use serde::Serialize;
use specta::Type;

use crate::McpForm;
use crate::config::{Config, about};
use crate::limits::excerpt;
use crate::run::Status;

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct McpServer {
    pub form: McpForm,
    pub state: McpState,
}

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum McpState {
    Off,
    Starting,
    Ready { tools: Vec<McpTool>, left_out: Vec<String> },
    Failed { message: String, stderr: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Type)]
pub struct McpTool {
    pub name: String,
    /// The start of its description.
    pub summary: String,
    pub is_allowed: bool,
}

impl McpServer {
    pub(crate) fn of(name: &str, config: &Config, status: Option<Status>) -> Self {
        let state = match status {
            None => McpState::Off,
            Some(Status::Starting) => McpState::Starting,
            Some(Status::Ready(_, tools)) => {
                let listed = tools.usable.iter().map(|(name, tool)| McpTool {
                    name: name.clone(),
                    summary: excerpt(&tool.description),
                    is_allowed: config.allowed_tools.contains(name),
                });
                McpState::Ready { tools: listed.collect(), left_out: tools.left_out.clone() }
            }
            Some(Status::Ended { cause, stderr }) => {
                McpState::Failed { message: about(name, &cause).0, stderr }
            }
        };
        Self { form: McpForm::of(name, &config.launch), state }
    }
}
