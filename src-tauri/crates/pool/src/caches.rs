//! What the caches hold, and what they have saved.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use perch_cache::{Blob, Cache, Label};
use perch_engine::Stats;
use serde::{Deserialize, Serialize};

use crate::{Pool, Result, blocking};

#[derive(Debug, Clone, Default, PartialEq, Serialize, specta::Type)]
pub struct CacheStatus {
    pub prefix_ram_bytes: u64,
    pub prefix_ram_budget_bytes: u64,
    pub image_ram_bytes: u64,
    pub image_ram_budget_bytes: u64,
    /// Experts that were read from disk, for models with `stream_experts`.
    pub expert_ram_bytes: u64,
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

/// Waits for an entry, which may have to be read from disk.
pub(crate) async fn fetch(cache: &Cache, label: &Label) -> Option<Arc<Blob>> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    cache.fetch(label.key(), |blob| drop(reply.send(blob)));
    answer.await.ok().flatten()
}

impl Pool {
    pub fn cache_status(&self) -> CacheStatus {
        let usage = self.guard.cache.usage();
        let [prompt_tokens, cached_tokens, images, images_encoded] =
            self.shared.tally.0.each_ref().map(|total| total.load(Ordering::Relaxed));
        CacheStatus {
            prefix_ram_bytes: usage.prefix_ram,
            prefix_ram_budget_bytes: usage.budgets.prefix_ram,
            image_ram_bytes: usage.image_ram,
            image_ram_budget_bytes: usage.budgets.image_ram,
            expert_ram_bytes: self.guard.engine.expert_bytes(),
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
        let cache = self.guard.cache.clone();
        blocking(move || clear(&cache)).await?;
        self.notifier().changed();
        Ok(())
    }
}
