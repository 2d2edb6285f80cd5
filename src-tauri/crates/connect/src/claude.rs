//! Claude Code, on the Messages API. It has no switch for images, so Perch stands a placeholder in
//! for one that the model cannot see.

use serde_json::{Map, Value, json};

use crate::{Agent, Recipe, TIMEOUT_MS, Target};

/// Background work and subagents ask for Anthropic's models by tier, so each tier is this model.
const MODELS: [&str; 6] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

const OTHER_PROVIDERS: &[&str] = &[
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];

pub fn recipe(target: &Target) -> Recipe {
    let window = target.context_window.map(|window| ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", window));
    let limits = window.into_iter().chain([
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", target.longest_reply()),
        ("API_TIMEOUT_MS", TIMEOUT_MS),
    ]);
    let limits: Vec<_> = limits.map(|(name, limit)| (name, limit.to_string())).collect();
    let mut set = vec![
        ("ANTHROPIC_BASE_URL", target.url.clone()),
        ("ANTHROPIC_AUTH_TOKEN", target.key_or_placeholder().into()),
        // Without it, `env` in a settings file beats the address, the key and the models given here.
        ("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1".into()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", TIMEOUT_MS.to_string()),
    ];
    set.extend(MODELS.map(|name| (name, target.model.clone())));
    // A settings file can still change the limits, unless they come in `--settings`. They are
    // variables too, because a `--settings` of the user's own replaces this one.
    let env: Map<_, Value> =
        limits.iter().map(|(name, limit)| (name.to_string(), json!(limit))).collect();
    set.extend(limits);
    Recipe {
        program: Agent::Claude.program(),
        set,
        unset: OTHER_PROVIDERS,
        args: vec!["--settings".into(), json!({"env": env}).to_string()],
    }
}
