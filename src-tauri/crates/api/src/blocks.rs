//! A reply as the blocks that protocols report: reasoning, text and calls, one open at a time.

use perch_pool::Delta;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Content {
    Reasoning,
    Text,
    /// By its function's name.
    Call(String),
}

#[derive(Debug)]
pub(crate) struct Block {
    /// Random digits, to which each protocol adds its prefix.
    pub id: String,
    pub content: Content,
    /// For a call, its arguments as JSON.
    pub text: String,
    /// A call that did not parse in the end. The next block has it as text.
    pub is_broken: bool,
}

/// Each names a block by its index.
pub(crate) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Debug, Default)]
pub(crate) struct Blocks(pub Vec<Block>);

pub(crate) fn random_id() -> String {
    format!("{:024x}", fastrand::u128(..) >> 32)
}

pub(crate) fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

impl Blocks {
    /// Of a reply that nobody has seen yet, so a broken call can be left out.
    pub fn whole(deltas: Vec<Delta>) -> Self {
        let mut blocks = Self::default();
        for delta in deltas {
            blocks.apply(delta);
            blocks.0.pop_if(|block| block.is_broken);
        }
        blocks
    }

    pub fn apply(&mut self, delta: Delta) -> Vec<Change> {
        let is_new = |content: &Content| self.0.last().is_none_or(|last| last.content != *content);
        let (opens, text) = match delta {
            Delta::Reasoning(text) => (Some(Content::Reasoning).filter(is_new), text),
            Delta::Text(text) => (Some(Content::Text).filter(is_new), text),
            Delta::Call(name) => (Some(Content::Call(name)), String::new()),
            Delta::Arguments(text) => (None, text),
            Delta::CallBroken => {
                self.0.last_mut().into_iter().for_each(|call| call.is_broken = true);
                return Vec::new();
            }
        };
        let mut changes = Vec::new();
        if let Some(content) = opens {
            changes.extend(self.close().into_iter().chain([Change::Opened(self.0.len())]));
            self.0.push(Block { id: random_id(), content, text: String::new(), is_broken: false });
        }
        if let Some(last) = self.0.last_mut().filter(|_| !text.is_empty()) {
            last.text.push_str(&text);
            changes.push(Change::Grew(self.0.len() - 1, text));
        }
        changes
    }

    pub fn close(&self) -> Option<Change> {
        self.0.len().checked_sub(1).map(Change::Closed)
    }

    pub fn joined(&self, content: &Content) -> String {
        self.0
            .iter()
            .filter(|block| block.content == *content)
            .map(|block| block.text.as_str())
            .collect()
    }
}
