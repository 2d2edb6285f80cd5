//! The Connect screen's one command.

use perch_api::Server;
use perch_connect::{Agent, Environment, Target};
use perch_pool::{Code, Failure, Kind, Pool};
use serde::Serialize;
use specta::Type;
use tauri::State;

const HIDDEN_KEY: &str = "••••••••";

/// The ways to start one agent on one model.
#[derive(Serialize, Type)]
pub struct Connection {
    launch: String,
    install: String,
    /// What `perch launch --print` prints.
    manual: String,
    /// The same with the key hidden, for the screen.
    manual_shown: String,
    context_window: Option<u32>,
    sees_images: bool,
    warning: Option<String>,
}

#[tauri::command]
#[specta::specta]
pub async fn connection(
    pool: State<'_, Pool>,
    server: State<'_, Server>,
    agent: Agent,
    model: String,
) -> Result<Connection, Failure> {
    let url = server.url().ok_or_else(|| Code::InvalidRequest.because("The API is off."))?;
    let mut info = pool.model(&model).await?;
    if let Some((id, profile)) = pool.catalog().profile(&model) {
        let window = &mut info.settings.max_context_window;
        (info.id, *window) = (id, profile.max_context_window.or(*window));
    }
    let target = Target {
        url,
        api_key: server.settings().api_key,
        context_window: info.context_window(),
        sees_images: info.kind == Kind::Vlm,
        model: info.id,
    };
    // The app's variables say nothing about those of the user's terminal.
    let command = |target: &Target| match agent.recipe(target, &Environment::new()) {
        Ok(recipe) => Ok(recipe.to_shell()),
        Err(message) => Err(Code::InvalidRequest.because(message)),
    };
    let api_key = target.api_key.as_ref().map(|_| HIDDEN_KEY.into());
    Ok(Connection {
        launch: agent.launch_command(&perch_command(), &target.model),
        install: agent.install_command().into(),
        manual: command(&target)?,
        manual_shown: command(&Target { api_key, ..target.clone() })?,
        context_window: target.context_window,
        sees_images: target.sees_images,
        warning: target.warning(),
    })
}

/// An app that was dragged to Applications has `perch` beside it, and not on PATH.
fn perch_command() -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&path).any(|dir| dir.join("perch").is_file());
    let beside = std::env::current_exe().ok().map(|app| app.with_file_name("perch"));
    let beside = beside.filter(|perch| !is_on_path && perch.is_file());
    beside.and_then(|perch| perch.to_str().map(Into::into)).unwrap_or_else(|| "perch".into())
}
