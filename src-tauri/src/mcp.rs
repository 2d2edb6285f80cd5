//! The window's commands on MCP servers.

use perch_mcp::Servers;
use perch_pool::Pool;
use serde::Serialize;
use tauri::{AppHandle, Manager};

#[derive(Clone, Serialize, specta::Type, tauri_specta::Event)]
pub struct McpChanged;

pub fn start(app: &AppHandle, _: &Pool) -> Servers {
    app.manage(Servers::default());
    Servers::default()
}

pub async fn stop(_: &AppHandle) {}

#[tauri::command]
#[specta::specta]
pub fn mcp_servers() {}

#[tauri::command]
#[specta::specta]
pub fn add_mcp_servers() {}

#[tauri::command]
#[specta::specta]
pub fn change_mcp_server() {}
