//! Codex, on the Responses API. Each `-c` overrides one key of `config.toml`, with a TOML value.

use crate::{Agent, Recipe, TIMEOUT_MS, Target};

/// Codex merges tables, so a `perch` provider of the user's own would leave its key in this one.
const PROVIDER: &str = "perch_launch";
const KEY_VARIABLE: &str = "PERCH_API_KEY";

pub fn recipe(target: &Target) -> Recipe {
    let (model, url) = (toml_string(&target.model), toml_string(&target.openai_url()));
    let key = target.api_key.as_ref().map(|_| format!(r#", env_key="{KEY_VARIABLE}""#));
    let provider = format!(
        r#"{{name="Perch", base_url={url}, wire_api="responses", stream_idle_timeout_ms={TIMEOUT_MS}{}}}"#,
        key.unwrap_or_default()
    );
    let mut overrides = vec![
        format!("model_providers.{PROVIDER}={provider}"),
        format!(r#"model_provider="{PROVIDER}""#),
        format!("model={model}"),
        format!("review_model={model}"),
        // OpenAI's servers run this tool.
        r#"web_search="disabled""#.into(),
    ];
    // Codex assumes that a model which it does not know can see.
    overrides.extend((!target.sees_images).then(|| "features.view_image=false".into()));
    if let Some(window) = target.context_window {
        overrides.push(format!("model_context_window={window}"));
        // Its own margin, a tenth, is thin in a small window, and a long thread that overflows
        // does not recover by itself.
        let limit = window.saturating_sub(target.longest_reply());
        overrides.push(format!("model_auto_compact_token_limit={limit}"));
    }
    Recipe {
        program: Agent::Codex.program(),
        set: target.api_key.iter().map(|key| (KEY_VARIABLE, key.clone())).collect(),
        unset: &[],
        args: overrides.into_iter().flat_map(|setting| ["-c".into(), setting]).collect(),
    }
}

/// A JSON string is a TOML basic string, except that TOML also wants DEL escaped.
fn toml_string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', r"\u007f")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::target;

    proptest! {
        #[test]
        fn a_name_stays_one_string(name in r#"[\x00-\x7f"\\é]{0,20}"#) {
            let written = toml_string(&name);
            prop_assert!(!written.contains(|letter: char| letter.is_ascii_control()));
            prop_assert_eq!(serde_json::from_str::<String>(&written).unwrap(), name);
        }
    }

    #[test]
    fn no_key_is_asked_for_where_there_is_none() {
        let recipe = recipe(&Target { api_key: None, ..target("qwen") });
        assert!(recipe.set.is_empty() && !recipe.args.concat().contains("env_key"));
    }
}
