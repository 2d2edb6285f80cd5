//! What the user does to the window itself: closing it, and dragging files over it.

use tauri::{DragDropEvent, Manager, Window, WindowEvent};

use crate::events::{FilesHovering, emit};
use crate::incoming::announce_dropped;

pub fn on_event(window: &Window, event: &WindowEvent) {
    let app = window.app_handle();
    match event {
        WindowEvent::CloseRequested { api, .. } => {
            api.prevent_close();
            window
                .hide()
                .unwrap_or_else(|error| tracing::warn!("the window did not hide: {error}"));
        }
        WindowEvent::DragDrop(DragDropEvent::Enter { .. }) => emit(app, FilesHovering(true)),
        WindowEvent::DragDrop(DragDropEvent::Leave) => emit(app, FilesHovering(false)),
        WindowEvent::DragDrop(DragDropEvent::Drop { paths, .. }) => announce_dropped(app, paths),
        _ => {}
    }
}
