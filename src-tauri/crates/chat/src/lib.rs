//! The window's conversations. Every change to one is an [`Action`] that names its chat, replies
//! run here whether or not anyone watches, and the window only shows what it is given.

mod actions;
mod calls;
mod files;
mod images;
mod live;
mod prompt;
mod room;
mod run;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_history::{Chat, ChatEntry, History};
use perch_mcp::Servers;
use perch_pool::{Code, Pool, Result, Topic, blocking};
use serde::Serialize;
use specta::Type;

pub use actions::{Action, Remedy};
pub use calls::Approval;
pub use files::Attached;
pub use live::LiveReply;

use self::live::Run;

/// The notice that a reply went without some servers' tools.
pub const FAILED_SERVERS: Topic = Topic::Feature("MCP servers");

/// Tells the window to look again.
#[derive(Debug, Clone, Copy, Serialize, Type)]
pub struct Change {
    pub chat: u32,
    /// Only the replies that are being written have changed.
    pub is_growth: bool,
}

#[derive(Debug, Clone, Serialize, Type)]
pub struct ChatView {
    pub chat: Chat,
    /// `None` unless the chat is being answered. These are newer than the same replies in `chat`.
    pub live: Option<Vec<LiveReply>>,
}

#[derive(Debug, Clone, Serialize, Type)]
pub struct ListedChat {
    pub entry: ChatEntry,
    pub is_running: bool,
    pub needs_approval: bool,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Chats(Arc<Shared>);

struct Shared {
    pool: Pool,
    servers: Servers,
    history: Mutex<History>,
    /// By chat.
    runs: Mutex<HashMap<u32, Run>>,
    in_view: Mutex<Option<u32>>,
    /// Tells transcriptions that their files may be gone.
    files_deleted: tokio::sync::watch::Sender<()>,
    on_change: Box<dyn Fn(Change) + Send + Sync>,
}

impl Chats {
    /// The chat works even if its file does not.
    pub fn open(
        pool: &Pool,
        servers: Servers,
        on_change: impl Fn(Change) + Send + Sync + 'static,
    ) -> perch_history::Result<Self> {
        let history = match History::open(&pool.home().join("chats.sqlite")) {
            Ok((history, None)) => history,
            Ok((history, Some(aside))) => {
                let aside = aside.display();
                pool.notifier()
                    .post(format!("The chat history is damaged. It was set aside as {aside}."));
                history
            }
            Err(error) => {
                pool.notifier()
                    .post(format!("{error} It is left as it is, and new chats will not be kept."));
                History::in_memory()?
            }
        };
        Ok(Self(Arc::new(Shared {
            pool: pool.clone(),
            servers,
            history: Mutex::new(history),
            runs: Mutex::default(),
            in_view: Mutex::default(),
            files_deleted: Default::default(),
            on_change: Box::new(on_change),
        })))
    }

    /// Runs `work` off the async threads.
    pub async fn stored<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut History) -> perch_history::Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        let outcome = blocking(move || work(&mut shared.history.lock())).await?;
        outcome.map_err(|error| Code::StorageError.because(error.to_string()))
    }

    pub async fn list(&self, query: String) -> Result<Vec<ListedChat>> {
        let entries = self.stored(move |history| history.list(&query)).await?;
        let runs = self.0.runs.lock();
        let listed = |entry: ChatEntry| {
            let run = runs.get(&entry.id);
            ListedChat {
                entry,
                is_running: run.is_some(),
                needs_approval: run.is_some_and(Run::needs_approval),
            }
        };
        Ok(entries.into_iter().map(listed).collect())
    }

    /// With its last `count` exchanges. No id gives the chat that has no message yet.
    pub async fn view(&self, id: Option<u32>, count: usize) -> Result<ChatView> {
        // A run stores its replies before it ends, so in this order none is caught half way.
        let live = id.and_then(|id| self.live(id));
        let read = move |history: &mut History| {
            history.chat(id.map_or_else(|| history.blank_chat(), Ok)?, count)
        };
        Ok(ChatView { chat: self.stored(read).await?, live })
    }

    /// Says which chat the user can see, if any. A reply that ends in another is marked unseen.
    pub async fn watch(&self, chat: Option<u32>) -> Result<()> {
        *self.0.in_view.lock() = chat;
        let Some(chat) = chat else { return Ok(()) };
        self.stored(move |history| history.set_unseen(chat, false)).await
    }

    fn changed(&self, chat: u32) {
        (self.0.on_change)(Change { chat, is_growth: false });
    }
}
