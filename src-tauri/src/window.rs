//! The one window.

use tauri::{AppHandle, Manager, WebviewUrl, WebviewWindowBuilder};

use crate::events::{Screen, ScreenRequested, emit};

const LABEL: &str = "main";

pub fn create(app: &AppHandle, is_hidden: bool) -> tauri::Result<()> {
    #[cfg(target_os = "linux")]
    steady_the_caret();
    let builder = WebviewWindowBuilder::new(app, LABEL, WebviewUrl::default())
        .title("Perch")
        .inner_size(1120.0, 720.0)
        .min_inner_size(860.0, 520.0)
        .visible(!is_hidden)
        .on_navigation(|url| url.scheme() == "tauri");
    // Photos, Safari and the screenshot thumbnail drag promises of files, not paths. Only the
    // page's own drop event resolves those.
    let builder =
        if cfg!(target_os = "macos") { builder.disable_drag_drop_handler() } else { builder };
    builder.build()?;
    if !is_hidden {
        show(app);
    }
    Ok(())
}

/// WebKitGTK blinks it for ever, which takes 4% of a core where drawing has no GPU.
#[cfg(target_os = "linux")]
fn steady_the_caret() {
    use gtk::prelude::GtkSettingsExt;
    if let Some(settings) = gtk::Settings::default() {
        // With blinking turned off, it would ask for a frame 60 times a second.
        settings.set_gtk_cursor_blink_time(i32::MAX);
    }
}

pub fn show(app: &AppHandle) {
    let Some(window) = app.get_webview_window(LABEL) else { return };
    if let Err(error) =
        window.unminimize().and_then(|()| window.show()).and_then(|()| window.set_focus())
    {
        tracing::warn!("the window did not open: {error}");
    }
}

pub fn show_screen(app: &AppHandle, screen: Screen) {
    emit(app, ScreenRequested(screen));
    show(app);
}
