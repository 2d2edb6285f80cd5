//! OpenCode, on Chat Completions. The configuration in its variable beats the user's files.

use serde_json::{Map, Value, json};

use crate::{Agent, Environment, Recipe, Target};

const VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
/// Configurations are merged, so a `perch` provider of the user's own would leave its options here.
const PROVIDER: &str = "perch_launch";
/// A model that the user has set for one of these would beat `model`.
const BUILT_IN_AGENTS: [&str; 7] =
    ["build", "plan", "general", "explore", "compaction", "summary", "title"];

pub fn recipe(target: &Target, inherited: &Environment) -> Result<Recipe, String> {
    let mut config = match inherited.get(VARIABLE).filter(|text| !text.trim().is_empty()) {
        None => json!({}),
        Some(text) => serde_json::from_str(text).map(Value::Object).map_err(|error| {
            format!("{VARIABLE} is not a plain JSON object ({error}); correct it or unset it")
        })?,
    };
    let name = format!("{PROVIDER}/{}", target.model);
    merge(&mut config, own_config(target, &name));
    let mut text = config.to_string();
    for own in [&name, &target.model, target.key_or_placeholder()] {
        text = without_substitution(&text, own);
    }
    let program = Agent::OpenCode.program();
    Ok(Recipe { program, set: vec![(VARIABLE, text)], unset: &[], args: Vec::new() })
}

fn own_config(target: &Target, name: &str) -> Value {
    let input: &[_] = if target.sees_images { &["text", "image"] } else { &["text"] };
    let agents: Map<_, _> =
        BUILT_IN_AGENTS.iter().map(|&agent| (agent.into(), json!({"model": name}))).collect();
    json!({
        "model": name,
        "small_model": name,
        "enabled_providers": [PROVIDER],
        "provider": {PROVIDER: {
            "name": "Perch",
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": target.openai_url(), "apiKey": target.key_or_placeholder()},
            "models": {&target.model: {
                "attachment": target.sees_images,
                "modalities": {"input": input, "output": ["text"]},
                // OpenCode takes a context of 0 as unknown.
                "limit": {
                    "context": target.context_window.unwrap_or(0),
                    "output": target.longest_reply(),
                },
            }},
        }},
        "agent": agents,
    })
}

fn merge(under: &mut Value, over: Value) {
    match (under, over) {
        (Value::Object(under), Value::Object(over)) => {
            for (key, value) in over {
                merge(under.entry(key).or_insert(Value::Null), value);
            }
        }
        (under, over) => *under = over,
    }
}

/// OpenCode replaces `{env:NAME}` and `{file:PATH}` before it parses the JSON. This hides them in
/// the string `own`, and leaves those that the user wrote.
fn without_substitution(json: &str, own: &str) -> String {
    let literal = Value::from(own).to_string();
    let hidden = literal.replace("{env:", r"\u007benv:").replace("{file:", r"\u007bfile:");
    json.replace(&literal, &hidden)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::target;

    fn config(target: &Target, inherited: &str) -> Result<String, String> {
        let inherited = Environment::from([(VARIABLE.into(), inherited.into())]);
        recipe(target, &inherited).map(|mut recipe| recipe.set.remove(0).1)
    }

    proptest! {
        #[test]
        fn names_and_keys_stay_text(
            model in r#"(\{env:|\{file:|[a"\\}/\n]){1,6}"#,
            key in r#"(\{env:|\{file:|[a"\\}]){1,6}"#,
        ) {
            let text = config(&Target { api_key: Some(key.clone()), ..target(&model) }, "").unwrap();
            let is_substituted = text.contains("{env:") || text.contains("{file:");
            prop_assert!(!is_substituted);
            let parsed: Value = serde_json::from_str(&text).unwrap();
            let provider = &parsed["provider"][PROVIDER];
            prop_assert_eq!(&provider["options"]["apiKey"], &json!(key));
            prop_assert_eq!(&provider["models"][&model]["limit"]["context"], &json!(65_536));
        }
    }

    #[test]
    fn an_inherited_configuration_keeps_all_but_its_models() {
        let theirs = r#"{"model": "a/b", "agent": {"plan": {"prompt": "{file:plan.md}"}}}"#;
        let text = config(&target("qwen"), theirs).unwrap();
        assert!(text.contains(r#""plan":{"prompt":"{file:plan.md}","model":"perch_launch/qwen"}"#));
        assert!(!text.contains("a/b"));
        assert!(config(&target("qwen"), "[]").unwrap_err().contains(VARIABLE));
    }
}
