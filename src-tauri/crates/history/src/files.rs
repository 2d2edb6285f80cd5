//! Attached documents, recordings and videos. A video may be larger than SQLite can hold, so their
//! bytes are files in a folder of their own.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use specta::Type;

use crate::columns::{Json, json};
use crate::{Error, History, Result};

/// What a file was found to hold when it was attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct FileOutline {
    pub size_bytes: u64,
    /// Of a document.
    pub pages: Option<usize>,
    /// Of a video.
    pub seconds: Option<f64>,
    /// Scanned pages, figures or frames.
    pub has_pictures: bool,
    pub has_sound: bool,
}

/// What of a file the user has chosen to send.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, Type)]
pub struct FileChoice {
    /// As in `1-5, 8`. `None` is all.
    pub pages: Option<String>,
    pub is_text_only: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Type)]
pub struct FileInfo {
    pub id: u32,
    pub name: String,
    pub outline: FileOutline,
    pub choice: FileChoice,
    /// Of its sound, once that is transcribed.
    pub transcript: Option<String>,
}

#[derive(Debug, Clone)]
pub struct StoredFile {
    pub info: FileInfo,
    pub path: PathBuf,
    /// Its format and its hash, which the history only keeps.
    pub facts: Value,
}

/// Gives the file's name.
pub(crate) fn claim_file(change: &Connection, chat: u32, file: u32) -> Result<String> {
    let update = "UPDATE files SET is_sent = 1 WHERE chat = ?1 AND id = ?2 RETURNING name";
    change
        .query_row(update, [chat, file], |row| row.get(0))
        .optional()?
        .ok_or(Error::Missing("file"))
}

impl History {
    /// Where a file's bytes are to be put before [`Self::add_file`].
    pub fn folder(&self) -> Result<&Path> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.1)?;
        Ok(&self.1)
    }

    pub fn add_file(
        &self,
        chat: u32,
        StoredFile { info, path, facts }: StoredFile,
    ) -> Result<FileInfo> {
        let stored_as = path.file_name().unwrap_or_default().to_string_lossy();
        let id = self.0.query_row(
            "INSERT INTO files (chat, name, stored_as, facts, outline, choice) VALUES (?1, ?2, ?3, ?4, ?5, ?6) RETURNING id",
            params![chat, info.name, stored_as, Json(facts), Json(&info.outline), Json(&info.choice)],
            |row| row.get(0),
        )?;
        Ok(FileInfo { id, ..info })
    }

    pub fn file(&self, id: u32) -> Result<StoredFile> {
        let file = |row: &Row| {
            let (name, outline, choice) = (row.get(0)?, json(row, 1)?, json(row, 2)?);
            let info = FileInfo { id, name, outline, choice, transcript: row.get(3)? };
            Ok(StoredFile {
                info,
                path: self.1.join(row.get::<_, String>(4)?),
                facts: json(row, 5)?,
            })
        };
        let select =
            "SELECT name, outline, choice, transcript, stored_as, facts FROM files WHERE id = ?1";
        self.0.query_row(select, [id], file).optional()?.ok_or(Error::Missing("file"))
    }

    pub fn set_file_choice(&self, id: u32, choice: &FileChoice) -> Result<()> {
        self.0.execute("UPDATE files SET choice = ?2 WHERE id = ?1", params![id, Json(choice)])?;
        Ok(())
    }

    pub fn set_transcript(&self, id: u32, text: &str) -> Result<()> {
        self.0.execute("UPDATE files SET transcript = ?2 WHERE id = ?1", params![id, text])?;
        Ok(())
    }

    /// Deletes a file that was attached but not sent.
    pub fn discard_file(&self, id: u32) -> Result<()> {
        self.delete_files("id = ?1 AND NOT is_sent", id)
    }

    pub(crate) fn delete_files(&self, condition: &str, id: u32) -> Result<()> {
        let mut delete =
            self.0.prepare(&format!("DELETE FROM files WHERE {condition} RETURNING stored_as"))?;
        for name in delete.query_map([id], |row| row.get::<_, String>(0))? {
            match fs::remove_file(self.1.join(name?)) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        Ok(())
    }
}
