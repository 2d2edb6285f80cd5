//! What Perch asks of the desktop around it.

pub mod login;
pub mod notifications;
#[cfg_attr(target_os = "macos", path = "post_macos.rs")]
mod post;
pub mod shortcut;

use std::fmt::Display;

use arboard::Clipboard;
use parking_lot::Mutex;
use perch_pool::{Code, Failure};
use tauri::AppHandle;

/// `what` starts the sentence.
pub fn failed<E: Display>(what: &str) -> impl Fn(E) -> Failure {
    move |cause| Code::StorageError.because(format!("{what}: {cause}."))
}

/// AppKit and GTK both want their dialogs, and AppKit its hot keys, made there.
pub async fn on_main_thread<T: Send + 'static>(
    app: &AppHandle,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    app.run_on_main_thread(|| drop(done.send(work()))).map_err(failed("Perch is quitting"))?;
    outcome.await.map_err(failed("Perch is quitting"))
}

pub fn copy(text: String) -> Result<(), Failure> {
    // Under X11, what was copied lasts only as long as its owner.
    static OWNER: Mutex<Option<Clipboard>> = Mutex::new(None);
    let copied =
        Clipboard::new().and_then(|clipboard| OWNER.lock().insert(clipboard).set_text(text));
    copied.map_err(failed("Nothing was copied"))
}
