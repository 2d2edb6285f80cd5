//! The window's conversations and their images, in one SQLite file. Each change is a transaction,
//! so a kill at any moment leaves every chat whole.

mod columns;
mod export;
mod files;
mod images;
mod schema;
#[cfg(test)]
mod tests;
mod tree;
mod types;
mod versions;

use rusqlite::{Connection, OptionalExtension, Row, params};

pub use files::{FileChoice, FileInfo, FileOutline, StoredFile};
pub use types::*;
pub use versions::{NewMessage, Version};

use self::columns::{Json, json};
use self::tree::Tree;

const MAX_TITLE_LENGTH: usize = 200;
/// The list shows this many chats; a search finds older ones.
const MAX_LISTED: usize = 500;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("The chat history cannot be used: {0}.")]
    Database(#[from] rusqlite::Error),
    #[error("The chat history cannot be used: {0}.")]
    File(#[from] std::io::Error),
    #[error("The chat history was written by a newer Perch (format {0}).")]
    Newer(u32),
    #[error("That {0} is no longer there.")]
    Missing(&'static str),
    #[error("A chat's name must be 1 to {MAX_TITLE_LENGTH} characters long.")]
    Title,
}

pub type Result<T> = std::result::Result<T, Error>;

/// With the folder of its attached files.
pub struct History(Connection, std::path::PathBuf);

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn changed_one(rows: usize) -> Result<()> {
    if rows == 0 { Err(Error::Missing("chat")) } else { Ok(()) }
}

impl History {
    /// The chats that hold every word of `query`, in any case, the most recent first.
    pub fn list(&self, query: &str) -> Result<Vec<ChatEntry>> {
        let mut statement = self.0.prepare(
            "SELECT id, title, updated, is_unseen FROM chats WHERE title != '' AND (?1 = '' OR has_words(?1,
                 title || ' ' || system_prompt || ' ' ||
                 coalesce((SELECT group_concat(text, ' ') FROM messages WHERE chat = chats.id), '') || ' ' ||
                 coalesce((SELECT group_concat(name, ' ') FROM files WHERE chat = chats.id AND is_sent), '') || ' ' ||
                 coalesce((SELECT group_concat(json_extract(step.value, '$.text'), ' ')
                           FROM replies, json_each(steps) AS step WHERE chat = chats.id), '')))
             ORDER BY updated DESC, id DESC LIMIT ?2",
        )?;
        let entry = |row: &Row| {
            Ok(ChatEntry {
                id: row.get(0)?,
                title: row.get(1)?,
                updated: row.get(2)?,
                is_unseen: row.get(3)?,
            })
        };
        Ok(statement
            .query_map(params![query.trim(), MAX_LISTED], entry)?
            .collect::<rusqlite::Result<_>>()?)
    }

    /// The chat that has no message yet. It is not listed, and keeps its draft like any other.
    pub fn blank_chat(&self) -> Result<u32> {
        let id = |row: &Row| row.get(0);
        Ok(match self.0.query_row("SELECT id FROM chats WHERE title = ''", [], id).optional()? {
            Some(blank) => blank,
            None => {
                self.0.query_row("INSERT INTO chats (title) VALUES ('') RETURNING id", [], id)?
            }
        })
    }

    /// With its last `count` exchanges.
    pub fn chat(&self, id: u32, count: usize) -> Result<Chat> {
        let tree = Tree::read(&self.0, id)?;
        let path = tree.path();
        let earlier = path.len().saturating_sub(count);
        let exchanges = path[earlier..].iter().map(|&own| tree.exchange(&self.0, own));
        let (exchanges, setback) = (exchanges.collect::<Result<_>>()?, self.setback(id)?);
        let chat = |row: &Row| {
            Ok(Chat {
                id,
                title: row.get(0)?,
                system_prompt: row.get(1)?,
                options: json(row, 2)?,
                draft: json(row, 3)?,
                earlier,
                exchanges,
                forgotten: tree.context_start(&path),
                setback,
            })
        };
        let select = "SELECT title, system_prompt, options, draft FROM chats WHERE id = ?1";
        self.0.query_row(select, [id], chat).optional()?.ok_or(Error::Missing("chat"))
    }

    /// The exchanges that the model sees, up to the message `last` or else to the chat's end.
    pub fn context(&self, chat: u32, last: Option<u32>) -> Result<Vec<Exchange>> {
        let tree = Tree::read(&self.0, chat)?;
        let mut path = tree.path();
        if let Some(last) = last {
            path.truncate(
                1 + path.iter().position(|&own| own == last).ok_or(Error::Missing("message"))?,
            );
        }
        path[tree.context_start(&path)..].iter().map(|&own| tree.exchange(&self.0, own)).collect()
    }

    /// Makes the model's context start at `message`, with `recap` in place of what came before.
    pub fn start_context(&self, message: u32, recap: &str) -> Result<()> {
        self.0.execute("UPDATE messages SET recap = ?2 WHERE id = ?1", params![message, recap])?;
        Ok(())
    }

    pub fn restore_context(&self, chat: u32) -> Result<()> {
        self.0.execute(
            "UPDATE messages SET recap = NULL WHERE chat = ?1 AND recap NOT NULL",
            [chat],
        )?;
        Ok(())
    }

    pub fn withhold_images(&self, chat: u32, withholds: bool) -> Result<()> {
        let update = "UPDATE messages SET withholds_images = ?2 WHERE chat = ?1 AND withholds_images != ?2 AND (images != '[]' OR files != '[]')";
        self.0.execute(update, params![chat, withholds])?;
        Ok(())
    }

    pub fn set_options(&self, id: u32, options: &ChatOptions) -> Result<()> {
        changed_one(
            self.0.execute(
                "UPDATE chats SET options = ?2 WHERE id = ?1",
                params![id, Json(options)],
            )?,
        )
    }

    pub fn set_draft(&self, id: u32, draft: &Draft) -> Result<()> {
        changed_one(
            self.0
                .execute("UPDATE chats SET draft = ?2 WHERE id = ?1", params![id, Json(draft)])?,
        )
    }

    pub fn set_unseen(&self, id: u32, is_unseen: bool) -> Result<()> {
        self.0.execute(
            "UPDATE chats SET is_unseen = ?2 WHERE id = ?1 AND is_unseen != ?2",
            params![id, is_unseen],
        )?;
        Ok(())
    }

    pub fn rename(&self, id: u32, title: &str) -> Result<()> {
        let title = one_line(title);
        if !(1..=MAX_TITLE_LENGTH).contains(&title.chars().count()) {
            return Err(Error::Title);
        }
        changed_one(
            self.0.execute("UPDATE chats SET title = ?2 WHERE id = ?1", params![id, title])?,
        )
    }

    pub fn set_system_prompt(&self, id: u32, text: &str) -> Result<()> {
        changed_one(
            self.0
                .execute("UPDATE chats SET system_prompt = ?2 WHERE id = ?1", params![id, text])?,
        )
    }

    /// Deletes the chat, its images and its files.
    pub fn delete(&self, id: u32) -> Result<()> {
        self.delete_files("chat = ?1", id)?;
        self.0.execute("DELETE FROM chats WHERE id = ?1", [id])?;
        // Otherwise SQLite's write-ahead log would keep the deleted text.
        Ok(self.0.execute_batch("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")?)
    }
}
