//! Opens the file. Its format's version is SQLite's `user_version`.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, ErrorCode};

use crate::{Error, History, Result};

const VERSION: u32 = 1;

const TABLES: &str = "
    CREATE TABLE chats (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        title TEXT NOT NULL,
        system_prompt TEXT NOT NULL DEFAULT '',
        updated INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE exchanges (
        chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
        position INTEGER NOT NULL,
        text TEXT NOT NULL,
        withholds_images INTEGER NOT NULL DEFAULT 0,
        model TEXT NOT NULL,
        reasoning TEXT NOT NULL DEFAULT '',
        reply TEXT NOT NULL DEFAULT '',
        summary TEXT,
        failure TEXT,
        PRIMARY KEY (chat, position)
    );
    -- An image of no chat belongs to the draft.
    CREATE TABLE images (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat INTEGER REFERENCES chats ON DELETE CASCADE,
        position INTEGER,
        rank INTEGER,
        name TEXT NOT NULL,
        width INTEGER NOT NULL,
        height INTEGER NOT NULL,
        thumbnail TEXT NOT NULL
    );
    CREATE INDEX images_by_place ON images (chat, position);
    CREATE TABLE image_files (
        image INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
        bytes BLOB NOT NULL
    );";

impl History {
    /// A damaged file is set aside, and then its new path is given too.
    pub fn open(path: &Path) -> Result<(Self, Option<PathBuf>)> {
        match Self::at(path) {
            Err(Error::Database(error))
                if matches!(
                    error.sqlite_error_code(),
                    Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
                ) =>
            {
                let mut names =
                    (1..).map(|number| path.with_added_extension(format!("damaged-{number}")));
                let aside = names.find(|name| !name.exists()).unwrap_or_default();
                fs::rename(path, &aside)?;
                Ok((Self::at(path)?, Some(aside)))
            }
            opened => Ok((opened?, None)),
        }
    }

    /// A history that is not saved, for when the file cannot be opened.
    pub fn in_memory() -> Result<Self> {
        Self::prepared(Connection::open_in_memory()?)
    }

    fn at(path: &Path) -> Result<Self> {
        File::options().create(true).append(true).mode(0o600).open(path)?;
        Self::prepared(Connection::open(path)?)
    }

    fn prepared(connection: Connection) -> Result<Self> {
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err(Error::Newer(version));
        }
        connection.execute_batch(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;",
        )?;
        if version == 0 {
            connection.execute_batch(&format!(
                "BEGIN; {TABLES} PRAGMA user_version = {VERSION}; COMMIT;"
            ))?;
        }
        connection.execute("DELETE FROM images WHERE chat IS NULL", [])?;
        // `LIKE` ignores case only in ASCII, and would treat `%` and `_` as wildcards.
        connection.create_scalar_function("has_words", 2, FunctionFlags::SQLITE_UTF8, |call| {
            let (query, text) =
                (call.get::<String>(0)?.to_lowercase(), call.get::<String>(1)?.to_lowercase());
            Ok(query.split_whitespace().all(|word| text.contains(word)))
        })?;
        Ok(Self(connection))
    }
}
