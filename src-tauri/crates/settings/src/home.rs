//! Where Perch keeps what it stores.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

impl Home {
    /// `PERCH_HOME`, or the system's place for an app's data.
    pub fn locate() -> io::Result<Self> {
        let name = if cfg!(target_os = "macos") { "Perch" } else { "perch" };
        let dir = variable("PERCH_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::data_dir()?.join(name)))
            .ok_or_else(|| io::Error::other("there is no home folder; set PERCH_HOME"))?;
        Self::at(&dir)
    }

    pub fn at(dir: &Path) -> io::Result<Self> {
        let home = Self(std::path::absolute(dir)?);
        match DirBuilder::new().recursive(true).mode(0o700).create(home.models()) {
            // Perch runs on a full disk. Each file says so when it cannot be saved.
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded) => {
                Err(io::Error::new(
                    error.kind(),
                    format!("{} cannot be created: {error}", dir.display()),
                ))
            }
            _ => Ok(home),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn models(&self) -> PathBuf {
        self.0.join("models")
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Readers see the old file or the new one, whole. Only the user can read it.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8], syncs: bool) -> io::Result<()> {
    // A link stays a link.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))
        .map_err(|error| error.kind())?;
    // Through `as_file`, so that an error does not name the temporary file.
    file.as_file().write_all(bytes)?;
    if syncs {
        file.as_file().sync_all()?;
    }
    file.persist(path)?;
    Ok(())
}
