use perch_mcp::{McpAddition, McpForm, McpTarget};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{Fixture, assert_has};

const ENTRY: &str = r#"{"command": "npx", "args": ["-y", "a b"], "disabled": true}"#;

fn pasted(text: impl ToString) -> Value {
    let fixture = Fixture::new();
    fixture.paste(text.to_string()).unwrap_or_else(|error| panic!("{}: {error}", text.to_string()));
    fixture.stored()["mcpServers"].clone()
}

#[test]
fn every_usual_wrapping_gives_the_same_server() {
    let expected = pasted(format!(r#"{{"s": {ENTRY}}}"#));
    assert_eq!(expected["s"]["args"], json!(["-y", "a b"]));
    for text in [
        r#"{"mcpServers": {"s": ENTRY}, "theme": "dark"}"#,
        r#"{"inputs": [], "servers": {"s": ENTRY}}"#,
        r#"{"mcp": {"servers": {"s": ENTRY}}}"#,
        r#""mcpServers": {"s": ENTRY}"#,
        r#""s": ENTRY, // cut from a file"#,
        "\u{feff}// mine\r\n{/* one */\u{a0}\"s\": ENTRY,}",
        "Add this:\n```json\n{\"s\": ENTRY}\n```\nThen restart.",
        r#"{"s": {"type": "stdio", "command": "npx -y 'a b'", "enabled": false}}"#,
        r#"{"name": "s", "command": "npx", "args": ["-y", "a b"], "disabled": true}"#,
    ] {
        assert_eq!(pasted(text.replace("ENTRY", ENTRY)), expected, "{text}");
    }
    assert_eq!(pasted(format!(r#"{{"servers": {ENTRY}}}"#))["servers"], expected["s"]);
}

#[test]
fn other_apps_fields_are_translated_and_allow_nothing() {
    let url = "http://127.0.0.1:1/mcp";
    let stored = pasted(json!({
        "a": {"type": "streamable-http", "url": url, "timeout": 30000, "disabled": true},
        "b": {"serverUrl": url, "headers": {"X-Team": 7}, "timeout": 90, "disabled": true,
            "alwaysAllow": ["go"], "autoApprove": ["go"], "allowed_tools": ["go"], "trust": true},
    }));
    assert_eq!(stored["a"]["timeout"], 30);
    let expected = json!({"url": url, "headers": {"X-Team": "7"}, "timeout": 90,
        "disabled": true, "allowed_tools": []});
    assert_eq!(stored["b"], expected);
}

#[test]
fn a_refusal_names_its_cause_and_adds_nothing() {
    let fixture = Fixture::new();
    let deep = "[".repeat(100_000);
    for (text, cause) in [
        ("", "Paste a JSON object"),
        ("[1]", "Paste a JSON object"),
        (&deep, "nesting depth"),
        ("{\n\"s\": {", "line 2"),
        ("{“s”: {}}", "straight quotes"),
        ("```\n{}\n```\n```\n{}\n```", "several code blocks"),
        (r#"{"mcpServers": {}}"#, "no servers"),
        (r#"{"mcpServers": []}"#, "must be an object"),
        (r#"{"mcpServers": {}, "servers": {}}"#, "both"),
        (r#"{"mcpServers": {}, "s": ENTRY}"#, "outside"),
        (ENTRY, "no name"),
        (r#"{" ": ENTRY}"#, "needs a name"),
        (r#"{"s": ENTRY, "s": ENTRY}"#, "twice"),
        (r#"{"a": ENTRY, "s": {"type": "sse", "url": "http://127.0.0.1:1"}}"#, "legacy SSE"),
        (r#"{"s": {"type": "ws", "url": "http://127.0.0.1:1"}}"#, "\"type\""),
        (r#"{"s": {"type": "http", "command": "true"}}"#, "no \"url\""),
        (r#"{"s": {"command": "true", "url": "http://127.0.0.1:1"}}"#, "both"),
        (r#"{"s": {"url": "localhost:1"}}"#, "http://"),
        (r#"{"s": {"url": "http://127.0.0.1:1", "headers": {"a b": ""}}}"#, "header"),
        (r#"{"s": {"command": "true", "args": "-y"}}"#, "\"args\" to be a list"),
        (r#"{"s": {"command": "true", "env": {"K": "${input:key}"}}}"#, "${input:key}"),
        (r#"{"s": {"command": "true", "envFile": ".env"}}"#, "envFile"),
        (r#"{"s": {"command": "true", "timeout": 0}}"#, "1 to 3600"),
        (r#"{"s": {"command": "true | true"}}"#, "without a shell"),
        (r#"{"s": {"command": "K=1 true"}}"#, "sets a variable"),
        (r#"{"s": {"command": "true 'a"}}"#, "not closed"),
    ] {
        assert_has(fixture.paste(text.replace("ENTRY", ENTRY)).unwrap_err(), cause);
    }
    assert_eq!(fixture.servers.list(), []);
}

#[test]
fn a_taken_name_loses_nothing() {
    let fixture = Fixture::new();
    let paste = |text: &str| fixture.paste(text.replace("ENTRY", ENTRY));
    paste(r#"{"s": ENTRY}"#).unwrap();
    let before = fixture.stored();
    assert_has(paste(r#"{"s": ENTRY}"#).unwrap_err(), "already been added");
    assert_has(paste(r#"{"a": ENTRY, "s": {"command": "true"}}"#).unwrap_err(), "named “s”");
    let target = McpTarget::Stdio { command_line: "true".into(), env: vec![], cwd: "".into() };
    let form = McpForm { name: " s ".into(), target, timeout: None };
    assert_has(fixture.servers.add(McpAddition::Form { form }).unwrap_err(), "named “s”");
    assert_eq!(fixture.stored(), before);
    paste(r#"{"s": ENTRY, "t": ENTRY}"#).unwrap();
    let form = McpForm { name: "t".into(), ..fixture.form() };
    let renamed = fixture.servers.change("s", perch_mcp::McpChange::Edit { form });
    assert_has(renamed.unwrap_err(), "named “t”");
    assert_eq!(fixture.servers.list().len(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_arguments_survive_a_paste_and_the_form(
        args in prop::collection::vec("[^$\0]{0,8}|[ '\"`\\\\|&;#~\n\u{a0}]{1,4}", 0..5),
        value in "[^$]{0,12}",
        fenced: bool,
    ) {
        let entry = json!({"command": "true", "args": args, "env": {"K": value}, "disabled": true});
        let text = json!({"mcpServers": {"s": entry}}).to_string();
        let fixture = Fixture::new();
        fixture.paste(if fenced { format!("```json\n{text}\n```") } else { text }).unwrap();
        fixture.change("s", perch_mcp::McpChange::Edit { form: fixture.form() });
        let stored = &fixture.stored()["mcpServers"]["s"];
        prop_assert_eq!((&stored["args"], &stored["env"]), (&entry["args"], &entry["env"]));
    }

    #[test]
    fn damaged_text_is_refused_in_a_sentence(at in 0..40usize, noise in "\\PC{0,6}|[{}\\[\\]\",:`]{1,6}") {
        let text = r#"{"mcpServers": {"s": {"type": "sse", "url": "x"}}}"#;
        let fixture = Fixture::new();
        let error = fixture.paste(format!("{}{noise}{}", &text[..at], &text[at..])).unwrap_err();
        prop_assert!(error.0.ends_with('.'));
        prop_assert_eq!(fixture.servers.list(), []);
    }
}
