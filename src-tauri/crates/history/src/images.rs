//! Attached images. Each is stored when it is attached, before its message is sent.

use rusqlite::{OptionalExtension, Row, params};

use crate::{Attachment, Error, History, Result};

impl History {
    /// Gives `attachment` back with its id.
    pub fn add_image(
        &mut self,
        chat: u32,
        attachment: Attachment,
        bytes: &[u8],
    ) -> Result<Attachment> {
        let change = self.0.transaction()?;
        let id = change.query_row(
            "INSERT INTO images (name, width, height, thumbnail, chat) VALUES (?1, ?2, ?3, ?4, ?5) RETURNING id",
            params![attachment.name, attachment.width, attachment.height, attachment.thumbnail, chat],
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
        self.0.execute("DELETE FROM images WHERE id = ?1 AND NOT is_sent", [id])?;
        Ok(())
    }

    pub fn attachment(&self, id: u32) -> Result<Attachment> {
        let attachment = |row: &Row| {
            Ok(Attachment {
                id,
                name: row.get(0)?,
                width: row.get(1)?,
                height: row.get(2)?,
                thumbnail: row.get(3)?,
            })
        };
        let select = "SELECT name, width, height, thumbnail FROM images WHERE id = ?1";
        self.0.query_row(select, [id], attachment).optional()?.ok_or(Error::Missing("image"))
    }
}
