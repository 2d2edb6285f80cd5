//! The window's commands on MCP servers.

use std::sync::Arc;

use perch_mcp::{McpAddition, McpChange, McpServer, McpState, Servers};
use perch_pool::{Code, Failure, Pool};
use serde::Serialize;
use tauri::{AppHandle, Manager, State};

use crate::events::emit;

#[derive(Clone, Serialize, specta::Type, tauri_specta::Event)]
pub struct McpChanged(pub Vec<McpServer>);

pub fn start(app: &AppHandle, pool: &Pool) -> Servers {
    let (pool, poster) = (pool.clone(), pool.clone());
    let home = pool.home().clone();
    let servers = Servers::open(&home, Arc::new(move |text| poster.notifier().post(text)));
    app.manage(servers.clone());
    let (app, listed, mut changes) = (app.clone(), servers.clone(), servers.changes());
    tauri::async_runtime::spawn(async move {
        while changes.changed().await.is_ok() {
            let list = listed.list();
            if !list.iter().any(|server| matches!(server.state, McpState::Failed { .. })) {
                pool.notifier().resolve(&perch_chat::FAILED_SERVERS);
            }
            emit(&app, McpChanged(list));
        }
    });
    servers
}

pub async fn stop(app: &AppHandle) {
    app.state::<Servers>().shut_down().await;
}

#[tauri::command(async)]
#[specta::specta]
pub fn mcp_servers(servers: State<'_, Servers>) -> Vec<McpServer> {
    servers.list()
}

#[tauri::command(async)]
#[specta::specta]
pub fn add_mcp_servers(servers: State<'_, Servers>, addition: McpAddition) -> Result<(), Failure> {
    servers.add(addition).map_err(|error| Code::InvalidRequest.because(error.0))
}

#[tauri::command(async)]
#[specta::specta]
pub fn change_mcp_server(
    servers: State<'_, Servers>,
    name: String,
    change: McpChange,
) -> Result<(), Failure> {
    servers.change(&name, change).map_err(|error| Code::InvalidRequest.because(error.0))
}
