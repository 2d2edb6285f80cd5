//! The window's conversations and their images, in one SQLite file. Each change is a transaction,
//! so a kill at any moment leaves every chat whole.

mod export;
mod images;
mod schema;
#[cfg(test)]
mod tests;
mod types;

use rusqlite::{Connection, OptionalExtension, Row, params};

pub use types::{Attachment, Chat, ChatEntry, Ending, Exchange, NewMessage, Reply, ReplySummary};

const MAX_TITLE_LENGTH: usize = 200;
const FIRST_TITLE_LENGTH: usize = 60;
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

pub struct History(Connection);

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
            "SELECT id, title, updated FROM chats WHERE ?1 = '' OR has_words(?1, title || ' ' || system_prompt || ' ' ||
                 coalesce((SELECT group_concat(text || ' ' || reply, ' ') FROM exchanges WHERE chat = chats.id), ''))
             ORDER BY updated DESC, id DESC LIMIT ?2",
        )?;
        let entry =
            |row: &Row| Ok(ChatEntry { id: row.get(0)?, title: row.get(1)?, updated: row.get(2)? });
        Ok(statement
            .query_map(params![query.trim(), MAX_LISTED], entry)?
            .collect::<rusqlite::Result<_>>()?)
    }

    pub fn chat(&self, id: u32) -> Result<Chat> {
        let mut statement = self.0.prepare(
            "SELECT position, text, withholds_images, model, reasoning, reply, summary, failure
             FROM exchanges WHERE chat = ?1 ORDER BY position",
        )?;
        let exchange = |row: &Row| {
            let summary: Option<String> = row.get(6)?;
            Ok(Exchange {
                images: self.attachments(id, row.get(0)?)?,
                text: row.get(1)?,
                withholds_images: row.get(2)?,
                reply: Reply {
                    model: row.get(3)?,
                    reasoning: row.get(4)?,
                    text: row.get(5)?,
                    summary: summary.and_then(|summary| serde_json::from_str(&summary).ok()),
                    failure: row.get(7)?,
                },
            })
        };
        let exchanges = statement.query_map([id], exchange)?.collect::<rusqlite::Result<_>>()?;
        let chat =
            |row: &Row| Ok(Chat { id, title: row.get(0)?, system_prompt: row.get(1)?, exchanges });
        let found =
            self.0.query_row("SELECT title, system_prompt FROM chats WHERE id = ?1", [id], chat);
        found.optional()?.ok_or(Error::Missing("chat"))
    }

    /// Stores `message` as the chat's last, with no reply yet. Returns the chat's id.
    pub fn put_message(&mut self, message: &NewMessage) -> Result<u32> {
        let change = self.0.transaction()?;
        let chat = match message.chat {
            Some(id) => id,
            None => {
                let title = format!("{:.FIRST_TITLE_LENGTH$}", one_line(&message.text));
                let title = if title.is_empty() { "Images" } else { &title };
                change.query_row(
                    "INSERT INTO chats (title) VALUES (?1) RETURNING id",
                    [title],
                    |row| row.get(0),
                )?
            }
        };
        changed_one(change.execute(
            "UPDATE chats SET system_prompt = ?2, updated = unixepoch() WHERE id = ?1",
            params![chat, message.system_prompt],
        )?)?;
        let place = params![chat, message.position];
        change.execute("DELETE FROM exchanges WHERE chat = ?1 AND position >= ?2", place)?;
        change.execute(
            "INSERT INTO exchanges (chat, position, text, model) VALUES (?1, ?2, ?3, ?4)",
            params![chat, message.position, message.text, message.model],
        )?;
        for (position, withholds) in message.withheld.iter().enumerate() {
            change.execute(
                "UPDATE exchanges SET withholds_images = ?3 WHERE chat = ?1 AND position = ?2",
                params![chat, position, withholds],
            )?;
        }
        images::assign(&change, chat, message.position, &message.images)?;
        change.commit()?;
        Ok(chat)
    }

    /// Call as the reply grows, and at its end. The chat may have been deleted meanwhile.
    pub fn put_reply(&self, chat: u32, position: u32, reply: &Reply) -> Result<()> {
        let summary = reply.summary.as_ref().map(|summary| serde_json::json!(summary).to_string());
        self.0.execute(
            "UPDATE exchanges SET model = ?3, reasoning = ?4, reply = ?5, summary = ?6, failure = ?7
             WHERE chat = ?1 AND position = ?2",
            params![chat, position, reply.model, reply.reasoning, reply.text, summary, reply.failure],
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

    /// Deletes the chat and its images.
    pub fn delete(&self, id: u32) -> Result<()> {
        self.0.execute("DELETE FROM chats WHERE id = ?1", [id])?;
        // Otherwise SQLite's write-ahead log would keep the deleted text.
        Ok(self.0.execute_batch("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")?)
    }
}
