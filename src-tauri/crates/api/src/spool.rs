//! Holds what arrives from the network until there is memory for it.

use std::io::{self, Read, Seek, Write};

use perch_pool::{AttachedFile, Code, Failure, Pool, Result};
use tempfile::SpooledTempFile;

/// What stays in RAM is this fraction of the ceiling, so that a full queue takes little of it.
const SHARE_IN_RAM: u64 = 1024;

/// Beyond its share of RAM, it is a file that has no name and goes when it is closed.
pub(crate) struct Spool(SpooledTempFile, u64);

fn unbuffered(error: io::Error) -> Failure {
    Code::StorageError
        .because(format!("The request is large, and cannot be buffered on disk: {error}."))
}

impl Spool {
    pub fn new(pool: &Pool) -> Self {
        let in_ram = pool.memory_readings().borrow().ceiling_bytes / SHARE_IN_RAM;
        Self(tempfile::spooled_tempfile_in(in_ram.max(256 << 10) as usize, pool.home().dir()), 0)
    }

    pub fn size(&self) -> u64 {
        self.1
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.1 += bytes.len() as u64;
        self.0.write_all(bytes).map_err(unbuffered)
    }

    pub fn into_file(mut self, name: &str) -> Result<AttachedFile> {
        self.0.rewind().map_err(unbuffered)?;
        Ok(AttachedFile::from_reader(self.0, name)?)
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.1 as usize);
        self.0.rewind().and_then(|()| self.0.read_to_end(&mut bytes)).map_err(unbuffered)?;
        Ok(bytes)
    }
}
