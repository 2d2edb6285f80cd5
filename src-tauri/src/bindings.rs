//! Every command and event. `ui/src/bindings.ts` is generated from this list by `make bindings`.

use tauri_specta::{Builder, ErrorHandlingMode, collect_commands, collect_events};

use crate::commands::{self, connect, models, settings};
use crate::{attachments, benchmarks, chat, events, incoming, mcp};

pub fn builder() -> Builder<tauri::Wry> {
    Builder::new()
        .commands(collect_commands![
            commands::overview,
            commands::memory,
            commands::memory_history,
            commands::clear_caches,
            commands::dismiss_notice,
            commands::open_link,
            commands::copy_text,
            connect::connection,
            models::fits,
            models::set_model_on,
            models::treat_as,
            models::save_model_settings,
            models::save_profile,
            models::delete_profile,
            models::reveal_model,
            models::trash_model,
            models::search_hub,
            models::preview_model,
            models::download,
            models::cancel_download,
            models::discard_download,
            models::download_again,
            models::other_apps,
            models::import_omlx_settings,
            settings::add_folder,
            settings::remove_folder,
            settings::pick_folder,
            settings::save_hub_settings,
            settings::save_resource_settings,
            settings::save_server_settings,
            settings::save_peer_settings,
            settings::check_peers,
            settings::recent_requests,
            settings::set_launch_at_login,
            settings::set_chat_shortcut,
            mcp::mcp_servers,
            mcp::add_mcp_servers,
            mcp::change_mcp_server,
            chat::list_chats,
            chat::open_chat,
            chat::live_replies,
            chat::watch_chat,
            chat::act_on_chat,
            chat::save_draft,
            chat::context_tokens,
            chat::text_tokens,
            chat::reasoning_choices,
            chat::export_chat,
            benchmarks::run_benchmark,
            benchmarks::cancel_benchmark,
            attachments::image_tokens,
            attachments::attach_image,
            incoming::attach_incoming,
            incoming::upload_piece,
            attachments::attachment,
            attachments::release_attachment,
            attachments::file_info,
            attachments::file_cost,
            attachments::choose_of_file,
            attachments::transcribe_file,
            attachments::release_file,
        ])
        .events(collect_events![
            events::OverviewChanged,
            events::MemoryChanged,
            events::ScreenRequested,
            events::ChatChanged,
            events::FilesHovering,
            events::FilesDropped,
            mcp::McpChanged,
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
