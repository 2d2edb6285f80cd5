//! Every command and event. `ui/src/bindings.ts` is generated from this list by `make bindings`.

use tauri_specta::{Builder, ErrorHandlingMode, collect_commands, collect_events};

use crate::{attachments, chat, commands, events};

pub fn builder() -> Builder<tauri::Wry> {
    Builder::new()
        .commands(collect_commands![
            commands::overview,
            commands::memory,
            commands::set_model_on,
            commands::treat_as,
            commands::save_model_settings,
            commands::add_folder,
            commands::remove_folder,
            commands::download,
            commands::cancel_download,
            commands::save_hub_settings,
            commands::save_resource_settings,
            commands::clear_caches,
            commands::dismiss_notice,
            attachments::attach_image,
            attachments::release_attachments,
            chat::chat,
            chat::stop_chat,
        ])
        .events(collect_events![
            events::OverviewChanged,
            events::MemoryChanged,
            events::ChatRequested,
            events::FilesHovering,
            events::FilesDropped,
        ])
        .error_handling(ErrorHandlingMode::Throw)
        .disable_serde_phases()
        // Byte counts stay far below 2^53.
        .dangerously_cast_bigints_to_number()
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn the_typescript_bindings_are_current() {
        let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/../ui/src/bindings.ts");
        let dir = tempfile::tempdir().unwrap();
        let fresh = dir.path().join("bindings.ts");
        super::builder().export(specta_typescript::Typescript::default(), &fresh).unwrap();
        if std::env::var_os("UPDATE_BINDINGS").is_some() {
            fs::copy(&fresh, committed).unwrap();
        }
        assert!(fs::read(fresh).unwrap() == fs::read(committed).unwrap(), "run `make bindings`");
    }
}
