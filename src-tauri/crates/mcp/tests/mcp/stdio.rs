use std::process::Command;

use perch_mcp::{McpChange, McpState};
use serde_json::{Value, json};

use crate::{Fixture, INITIALIZED, LOG_MESSAGE, ONE_TOOL, assert_has, until};

/// `list` and `call` are shell commands, which may use `reply JSON` and `$id`.
fn script(list: &str, call: &str) -> String {
    format!(
        r#"reply() {{ printf '{{"jsonrpc":"2.0","id":%s,"result":%s}}\n' "$id" "$1"; }}
        echo 'A banner that is not JSON'
        while read -r line; do
            echo "$line" >> received
            id=${{line#*\"id\":}}; id=${{id%%,*}}
            case $line in
                *'"initialize"'*) reply '{INITIALIZED}';;
                *tools/list*) {list};;
                *tools/call*) {call};;
            esac
        done"#
    )
}

fn calling(call: &str) -> String {
    script(&format!("reply '{ONE_TOOL}'"), call)
}

fn add(fixture: &Fixture, name: &str, script: &str, timeout: u32) {
    let entry = json!({"command": "sh", "args": ["-c", script], "env": {"OWN": "1"},
        "cwd": fixture.dir.path(), "timeout": timeout});
    fixture.paste(json!({name: entry})).unwrap();
}

fn running(script: &str, timeout: u32) -> Fixture {
    let fixture = Fixture::new();
    add(&fixture, "s", script, timeout);
    fixture
}

fn answering(result: Value) -> Fixture {
    let fixture = running(&calling(r#"reply "$(cat result)""#), 60);
    std::fs::write(fixture.dir.path().join("result"), result.to_string()).unwrap();
    fixture
}

fn listing(fixture: &Fixture, name: &str, tools: Vec<Value>) {
    std::fs::write(fixture.dir.path().join(name), json!({"tools": tools}).to_string()).unwrap();
    add(fixture, name, &script(&format!(r#"reply "$(cat '{name}')""#), ":"), 60);
}

fn tool(name: impl ToString) -> Value {
    json!({"name": name.to_string(), "inputSchema": {"type": "object"}})
}

fn is_alive(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&letter| letter != b'Z')
}

#[tokio::test]
async fn each_kind_of_content_becomes_text_an_image_or_a_note() {
    let content = json!([
        {"type": "text", "text": "<b>one</b>"},
        {"type": "resource", "resource": {"uri": "a:b", "text": "two"}},
        {"type": "image", "data": "AQI=", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "a:c", "blob": "Aw==", "mimeType": "image/png"}},
        {"type": "image", "data": "!", "mimeType": "image/png"},
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "a:d", "name": "d"},
        {"type": "hologram"},
    ]);
    let result = json!({"content": content, "structuredContent": {"n": 1}, "isError": true});
    let output = answering(result).call().await.unwrap();
    let lines = [
        "<b>one</b>",
        "two",
        "[An image was left out: it is not valid base64.]",
        "[Content of type audio/wav was left out.]",
        "[Link: a:d]",
        "[Content of type hologram was left out.]",
        r#"{"n":1}"#,
    ];
    assert_eq!(output.text, lines.join("\n"));
    assert_eq!((output.images, output.is_error), (vec![vec![1, 2], vec![3]], true));

    for (text, structured) in [("3", json!({"result": 3})), (r#"{ "n": 1 }"#, json!({"n": 1}))] {
        let twice =
            json!({"content": [{"type": "text", "text": text}], "structuredContent": structured});
        assert_eq!(answering(twice).call().await.unwrap().text, text);
    }
}

#[tokio::test]
async fn a_large_result_is_cut_with_a_note() {
    let mut content = vec![json!({"type": "image", "data": "AA==", "mimeType": "image/png"}); 11];
    content.push(json!({"type": "text", "text": "€".repeat(20_000)}));
    let output = answering(json!({"content": content})).call().await.unwrap();
    assert!(output.text.len() < 33 << 10);
    assert_has(&output.text, "first 32 KB, of 59 KB.]\n[Only the first 8 of 11 images");
    assert_eq!(output.images.len(), 8);
}

#[tokio::test]
async fn a_protocol_error_goes_to_the_model_and_the_server_stays() {
    let error =
        r#"printf '{"jsonrpc":"2.0","id":%s,"error":{"code":-32602,"message":"Bad a"}}\n' $id"#;
    let fixture = running(&calling(error), 60);
    let output = fixture.call().await.unwrap();
    assert_eq!((output.text.as_str(), output.is_error), ("Bad a", true));
    let unknown = fixture.servers.call("s", "other", Default::default()).await;
    assert_has(unknown.unwrap_err(), "no tool named other");
    assert_eq!(fixture.problem().await, "");
}

#[tokio::test]
async fn names_are_valid_and_unique_and_a_request_is_never_too_large() {
    let fixture = Fixture::new();
    let long = "x".repeat(70);
    let huge = json!({"name": "huge", "inputSchema": {"description": "x".repeat(128 << 10)}});
    let tools = ["only", "go", "a.b", "a b", &long, &format!("{long}y")].map(tool);
    listing(&fixture, "a", tools.into_iter().chain([huge]).collect());
    listing(&fixture, "b é", vec![tool("go")]);
    listing(&fixture, "c", (0..510).map(tool).collect());
    listing(&fixture, "d", (0..513).map(tool).collect());
    let offer = fixture.servers.offer().await;
    let names: Vec<_> = offer.tools.iter().map(|tool| tool.name.as_str()).collect();
    let cut = [format!("a_{}", &long[..62]), format!("a_{}_2", &long[..58])];
    assert_eq!(names, ["a_a_b", "a_a_b_2", "a_go", "only", &cut[0], &cut[1], "b___go"]);
    assert_has(&offer.problems[0], "“c” is left out");
    assert_has(&offer.problems[1], "“d” listed more than 512 tools");
    assert_has(format!("{:?}", fixture.state()), "“huge” is left out: its schema");
}

#[tokio::test]
async fn a_changed_tool_list_is_read_again() {
    let list = format!(r#"if [ $done ]; then reply '{{"tools":[]}}'; else reply '{ONE_TOOL}'; fi"#);
    let call = r#"done=1; echo '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'; reply '{"content":[]}'"#;
    let fixture = running(&script(&list, call), 60);
    fixture.call().await.unwrap();
    until(|| fixture.state() == McpState::Ready { tools: vec![], left_out: vec![] }).await;
}

#[tokio::test]
async fn a_server_that_cannot_start_is_reported_once_and_tried_again_on_restart() {
    let fixture = running("echo x >> starts; seq 100 >&2; exit 7", 60);
    for _ in 0..2 {
        assert_eq!(fixture.problem().await, "The MCP server “s” quit with exit code 7.");
    }
    let McpState::Failed { stderr, .. } = fixture.state() else { panic!("it did not fail") };
    assert!(stderr.starts_with("89\n") && stderr.ends_with("\n100"), "{stderr}");
    fixture.change("s", McpChange::Restart);
    assert_has(fixture.problem().await, "exit code 7");
    assert_eq!(fixture.read("starts"), "x\nx\n");

    fixture.paste(json!({"t": {"command": "perch-has-no-such-command"}})).unwrap();
    assert_has(fixture.problem().await, "perch-has-no-such-command was not found");
}

#[tokio::test]
async fn hangs_and_floods_at_the_start_are_stopped() {
    let pages = script(r#"reply '{"tools":[],"nextCursor":"'$id'"}'"#, ":");
    for (script, timeout, cause) in [
        ("sleep 600", 1, "did not start in 1 second"),
        ("cat /dev/zero", 3600, "a message of more than 16 MB"),
        ("yes", 3600, "more than 10000 messages"),
        ("cat /dev/zero >&2", 3600, "more than 16 MB to stderr"),
        (&pages, 3600, "more than 100 pages"),
    ] {
        assert_has(running(script, timeout).problem().await, cause);
    }
}

#[tokio::test]
async fn a_call_that_crashes_or_floods_stops_the_server() {
    let pings = r#"seq 9000 | sed 's/.*/{"jsonrpc":"2.0","id":&,"method":"ping"}/'; sleep 600"#;
    for (call, cause) in [
        ("exit 3", "quit with exit code 3"),
        ("sleep 600 & exit 4", "quit with exit code 4"),
        ("cat /dev/zero", "a message of more than 16 MB"),
        (&format!("yes '{LOG_MESSAGE}'"), "more than 10000 messages"),
        (pings, "left its messages unread"),
    ] {
        let fixture = running(&calling(call), 60);
        assert_has(fixture.call().await.unwrap_err(), cause);
        assert_has(fixture.problem().await, cause);
    }
}

#[tokio::test]
async fn progress_extends_a_call_and_silence_ends_it() {
    let call = r#"token=${line#*progressToken\":}; token=${token%%[,\}]*}
        [ $called ] || { for step in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 0.2
            echo '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":'$token',"progress":'$step'}}'
        done; reply '{"content":[]}'; }; called=1"#;
    let fixture = running(&calling(call), 2);
    fixture.call().await.unwrap();
    assert_has(fixture.call().await.unwrap_err(), "did not finish go in 2 seconds");
    assert_has(fixture.problem().await, "did not finish go");
}

#[tokio::test]
async fn dropping_a_call_cancels_it_and_keeps_the_server() {
    let fixture = running(&calling(":"), 60);
    tokio::select! {
        answer = fixture.call() => panic!("{answer:?}"),
        () = until(|| fixture.read("received").contains("tools/call")) => {}
    }
    until(|| fixture.read("received").contains("notifications/cancelled")).await;
    assert_eq!(fixture.problem().await, "");
}

#[tokio::test]
async fn a_server_gets_a_small_environment_and_its_children_end_with_it() {
    let script = format!("trap '' TERM; env > env; sleep 600 & echo $! > child; {}", calling(":"));
    for change in [Some(McpChange::Switch { on: false }), Some(McpChange::Remove), None] {
        let fixture = running(&script, 60);
        assert_eq!(fixture.problem().await, "");
        let (env, child) = (fixture.read("env"), fixture.read("child"));
        // Cargo gives the test itself this variable.
        assert!(env.contains("OWN=1") && !env.contains("CARGO_PKG_NAME"));
        assert_has(env, "/opt/homebrew/bin");
        assert!(is_alive(&child));
        let end = async {
            until(|| fixture.read("received").contains("tools/call")).await;
            match change {
                Some(change) => fixture.change("s", change),
                None => fixture.servers.shut_down().await,
            }
        };
        assert_has(tokio::join!(fixture.call(), end).0.unwrap_err(), "was stopped");
        until(|| !is_alive(&child)).await;
        assert!(fixture.servers.offer().await.tools.is_empty());
    }
}
