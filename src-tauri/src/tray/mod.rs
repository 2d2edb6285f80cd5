//! The menu-bar icon and its menu.

mod actions;
mod items;
mod plan;

use std::sync::Arc;

use perch_pool::{Activity, MemoryReading};
use tauri::image::Image;
use tauri::menu::Menu;
use tauri::tray::{TrayIcon, TrayIconBuilder};
use tauri::{AppHandle, Result, Wry};
use tokio::sync::Notify;

use self::actions::Action;
use self::items::{Item, Parent, reconcile};
use crate::overview::Overview;

pub struct Tray {
    icon: TrayIcon,
    activity: Activity,
    menu: Menu<Wry>,
    items: Vec<Item>,
    clicks: Arc<Notify>,
}

fn picture(activity: Activity) -> Result<Image<'static>> {
    Image::from_bytes(match activity {
        Activity::Idle => include_bytes!("../../../icons/tray.png"),
        Activity::Loading => include_bytes!("../../../icons/tray-loading.png"),
        Activity::Generating => include_bytes!("../../../icons/tray-generating.png"),
        Activity::Pressure => include_bytes!("../../../icons/tray-pressure.png"),
    })
}

impl Tray {
    pub fn create(app: &AppHandle) -> Result<Self> {
        let (menu, clicks) = (Menu::new(app)?, Arc::new(Notify::new()));
        let handled = clicks.clone();
        let icon = TrayIconBuilder::with_id("perch")
            .icon_templated(picture(Activity::Idle)?)
            .tooltip("Perch")
            .menu(&menu)
            .on_menu_event(move |app, event| {
                let Some(action) = Action::from_id(event.id()) else { return };
                let (app, handled) = (app.clone(), handled.clone());
                tauri::async_runtime::spawn(async move {
                    action.perform(&app).await;
                    handled.notify_one();
                });
            })
            .build(app)?;
        Ok(Self { icon, activity: Activity::Idle, menu, items: Vec::new(), clicks })
    }

    /// Fires after each click. A check item toggles itself, and must be put back if the click failed.
    pub fn clicks(&self) -> Arc<Notify> {
        self.clicks.clone()
    }

    pub fn forget_checks(&mut self) {
        self.items.iter_mut().for_each(Item::forget_checks);
    }

    /// Waits for the main thread.
    pub fn show(
        &mut self,
        overview: &Overview,
        reading: &MemoryReading,
        activity: Activity,
    ) -> Result<()> {
        if std::mem::replace(&mut self.activity, activity) != activity {
            self.icon.set_icon_templated(Some(picture(activity)?))?;
        }
        let nodes = plan::menu(overview, reading, activity);
        reconcile(self.icon.app_handle(), Parent::Root(&self.menu), &mut self.items, &nodes)
    }
}
