//! The keys that open the chat from any app. All of it runs on the main thread.

use std::cell::RefCell;

use global_hotkey::hotkey::{HotKey, Modifiers};
use global_hotkey::{GlobalHotKeyEvent, GlobalHotKeyManager, HotKeyState};
use perch_pool::{Code, Failure, Pool};

use super::failed;

thread_local! {
    static REGISTERED: RefCell<(Option<GlobalHotKeyManager>, Option<HotKey>)> = RefCell::default();
}

pub fn start(pool: &Pool, pressed: impl Fn() + Send + Sync + 'static) {
    GlobalHotKeyEvent::set_event_handler(Some(move |event: GlobalHotKeyEvent| {
        if event.state() == HotKeyState::Pressed {
            pressed();
        }
    }));
    if let Err(failure) = replace(pool.settings().chat_shortcut()) {
        pool.notifier().post(format!("{failure} Choose another in Settings."));
    }
}

fn parse(keys: &str) -> Result<HotKey, Failure> {
    let is_chord = |key: &HotKey| !key.mods.difference(Modifiers::SHIFT).is_empty();
    keys.parse().ok().filter(is_chord).ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "\"{keys:.60}\" is not a shortcut. Write one with Cmd, Ctrl or Alt, such as Ctrl+Shift+Space."
        ))
    })
}

/// If the new keys cannot be had, the old ones stay.
pub fn replace(keys: &str) -> Result<(), Failure> {
    let new = (!keys.is_empty()).then(|| parse(keys)).transpose()?;
    let swapped = REGISTERED.with_borrow_mut(|(manager, current)| {
        if new != *current {
            let manager = match manager {
                Some(manager) => manager,
                None => manager.insert(GlobalHotKeyManager::new()?),
            };
            new.map_or(Ok(()), |new| manager.register(new))?;
            std::mem::replace(current, new).map_or(Ok(()), |old| manager.unregister(old))?;
        }
        Ok::<_, global_hotkey::Error>(())
    });
    swapped.map_err(failed(&format!("The chat shortcut {keys} cannot be used")))
}
