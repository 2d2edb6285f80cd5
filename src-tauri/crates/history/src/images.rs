//! Attached images. Each is stored when it is attached, before its message is sent.

use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::{Attachment, Error, History, Result};

impl History {
    /// Gives `attachment` back with its id.
    pub fn add_image(&mut self, attachment: Attachment, bytes: &[u8]) -> Result<Attachment> {
        let change = self.0.transaction()?;
        let id = change.query_row(
            "INSERT INTO images (name, width, height, thumbnail) VALUES (?1, ?2, ?3, ?4) RETURNING id",
            params![attachment.name, attachment.width, attachment.height, attachment.thumbnail],
            |row| row.get(0),
        )?;
        change.execute("INSERT INTO image_files VALUES (?1, ?2)", params![id, bytes])?;
        change.commit()?;
        Ok(Attachment { id, ..attachment })
    }

    /// The file as it was attached.
    pub fn image(&self, id: u32) -> Result<Vec<u8>> {
        let found =
            self.0.query_row("SELECT bytes FROM image_files WHERE image = ?1", [id], |row| {
                row.get(0)
            });
        found.optional()?.ok_or(Error::Missing("image"))
    }

    /// Deletes an image that was attached but not sent.
    pub fn discard_image(&self, id: u32) -> Result<()> {
        self.0.execute("DELETE FROM images WHERE id = ?1 AND chat IS NULL", [id])?;
        Ok(())
    }

    pub(crate) fn attachments(
        &self,
        chat: u32,
        position: u32,
    ) -> rusqlite::Result<Vec<Attachment>> {
        let mut statement = self.0.prepare_cached(
            "SELECT id, name, width, height, thumbnail FROM images WHERE chat = ?1 AND position = ?2 ORDER BY rank",
        )?;
        let attachment = |row: &Row| {
            Ok(Attachment {
                id: row.get(0)?,
                name: row.get(1)?,
                width: row.get(2)?,
                height: row.get(3)?,
                thumbnail: row.get(4)?,
            })
        };
        statement.query_map([chat, position], attachment)?.collect()
    }
}

/// Gives the message at `position` these images, and deletes those of the messages that it
/// replaced.
pub(crate) fn assign(change: &Connection, chat: u32, position: u32, ids: &[u32]) -> Result<()> {
    change.execute(
        "UPDATE images SET position = NULL WHERE chat = ?1 AND position >= ?2",
        [chat, position],
    )?;
    for (rank, id) in ids.iter().enumerate() {
        let claim = "UPDATE images SET chat = ?1, position = ?2, rank = ?3 WHERE id = ?4 AND position IS NULL";
        if change.execute(claim, params![chat, position, rank, id])? == 0 {
            return Err(Error::Missing("image"));
        }
    }
    change.execute("DELETE FROM images WHERE chat = ?1 AND position IS NULL", [chat])?;
    Ok(())
}
