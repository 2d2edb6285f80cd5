use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use perch_mcp::{McpChange, McpForm};
use serde_json::{Value, json};

use crate::{Fixture, INITIALIZED, LOG_MESSAGE, ONE_TOOL, assert_has};

const JSON: &str = "200 OK\r\nContent-Type: application/json";
const EVENTS: &str = "200 OK\r\nContent-Type: text/event-stream";

/// A server that needs a token, and answers the method `broken` with `head`, then `body` for ever.
fn serving(broken: &'static str, head: &'static str, body: String) -> Fixture {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/mcp?key=sesame", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let body = body.clone();
            thread::spawn(move || answer(stream, broken, head, &body));
        }
    });
    let fixture = Fixture::new();
    fixture.paste(json!({"s": {"url": url, "headers": {"Authorization": "Bearer t"}}})).unwrap();
    fixture
}

fn answer(mut stream: TcpStream, broken: &str, head: &str, body: &str) -> io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let headers: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length =
        headers.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let request: Value = serde_json::from_reader(reader.take(length.unwrap_or(0)))?;
    let mut send =
        |head, body: &str| write!(stream, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}");
    let result = match request["method"].as_str().unwrap_or_default() {
        _ if !headers.contains(&"authorization: Bearer t".into()) => return send("401 No", ""),
        method if method == broken => {
            send(head, "")?;
            while !body.is_empty() {
                stream.write_all(body.as_bytes())?;
            }
            return Ok(());
        }
        "initialize" => INITIALIZED,
        "tools/list" => ONE_TOOL,
        "tools/call" => r#"{"content":[{"type":"text","text":"done"}]}"#,
        _ => return send("202 Accepted", ""),
    };
    send(JSON, &format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, request["id"]))
}

#[tokio::test]
async fn a_call_carries_the_headers() {
    assert_eq!(serving("none", JSON, String::new()).call().await.unwrap().text, "done");
}

#[tokio::test]
async fn refusals_and_endless_bodies_are_reported_without_the_url() {
    let (filler, none) = ("x".repeat(1 << 16), String::new());
    let notifications = format!("data: {LOG_MESSAGE}\n\n");
    for (method, head, body, cause) in [
        ("initialize", "401 No\r\nWWW-Authenticate: Bearer", &none, "HTTP 401"),
        ("initialize", "405 No", &none, "legacy SSE"),
        ("initialize", "307 Go\r\nLocation: http://127.0.0.1:1/", &none, "redirects"),
        ("initialize", "200 OK\r\nContent-Type: text/html", &filler, "not MCP"),
        ("initialize", JSON, &filler, "more than 16 MB"),
        ("initialize", EVENTS, &filler, "more than 16 MB"),
        ("tools/call", "500 No", &filler, "HTTP 500"),
        ("tools/call", JSON, &filler, "more than 16 MB"),
        ("tools/call", EVENTS, &filler, "more than 16 MB"),
        ("tools/call", EVENTS, &none, "closed its connection"),
        ("tools/call", EVENTS, &notifications, "more than 10000 messages"),
    ] {
        let fixture = serving(method, head, body.clone());
        let error = fixture.call().await.unwrap_err().0;
        assert_has(&error, cause);
        assert!(!error.contains("sesame"), "{error}");
        assert_eq!(fixture.problem().await, error);
    }
}

#[tokio::test]
async fn a_stream_of_comments_is_not_progress() {
    let fixture = serving("tools/call", EVENTS, ": still here\n\n".repeat(100));
    fixture.change("s", McpChange::Edit { form: McpForm { timeout: Some(2), ..fixture.form() } });
    assert_has(fixture.call().await.unwrap_err(), "did not finish go in 2 seconds");
}
