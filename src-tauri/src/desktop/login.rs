//! Launch at login: a launch agent on macOS, and an autostart entry on Linux.

use std::error::Error;

use auto_launch::{AutoLaunch, AutoLaunchBuilder, MacOSLaunchMode};
use perch_pool::{Failure, Topic};

use super::failed;

pub const TOPIC: Topic = Topic::Feature("launch at login");

fn entry() -> Result<AutoLaunch, Box<dyn Error>> {
    let program = std::env::current_exe()?.to_string_lossy().into_owned();
    // The library writes the path into a property list, or a command line, as it is.
    let mut command = match cfg!(target_os = "macos") {
        // It also wants the first word to be a file, which an escaped path is not.
        true if program.contains(['&', '<']) => {
            vec!["/usr/bin/env".into(), program.replace('&', "&amp;").replace('<', "&lt;")]
        }
        true => vec![program],
        false => vec![format!("\"{}\"", program.replace('%', "%%"))],
    };
    command.push("--hidden".into());
    Ok(AutoLaunchBuilder::new()
        .set_app_name("Perch")
        .set_app_path(&command[0])
        .set_args(&command[1..])
        .set_macos_launch_mode(MacOSLaunchMode::LaunchAgent)
        .build()?)
}

pub fn is_enabled() -> bool {
    entry().is_ok_and(|entry| entry.is_enabled().unwrap_or(false))
}

pub fn set(on: bool) -> Result<(), Failure> {
    let changed = entry().and_then(|entry| Ok(if on { entry.enable() } else { entry.disable() }?));
    changed.map_err(failed("Launch at login was not changed"))
}
