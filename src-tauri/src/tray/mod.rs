//! The menu-bar icon and its menu. Replacing a menu closes it, so items are updated in place.

mod actions;
mod entry;

use std::sync::Arc;

use perch_pool::{Bytes, MemoryReading, ModelInfo};
use tauri::image::Image;
use tauri::menu::{Menu, MenuItem, PredefinedMenuItem, Submenu};
use tauri::tray::TrayIconBuilder;
use tauri::{AppHandle, Result, Wry};
use tokio::sync::Notify;

use self::actions::Action;
use self::entry::Entry;

/// The memory line and a separator come before the models.
const FIRST_MODEL: usize = 2;

pub struct Tray {
    app: AppHandle,
    menu: Menu<Wry>,
    memory: MenuItem<Wry>,
    /// Stands in the list while there are no models.
    empty: Option<MenuItem<Wry>>,
    kinds: Submenu<Wry>,
    /// In the order of their ids.
    entries: Vec<Entry>,
    clicks: Arc<Notify>,
}

impl Tray {
    pub fn create(app: &AppHandle) -> Result<Self> {
        let item =
            |action: Action, text| MenuItem::with_id(app, action.id(), text, true, None::<&str>);
        let separator = || PredefinedMenuItem::separator(app);
        let memory = MenuItem::new(app, "Memory", false, None::<&str>)?;
        let kinds = Submenu::new(app, "Treat As", false)?;
        let (chat, quit) = (item(Action::OpenChat, "Open Chat")?, item(Action::Quit, "Quit")?);
        let menu = Menu::with_items(
            app,
            &[&memory, &separator()?, &separator()?, &kinds, &chat, &separator()?, &quit],
        )?;

        let clicks = Arc::new(Notify::new());
        let handled = clicks.clone();
        TrayIconBuilder::with_id("perch")
            .icon_templated(Image::from_bytes(include_bytes!("../../../icons/tray.png"))?)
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
        Ok(Self { app: app.clone(), menu, memory, empty: None, kinds, entries: Vec::new(), clicks })
    }

    /// Fires after each click. A check item toggles itself, and must be put back if the click failed.
    pub fn clicks(&self) -> Arc<Notify> {
        self.clicks.clone()
    }

    pub fn show_memory(&self, reading: &MemoryReading) -> Result<()> {
        self.memory.set_text(format!(
            "Memory: {} of {}",
            Bytes(reading.process_bytes),
            Bytes(reading.ceiling_bytes)
        ))
    }

    pub fn show_models(&mut self, models: &[ModelInfo]) -> Result<()> {
        if let Some(empty) = self.empty.take_if(|_| !models.is_empty()) {
            self.menu.remove(&empty)?;
        }
        let name = |model: &ModelInfo| {
            let has_namesake =
                models.iter().any(|other| other.name == model.name && other.id != model.id);
            if has_namesake { model.id.clone() } else { model.name.clone() }
        };
        // On Linux a submenu cannot be renamed, so an entry whose name changes is made anew.
        let is_current = |entry: &Entry| {
            models.iter().any(|model| model.id == entry.id && name(model) == entry.name)
        };
        for gone in self.entries.extract_if(.., |entry| !is_current(entry)) {
            self.menu.remove(&gone.switch)?;
            self.kinds.remove(&gone.kinds)?;
        }
        for (index, model) in models.iter().enumerate() {
            if self.entries.get(index).is_none_or(|entry| entry.id != model.id) {
                let entry = Entry::new(&self.app, &model.id, &name(model))?;
                self.menu.insert(&entry.switch, FIRST_MODEL + index)?;
                self.kinds.insert(&entry.kinds, index)?;
                self.entries.insert(index, entry);
            }
            self.entries[index].show(model)?;
        }
        if models.is_empty() && self.empty.is_none() {
            let empty = MenuItem::with_id(
                &self.app,
                Action::OpenChat.id(),
                "Get a Model…",
                true,
                None::<&str>,
            )?;
            self.menu.insert(self.empty.insert(empty), FIRST_MODEL)?;
        }
        self.kinds.set_enabled(!models.is_empty())
    }
}
