//! Opens the file. Its format's version is SQLite's `user_version`.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, ErrorCode};

use crate::{Error, History, Result};

/// Each takes the file from the version of its index to the next.
const MIGRATIONS: [&str; 4] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];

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
        Self::prepared(
            Connection::open_in_memory()?,
            std::env::temp_dir().join("perch-attachments"),
        )
    }

    fn at(path: &Path) -> Result<Self> {
        File::options().create(true).append(true).mode(0o600).open(path)?;
        Self::prepared(Connection::open(path)?, path.with_file_name("attachments"))
    }

    fn prepared(mut connection: Connection, folder: PathBuf) -> Result<Self> {
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version as usize > MIGRATIONS.len() {
            return Err(Error::Newer(version));
        }
        connection.execute_batch(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;",
        )?;
        // One transaction, so that a kill leaves the file wholly as it was.
        let change = connection.transaction()?;
        for (sql, next) in MIGRATIONS.iter().zip(1..).skip(version as usize) {
            change.execute_batch(sql)?;
            change.pragma_update(None, "user_version", next)?;
        }
        change.commit()?;
        // `LIKE` ignores case only in ASCII, and would treat `%` and `_` as wildcards.
        connection.create_scalar_function("has_words", 2, FunctionFlags::SQLITE_UTF8, |call| {
            let (query, text) =
                (call.get::<String>(0)?.to_lowercase(), call.get::<String>(1)?.to_lowercase());
            Ok(query.split_whitespace().all(|word| text.contains(word)))
        })?;
        let mut history = Self(connection, folder);
        history.close_interrupted()?;
        Ok(history)
    }
}
