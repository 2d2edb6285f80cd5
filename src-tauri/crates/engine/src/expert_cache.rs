//! Sizes the caches of the layers that read their experts from disk. They grow into memory that is
//! free, and are the first to give it back.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use perch_ledger::{Ledger, Reservation};
use perch_models::{Decoder, StreamedExperts};

use crate::device;
use crate::options::catch_panic;

/// The caches leave this fraction of what they could take, so that a reply grows without shrinking them.
const SPARE_SHARE: u64 = 8;
/// Resizing copies a cache, so it grows only by more than this fraction, or to hold all.
const LEAST_GROWTH: usize = 4;
/// A step waits for the resizing, so past this many bytes the other layers are left to the next one.
const RESIZING_PER_STEP: u64 = 2 << 30;

/// What the engine shares with other threads, in bytes.
#[derive(Debug)]
pub(crate) struct ExpertGauge {
    pub held: AtomicU64,
    pub budget: AtomicU64,
}

impl Default for ExpertGauge {
    fn default() -> Self {
        Self { held: 0.into(), budget: u64::MAX.into() }
    }
}

struct Layer {
    model: u64,
    experts: Rc<StreamedExperts>,
    /// Covers its cache, if it has one.
    reservation: Option<Reservation>,
}

impl Layer {
    fn bytes(&self) -> u64 {
        self.reservation.as_ref().map_or(0, Reservation::bytes)
    }
}

pub(crate) struct ExpertCache {
    ledger: Ledger,
    gauge: Arc<ExpertGauge>,
    /// Those of the model that ran last come last.
    layers: Vec<Layer>,
}

impl ExpertCache {
    pub fn new(ledger: Ledger, gauge: Arc<ExpertGauge>) -> Self {
        Self { ledger, gauge, layers: Vec::new() }
    }

    pub fn add(&mut self, model: u64, decoder: &Decoder) {
        let layer = |experts: &Rc<StreamedExperts>| Layer {
            model,
            experts: experts.clone(),
            reservation: None,
        };
        self.layers.extend(decoder.streamed_experts().map(layer));
    }

    pub fn retain(&mut self, keeps: impl Fn(u64) -> bool) {
        self.layers.retain(|layer| keeps(layer.model));
        self.publish();
    }

    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(Layer::bytes).sum()
    }

    fn publish(&self) {
        self.gauge.held.store(self.bytes(), Ordering::Relaxed);
    }

    /// Frees at least `bytes`, if it holds that much, and anything above its budget. Whole layers go,
    /// since a smaller copy would need memory first.
    pub fn shed(&mut self, bytes: u64) {
        let mut held = self.bytes();
        let goal = held.saturating_sub(bytes).min(self.gauge.budget.load(Ordering::Relaxed));
        if held <= goal {
            return;
        }
        // A step in flight still holds the caches.
        drop(catch_panic(|| perch_models::wait([])));
        let mut freed = Vec::new();
        for layer in &mut self.layers {
            if held > goal {
                held -= layer.bytes();
                layer.experts.drop_cache();
                freed.push(layer.reservation.take());
            }
        }
        device::drop_buffer_cache();
        self.publish();
    }

    /// Moves towards room for the same number of experts in each layer of `model`. The models that are
    /// `running` share the memory equally, and others lose theirs.
    pub fn grow(&mut self, model: u64, running: &[u64]) {
        if self.layers.iter().all(|layer| layer.model != model) {
            return;
        }
        self.layers.sort_by_key(|layer| (layer.model == model, running.contains(&layer.model)));
        let first = self.layers.partition_point(|layer| layer.model != model);
        let models = self.layers.chunk_by(|a, b| a.model == b.model).map(|own| own[0].model);
        let sharers = models.filter(|own| *own == model || running.contains(own)).count() as u64;
        let obtainable = self.bytes() + self.ledger.free();
        let total =
            self.gauge.budget.load(Ordering::Relaxed).min(obtainable - obtainable / SPARE_SHARE);

        let (others, own) = self.layers.split_at(first);
        let each: u64 = own.iter().map(|layer| layer.experts.expert_bytes()).sum();
        let (least, all) = own[0].experts.capacities().into_inner();
        let target = ((total / sharers / each) as usize).clamp(least, all);
        let wanted = (target as u64 * each).min(total / sharers);
        let held_by_others: u64 = others.iter().map(Layer::bytes).sum();
        self.shed((wanted + held_by_others).saturating_sub(total));

        let mut resized = 0;
        let mut order = Vec::from_iter(first..self.layers.len());
        order.sort_by_key(|&index| self.layers[index].experts.capacity());
        for &index in &order {
            if resized >= RESIZING_PER_STEP {
                break;
            }
            let current = self.layers[index].experts.capacity();
            if current >= target || target < all && target - current <= current / LEAST_GROWTH {
                continue;
            }
            let added = (target - current) as u64 * self.layers[index].experts.expert_bytes();
            // A layer with no cache takes what the larger ones have above their share.
            for &larger in order.iter().rev().filter(|_| current == 0) {
                if self.bytes() + added > total && self.layers[larger].experts.capacity() > target {
                    resized += self.resize(larger, target);
                }
            }
            if self.bytes() + added <= total {
                resized += self.resize(index, target);
            }
        }
    }

    /// Returns the bytes that it had to fill.
    fn resize(&mut self, index: usize, capacity: usize) -> u64 {
        let layer = &mut self.layers[index];
        let bytes = capacity as u64 * layer.experts.expert_bytes();
        let Ok(reservation) = self.ledger.reserve(bytes) else { return 0 };
        match catch_panic(|| layer.experts.resize(capacity, &reservation)) {
            Ok(Ok(())) => {
                device::drop_buffer_cache();
                layer.reservation = Some(reservation);
            }
            failed => tracing::warn!("a cache of experts was not resized: {failed:?}"),
        }
        self.publish();
        bytes
    }
}
