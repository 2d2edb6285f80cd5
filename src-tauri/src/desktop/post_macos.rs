//! A notification on macOS.

use block2::RcBlock;
use objc2::runtime::Bool;
use objc2_foundation::{NSBundle, NSError, NSString, NSUUID};
use objc2_user_notifications::{
    UNAuthorizationOptions, UNMutableNotificationContent, UNNotificationRequest,
    UNUserNotificationCenter,
};
use perch_pool::Alert;

const SCRIPT: &str =
    "on run texts\ndisplay notification (item 2 of texts) with title (item 1 of texts)\nend run";

pub async fn post(alert: &Alert) -> anyhow::Result<()> {
    // Outside a bundle, as under `make run`, asking for the notification centre raises an exception.
    if NSBundle::mainBundle().bundlePath().to_string().ends_with(".app") {
        post_as_app(alert.clone());
    } else {
        let mut command = tokio::process::Command::new("/usr/bin/osascript");
        command.args(["-e", SCRIPT, alert.title, &alert.text]).status().await?;
    }
    Ok(())
}

/// The user is asked for leave the first time only.
fn post_as_app(alert: Alert) {
    let deliver = RcBlock::new(move |is_allowed: Bool, _: *mut NSError| {
        if is_allowed.as_bool() {
            let content = UNMutableNotificationContent::new();
            content.setTitle(&NSString::from_str(alert.title));
            content.setBody(&NSString::from_str(&alert.text));
            let id = NSUUID::UUID().UUIDString();
            let request =
                UNNotificationRequest::requestWithIdentifier_content_trigger(&id, &content, None);
            UNUserNotificationCenter::currentNotificationCenter()
                .addNotificationRequest_withCompletionHandler(&request, None);
        }
    });
    UNUserNotificationCenter::currentNotificationCenter()
        .requestAuthorizationWithOptions_completionHandler(UNAuthorizationOptions::Alert, &deliver);
}
