//! A notification on macOS.

use std::sync::LazyLock;

use block2::{DynBlock, RcBlock};
use objc2::rc::Retained;
use objc2::runtime::{Bool, NSObject, NSObjectProtocol, ProtocolObject};
use objc2::{AnyThread, define_class, msg_send};
use objc2_foundation::{NSBundle, NSError, NSString, NSUUID};
use objc2_user_notifications::{
    UNAuthorizationOptions, UNMutableNotificationContent, UNNotification,
    UNNotificationPresentationOptions, UNNotificationRequest, UNUserNotificationCenter,
    UNUserNotificationCenterDelegate,
};
use perch_pool::Alert;

const SCRIPT: &str =
    "on run texts\ndisplay notification (item 2 of texts) with title (item 1 of texts)\nend run";

define_class!(
    /// Without it, macOS shows nothing while Perch is the active app, as it still is once its
    /// window has closed.
    // SAFETY: `NSObject` asks nothing of a subclass, and there is no `Drop`.
    #[unsafe(super(NSObject))]
    struct Presenter;

    // SAFETY: `NSObject` has the protocol's methods.
    unsafe impl NSObjectProtocol for Presenter {}

    // SAFETY: the method has the signature that the protocol gives it.
    unsafe impl UNUserNotificationCenterDelegate for Presenter {
        #[unsafe(method(userNotificationCenter:willPresentNotification:withCompletionHandler:))]
        fn will_present(
            &self,
            _center: &UNUserNotificationCenter,
            _notification: &UNNotification,
            present: &DynBlock<dyn Fn(UNNotificationPresentationOptions)>,
        ) {
            let options =
                UNNotificationPresentationOptions::Banner | UNNotificationPresentationOptions::List;
            present.call((options,));
        }
    }
);

/// The centre does not retain its delegate.
static PRESENTER: LazyLock<Retained<Presenter>> = LazyLock::new(|| {
    let presenter = Presenter::alloc().set_ivars(());
    // SAFETY: `NSObject`'s `init` takes nothing and returns the object.
    unsafe { msg_send![super(presenter), init] }
});

pub async fn post(alert: &Alert) -> anyhow::Result<()> {
    // Outside a bundle, as under `make run`, asking for the notification centre raises an exception.
    if NSBundle::mainBundle().bundlePath().to_string().ends_with(".app") {
        post_as_app(alert.clone());
    } else {
        let mut command = tokio::process::Command::new("/usr/bin/osascript");
        let status = command.args(["-e", SCRIPT, alert.title, &alert.text]).status().await?;
        anyhow::ensure!(status.success(), "osascript ended with {status}");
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
    let center = UNUserNotificationCenter::currentNotificationCenter();
    center.setDelegate(Some(ProtocolObject::from_ref(&**PRESENTER)));
    center
        .requestAuthorizationWithOptions_completionHandler(UNAuthorizationOptions::Alert, &deliver);
}
