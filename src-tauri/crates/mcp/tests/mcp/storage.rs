use std::fs;
use std::os::unix::fs::PermissionsExt;

use perch_mcp::{McpChange, McpPair, McpTarget};
use serde_json::json;

use crate::{Fixture, assert_has};

fn with_file(text: &str) -> Fixture {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("mcp.json"), text).unwrap();
    Fixture::open(dir)
}

#[tokio::test]
async fn allowances_outlast_a_restart_and_end_with_the_command() {
    let first = with_file(
        r#"{"version": 1, "later": 1, "mcpServers": {"s": {"command": "true", "disabled": true, "later": 2}}}"#,
    );
    first.servers.allow("s", "go").await.unwrap();
    assert_has(first.servers.allow("t", "go").await.unwrap_err(), "no MCP server named “t”");
    let stored = first.stored();
    assert_eq!((&stored["later"], &stored["mcpServers"]["s"]["later"]), (&json!(1), &json!(2)));
    let file = fs::metadata(first.dir.path().join("mcp.json")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);

    let fixture = Fixture::open(first.dir);
    assert!(!fixture.servers.is_allowed("s", "other"));
    assert_has(fixture.call().await.unwrap_err(), "is off");
    for (line, stays_allowed) in [("true", true), ("true --other", false)] {
        let mut form = fixture.form();
        let env = vec![McpPair { name: "TOKEN".into(), value: "new".into() }];
        form.target = McpTarget::Stdio { command_line: line.into(), env, cwd: "".into() };
        fixture.change("s", McpChange::Edit { form });
        assert_eq!(fixture.servers.is_allowed("s", "go"), stays_allowed);
    }
}

#[test]
fn a_newer_file_is_left_alone() {
    let fixture = with_file(r#"{"version": 2}"#);
    assert_has(fixture.notices.lock().join(""), "newer Perch");
    assert_has(fixture.paste(r#"{"s": {"command": "true"}}"#).unwrap_err(), "newer Perch");
    assert_eq!(fixture.read("mcp.json"), r#"{"version": 2}"#);
}

#[test]
fn a_damaged_file_is_set_aside_and_reported_without_its_secrets() {
    let text = r#"{"version": 1, "mcpServers": {"s": {"command": "true", "env": "KEY=sesame"}}}"#;
    let fixture = with_file(text);
    let notice = fixture.notices.lock().join("");
    assert_has(&notice, "“s” needs \"env\"");
    assert!(!notice.contains("sesame"));
    assert_eq!(fixture.read("mcp.json.damaged-1"), text);
}
