//! Work that takes its steps between those of chats: embedding, reranking and transcribing.

use crate::{Result, Stage};

pub(crate) trait SideTask {
    const STAGE: Stage;

    fn is_cancelled(&self) -> bool;

    /// Takes one short step. Returns whether the task is done.
    fn advance(&mut self) -> Result<bool>;

    /// Frees its memory before it replies, so that the caller's next request can have it.
    fn close(self, outcome: Result<()>);
}
