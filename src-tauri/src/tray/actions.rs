//! What a click in the tray does. An item's id is its action, as JSON.

use perch_pool::{Code, Kind, Pool, Topic};
use serde::{Deserialize, Serialize};
use tauri::menu::MenuId;
use tauri::{AppHandle, Manager};

use crate::commands::{models, settings};
use crate::desktop::{self, login};
use crate::events::Screen;
use crate::overview::api_address;
use crate::window;

#[derive(Serialize, Deserialize)]
pub enum Action {
    Toggle(String),
    Retry(String),
    TreatAs(String, Option<Kind>),
    ResumeDownload(String),
    CancelDownload,
    DownloadAgain(String),
    Open(Screen),
    CopyAddress,
    ToggleLogin,
    Quit,
}

impl Action {
    pub fn id(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn from_id(id: &MenuId) -> Option<Self> {
        serde_json::from_str(&id.0).ok()
    }

    /// What its failure is about.
    fn topic(&self) -> Topic {
        match self {
            Self::Toggle(id) | Self::Retry(id) | Self::TreatAs(id, _) | Self::DownloadAgain(id) => {
                Topic::Model(id.clone())
            }
            Self::ResumeDownload(repo) => Topic::Download(repo.clone()),
            Self::ToggleLogin => login::TOPIC,
            Self::CopyAddress | Self::CancelDownload | Self::Open(_) | Self::Quit => {
                Topic::Feature("menu")
            }
        }
    }

    /// A menu has no room for an error, so the window opens with it.
    pub async fn perform(self, app: &AppHandle) {
        let (pool, topic) = (app.state::<Pool>(), self.topic());
        pool.notifier().resolve(&topic);
        let outcome = match self {
            Self::Toggle(id) => {
                let is_on = pool.models().iter().any(|model| model.id == id && model.state.is_on());
                models::set_model_on(pool.clone(), id, !is_on).await
            }
            Self::Retry(id) => models::set_model_on(pool.clone(), id, true).await,
            Self::TreatAs(id, kind) => models::treat_as(pool.clone(), id, kind).await,
            Self::ResumeDownload(repo) => pool.download(&repo).await.map(drop),
            Self::CancelDownload => return pool.hub().cancel_download(),
            Self::DownloadAgain(id) => pool.download_again(&id).await.map(drop),
            Self::Open(screen) => return window::show_screen(app, screen),
            Self::CopyAddress => api_address(app).map_or(Ok(()), desktop::copy),
            Self::ToggleLogin => settings::set_launch_at_login(pool.clone(), !login::is_enabled()),
            Self::Quit => return app.exit(0),
        };
        if let Err(failure) = outcome
            && failure.code != Code::Cancelled
        {
            pool.notifier().post_about(topic, failure.message);
            window::show(app);
        }
    }
}
