//! The caches' budgets, and what they have saved.

use std::sync::atomic::{AtomicU64, Ordering};

use perch_cache::{Budgets, Cache};
use perch_engine::Stats;
use perch_ledger::{Bytes, GIB};
use serde::{Deserialize, Serialize};

use crate::error::blocking;
use crate::{Pool, Result};

/// In bytes. Zero turns a tier off, and `None` inherits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, specta::Type)]
pub struct CacheSettings {
    pub prefix_ram_bytes: Option<u64>,
    pub image_ram_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    /// The free space that the disk tier leaves on its volume.
    pub disk_floor_bytes: Option<u64>,
}

impl CacheSettings {
    pub const OFF: Self = Self {
        prefix_ram_bytes: Some(0),
        image_ram_bytes: Some(0),
        disk_bytes: Some(0),
        disk_floor_bytes: None,
    };

    /// `memory` is the machine's, or a lower limit.
    pub(crate) fn budgets(self, stored: Self, memory: u64) -> Budgets {
        Budgets {
            prefix_ram: self.prefix_ram_bytes.or(stored.prefix_ram_bytes).unwrap_or(memory / 8),
            image_ram: self
                .image_ram_bytes
                .or(stored.image_ram_bytes)
                .unwrap_or(GIB.min(memory / 16)),
            disk: self.disk_bytes.or(stored.disk_bytes).unwrap_or(10 * GIB),
            disk_floor: self.disk_floor_bytes.or(stored.disk_floor_bytes).unwrap_or(2 * GIB),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, specta::Type)]
pub struct CacheStatus {
    pub prefix_ram_bytes: u64,
    pub prefix_ram_budget_bytes: u64,
    pub image_ram_bytes: u64,
    pub image_ram_budget_bytes: u64,
    pub disk_bytes: u64,
    pub disk_budget_bytes: u64,
    /// Waiting for the engine to be idle.
    pub unwritten_bytes: u64,
    /// Over all answered requests since launch.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub images: u64,
    pub images_encoded: u64,
}

#[derive(Debug, Clone, Copy, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum CacheKind {
    Prompts,
    Images,
}

/// Prompt tokens, cached tokens, images, and images encoded.
#[derive(Default)]
pub(crate) struct Tally([AtomicU64; 4]);

impl Tally {
    pub fn add(&self, prompt_tokens: usize, images: usize, stats: &Stats) {
        for (total, count) in
            self.0.iter().zip([prompt_tokens, stats.cached_tokens, images, stats.images_encoded])
        {
            total.fetch_add(count as u64, Ordering::Relaxed);
        }
    }
}

impl Pool {
    pub fn cache_status(&self) -> CacheStatus {
        let usage = self.0.cache.usage();
        let [prompt_tokens, cached_tokens, images, images_encoded] =
            self.0.tally.0.each_ref().map(|total| total.load(Ordering::Relaxed));
        CacheStatus {
            prefix_ram_bytes: usage.prefix_ram,
            prefix_ram_budget_bytes: usage.budgets.prefix_ram,
            image_ram_bytes: usage.image_ram,
            image_ram_budget_bytes: usage.budgets.image_ram,
            disk_bytes: usage.disk,
            disk_budget_bytes: usage.budgets.disk,
            unwritten_bytes: usage.unwritten,
            prompt_tokens,
            cached_tokens,
            images,
            images_encoded,
        }
    }

    /// In RAM and on disk.
    pub async fn clear_caches(&self) -> Result<()> {
        self.clear_with(Cache::clear).await
    }

    pub async fn clear_cache(&self, kind: CacheKind) -> Result<()> {
        match kind {
            CacheKind::Prompts => self.clear_with(Cache::clear_prefixes).await,
            CacheKind::Images => self.clear_with(Cache::clear_images).await,
        }
    }

    async fn clear_with(&self, clear: fn(&Cache)) -> Result<()> {
        let cache = self.0.cache.clone();
        blocking(move || clear(&cache)).await?;
        self.read_memory();
        Ok(())
    }

    /// What MLX's buffer cache and the caches in RAM would give up.
    pub(crate) fn sheddable_bytes(&self) -> u64 {
        self.0.engine.buffer_bytes() + self.0.cache.ram_bytes()
    }

    /// Frees some of `bytes`; the caller looks again afterwards. `why` completes "Shrank the caches …".
    pub(crate) async fn shed_caches(&self, bytes: u64, why: &str) {
        if self.0.engine.buffer_bytes() > 0 {
            return self.0.engine.catch_up().await;
        }
        match self.0.cache.shed(bytes) {
            // What was evicted earlier is still being written.
            0 => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            evicted => {
                self.0.decisions.record(format!("Shrank the caches by {} {why}.", Bytes(evicted)))
            }
        }
    }
}
