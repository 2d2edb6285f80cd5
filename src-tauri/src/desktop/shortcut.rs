//! The keys that open the chat from any app. All of it runs on the main thread.

use std::cell::RefCell;

use global_hotkey::hotkey::{Code as Key, HotKey, Modifiers};
use global_hotkey::{GlobalHotKeyEvent, GlobalHotKeyManager, HotKeyState};
use perch_pool::{Code, Failure, Pool, Topic};

pub const TOPIC: Topic = Topic::Feature("chat shortcut");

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
        pool.notifier().post_about(
            TOPIC,
            format!("The chat shortcut is off. {failure} Change it in Settings."),
        );
    }
}

/// Whether apps use these keys for typing, editing or their menus. A global shortcut would take
/// them from every app.
fn is_everyday(HotKey { mods, key, .. }: HotKey) -> bool {
    let name = key.to_string();
    let is_function_key = name.strip_prefix('F').is_some_and(|rest| rest.parse::<u8>().is_ok());
    let held = mods.difference(Modifiers::SHIFT);
    match key {
        Key::KeyC | Key::KeyV | Key::KeyX | Key::KeyZ => true,
        // Spotlight.
        Key::Space => mods == Modifiers::SUPER,
        _ if is_function_key => false,
        // Shift and Option with a letter types a character; Shift with an arrow selects.
        _ if name.starts_with("Key") => mods.iter().count() < 2 || held == Modifiers::ALT,
        _ => held.iter().count() < 2,
    }
}

fn parse(keys: &str) -> Result<HotKey, Failure> {
    let is_chord = |key: &HotKey| !key.mods.difference(Modifiers::SHIFT).is_empty();
    let parsed = keys.parse().ok().filter(is_chord).ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "\"{keys:.60}\" is not a shortcut. Write one with Cmd, Ctrl or Alt, such as Ctrl+Shift+Space."
        ))
    })?;
    match is_everyday(parsed) {
        true => Err(Code::InvalidRequest.because(format!(
            "{keys:.60} is an everyday key, and would stop working in every other app. Choose one such as Ctrl+Shift+Space or Ctrl+Alt+K."
        ))),
        false => Ok(parsed),
    }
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
    swapped.map_err(|cause| {
        tracing::warn!("the chat shortcut was not registered: {cause}");
        Code::InvalidRequest.because(format!(
            "{keys:.60} cannot be used: another app has it, or this keyboard lacks the key."
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_apps_need_are_refused() {
        let everyday = "Ctrl+C Cmd+A Cmd+Q Cmd+Shift+Z Cmd+Alt+Shift+V Alt+E Alt+Shift+E Cmd+1 \
            Alt+Backspace Cmd+Shift+ArrowLeft Ctrl+Enter Cmd+Tab Cmd+Space";
        for keys in everyday.split(' ') {
            assert!(parse(keys).unwrap_err().message.contains("everyday"), "{keys}");
        }
        for keys in ["CmdOrCtrl+Shift+Space", "Alt+Space", "Ctrl+Alt+K", "Cmd+Shift+K", "Ctrl+F9"] {
            assert!(parse(keys).is_ok(), "{keys}");
        }
    }
}
