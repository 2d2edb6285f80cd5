//! A notification on a freedesktop.org desktop.

use std::collections::HashMap;

use perch_pool::Alert;
use zbus::zvariant::Value;

const SERVICE: &str = "org.freedesktop.Notifications";
const USUAL_TIMEOUT: i32 = -1;

pub async fn post(Alert { title, text }: &Alert) -> anyhow::Result<()> {
    // The body is markup.
    let body = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let (actions, hints) = (Vec::<&str>::new(), HashMap::<&str, Value>::new());
    let arguments = ("Perch", 0u32, "perch-app", *title, body, actions, hints, USUAL_TIMEOUT);
    let bus = zbus::Connection::session().await?;
    bus.call_method(
        Some(SERVICE),
        "/org/freedesktop/Notifications",
        Some(SERVICE),
        "Notify",
        &arguments,
    )
    .await?;
    Ok(())
}
