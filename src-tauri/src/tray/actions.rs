//! What a click in the tray does. An item's id is its action, as JSON.

use perch_pool::{Kind, Pool};
use serde::{Deserialize, Serialize};
use tauri::menu::MenuId;
use tauri::{AppHandle, Manager};

use crate::events::{ChatRequested, emit};
use crate::{commands, window};

#[derive(Serialize, Deserialize)]
pub enum Action {
    Toggle(String),
    TreatAs(String, Option<Kind>),
    OpenChat,
    Quit,
}

impl Action {
    pub fn id(&self) -> MenuId {
        MenuId(serde_json::json!(self).to_string())
    }

    pub fn from_id(id: &MenuId) -> Option<Self> {
        serde_json::from_str(&id.0).ok()
    }

    /// A menu has no room for an error, so the window opens with it.
    pub async fn perform(self, app: &AppHandle) {
        let pool = app.state::<Pool>();
        let outcome = match self {
            Self::Toggle(id) => {
                let is_on = pool.models().iter().any(|model| model.id == id && model.state.is_on());
                commands::set_model_on(pool.clone(), id, !is_on).await
            }
            Self::TreatAs(id, kind) => commands::treat_as(pool.clone(), id, kind).await,
            Self::OpenChat => {
                emit(app, ChatRequested);
                return window::show(app);
            }
            Self::Quit => return app.exit(0),
        };
        if let Err(failure) = outcome {
            pool.notify(failure.message);
            window::show(app);
        }
    }
}
