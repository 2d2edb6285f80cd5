//! The sizes of a sparse-attention indexer, and its memory estimates.

use perch_checkpoint::{Error, Result as Declared};

use super::AttentionSpec;

pub(super) const QUERIES_AT_ONCE: i32 = 32;

#[derive(Debug, Clone, Copy)]
pub(crate) struct IndexSpec {
    pub heads: i32,
    pub width: i32,
    /// Tokens in a group.
    pub pool: i32,
    /// Tokens in all the groups that a query sees.
    pub budget: i32,
    /// How many channels rope rotates. If zero, a group's tokens are pooled by a learned gate.
    pub rotary_dim: i32,
}

impl IndexSpec {
    pub fn checked(self) -> Declared<Self> {
        if !(2..=256).contains(&self.pool)
            || self.budget % self.pool != 0
            || self.rotary_dim > self.width
            || self.heads.max(self.width) > 4096
        {
            return Err(Error::Broken(format!(
                "the config's indexer has impossible sizes: {self:?}"
            )));
        }
        Ok(self)
    }

    /// The width of a token's raw key, followed by its rope cosines and sines or by its gates.
    pub fn channels(&self) -> i32 {
        self.width + if self.rotary_dim > 0 { self.rotary_dim } else { self.width }
    }

    pub fn bytes_per_token(&self) -> u64 {
        4 * (4 * self.heads as u64 * self.width as u64
            + (3 + 2 * self.pool as u64) * self.channels() as u64)
    }

    /// The temporaries of selecting groups for up to `queries`, and of gathering a decode step's
    /// keys.
    pub fn selection_bytes(&self, attention: &AttentionSpec, queries: u64, keys: u64) -> u64 {
        let (groups, run) = (keys / self.pool as u64, queries.min(QUERIES_AT_ONCE as u64));
        let gathered =
            2 * (self.budget + self.pool) as u64 * (attention.kv_heads * attention.head_dim) as u64;
        u64::from(keys > self.budget as u64)
            * (4 * (groups * self.width as u64 + gathered + keys)
                + run * (groups * (4 * self.heads as u64 + 16) + 3 * keys))
    }
}
