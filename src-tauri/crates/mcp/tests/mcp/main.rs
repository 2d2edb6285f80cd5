//! The crate through its public API, with servers that are shell scripts or local listeners.

mod http;
mod paste;
mod stdio;
mod storage;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use perch_mcp::{Error, McpAddition, McpChange, McpForm, McpState, Servers};
use perch_settings::Home;
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::timeout;

/// It only ends a test that would hang.
const DEADLINE: Duration = Duration::from_secs(120);
const INITIALIZED: &str = r#"{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"s","version":"1"}}"#;
const ONE_TOOL: &str = r#"{"tools":[{"name":"go","inputSchema":{"type":"object"}}]}"#;
const LOG_MESSAGE: &str =
    r#"{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":1}}"#;

struct Fixture {
    servers: Servers,
    dir: TempDir,
    notices: Arc<Mutex<Vec<String>>>,
}

impl Fixture {
    fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap())
    }

    fn open(dir: TempDir) -> Self {
        let notices = Arc::<Mutex<Vec<_>>>::default();
        let posted = notices.clone();
        let home = Home::at(dir.path()).unwrap();
        let servers = Servers::open(&home, Arc::new(move |text| posted.lock().push(text)));
        Self { servers, dir, notices }
    }

    fn paste(&self, text: impl ToString) -> Result<(), Error> {
        self.servers.add(McpAddition::Paste { text: text.to_string() })
    }

    fn change(&self, name: &str, change: McpChange) {
        self.servers.change(name, change).unwrap();
    }

    fn form(&self) -> McpForm {
        self.servers.list().remove(0).form
    }

    fn state(&self) -> McpState {
        self.servers.list().remove(0).state
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.dir.path().join(name)).unwrap_or_default()
    }

    fn stored(&self) -> Value {
        serde_json::from_str(&self.read("mcp.json")).unwrap()
    }

    async fn problem(&self) -> String {
        timeout(DEADLINE, self.servers.offer()).await.unwrap().problems.join("\n")
    }

    async fn call(&self) -> Result<perch_mcp::Output, Error> {
        self.servers.call("s", "go", Default::default()).await
    }
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(DEADLINE, wait).await.unwrap();
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
