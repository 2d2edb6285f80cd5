//! How much memory, disk and concurrency Perch may use. `None` inherits.

use perch_ledger::{Bytes, MIB};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, check_range};

/// Below this, a limit is a mistake in the units.
const MIN_MEMORY_LIMIT: u64 = 128 * MIB;
const DEFAULT_CONCURRENCY: u16 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
#[serde(default)]
pub struct ResourceSettings {
    pub memory: MemorySettings,
    pub cache: CacheSettings,
    /// On one model.
    pub max_concurrent_requests: Option<u16>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct MemorySettings {
    pub tier: Option<Tier>,
    /// A fixed ceiling for the whole process.
    pub limit_bytes: Option<u64>,
}

/// In bytes. Zero turns a tier off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct CacheSettings {
    pub prefix_ram_bytes: Option<u64>,
    pub image_ram_bytes: Option<u64>,
    /// For experts that are read from disk. Unset, they take whatever is free.
    pub expert_ram_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    /// The free space that the disk tier leaves on its volume.
    pub disk_floor_bytes: Option<u64>,
}

/// How much of the system's memory is left to other programs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Safe,
    #[default]
    Balanced,
    Aggressive,
}

impl ResourceSettings {
    pub fn check(&self) -> Result<()> {
        if self.memory.limit_bytes.is_some_and(|limit| limit < MIN_MEMORY_LIMIT) {
            let least = Bytes(MIN_MEMORY_LIMIT);
            return Err(Error::Invalid(format!("The memory limit must be at least {least}.")));
        }
        check_range("max_concurrent_requests", self.max_concurrent_requests, 1..=256)
    }

    /// Fills what is unset from `lower`.
    pub fn over(self, lower: Self) -> Self {
        Self {
            memory: MemorySettings {
                tier: self.memory.tier.or(lower.memory.tier),
                limit_bytes: self.memory.limit_bytes.or(lower.memory.limit_bytes),
            },
            cache: CacheSettings {
                prefix_ram_bytes: self.cache.prefix_ram_bytes.or(lower.cache.prefix_ram_bytes),
                image_ram_bytes: self.cache.image_ram_bytes.or(lower.cache.image_ram_bytes),
                expert_ram_bytes: self.cache.expert_ram_bytes.or(lower.cache.expert_ram_bytes),
                disk_bytes: self.cache.disk_bytes.or(lower.cache.disk_bytes),
                disk_floor_bytes: self.cache.disk_floor_bytes.or(lower.cache.disk_floor_bytes),
            },
            max_concurrent_requests: self.max_concurrent_requests.or(lower.max_concurrent_requests),
        }
    }

    /// Requests that run at once on one model.
    pub fn max_running(&self) -> usize {
        self.max_concurrent_requests.unwrap_or(DEFAULT_CONCURRENCY).max(1).into()
    }
}

impl CacheSettings {
    pub const OFF: Self = Self {
        prefix_ram_bytes: Some(0),
        image_ram_bytes: Some(0),
        expert_ram_bytes: None,
        disk_bytes: Some(0),
        disk_floor_bytes: None,
    };
}

impl Tier {
    pub fn margin_percent(self) -> u64 {
        match self {
            Self::Safe => 20,
            Self::Balanced => 8,
            Self::Aggressive => 2,
        }
    }
}

impl std::str::FromStr for Tier {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        serde_json::from_value(name.into())
            .map_err(|_| "the tiers are safe, balanced and aggressive")
    }
}
