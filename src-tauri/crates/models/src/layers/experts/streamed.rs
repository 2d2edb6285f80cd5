//! One layer's experts, read from the checkpoint's own files into a cache as the router chooses them.
//!
//! The cache is a stack of slots in the layout of the resident weights, so the same matmuls run on
//! it. The host writes into it only while the device is idle.

use std::cell::RefCell;
use std::ops::AddAssign;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_ledger::Reservation;
use serde::Serialize;

use super::ExpertsSpec;
use super::projections::Projections;
use super::slots::Slots;
use crate::bytes::{bytes_of, bytes_to_fill};
use crate::ops::array_1d;
use crate::weights::{DiskStacks, Manifest};
use crate::work;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct ExpertCounts {
    /// One for each expert that each token was routed to, in each layer.
    pub choices: u64,
    /// Those whose expert was in the cache.
    pub hits: u64,
    /// Experts that were read from disk.
    pub reads: u64,
    pub steps: u64,
}

impl AddAssign for ExpertCounts {
    fn add_assign(&mut self, other: Self) {
        self.choices += other.choices;
        self.hits += other.hits;
        self.reads += other.reads;
        self.steps += other.steps;
    }
}

#[derive(Debug)]
struct Cache {
    slots: Slots,
    /// Each `[slots, ..]`, and `projections` is over them.
    arrays: Vec<Array>,
    projections: Projections,
}

#[derive(Debug)]
pub struct StreamedExperts {
    spec: ExpertsSpec,
    /// Its parameters are never filled.
    layout: Projections,
    files: DiskStacks,
    cache: RefCell<Option<Cache>>,
    counts: RefCell<ExpertCounts>,
}

impl StreamedExperts {
    pub(super) fn new(manifest: &Manifest, spec: ExpertsSpec, layout: Projections) -> Self {
        let files = manifest.leave_on_disk(&layout.params(), spec.top_k as usize);
        Self { spec, layout, files, cache: RefCell::default(), counts: RefCell::default() }
    }

    /// The useful sizes of its cache: from one token's experts to all of them.
    pub fn capacities(&self) -> std::ops::RangeInclusive<usize> {
        self.spec.top_k as usize..=self.spec.count as usize
    }

    pub fn capacity(&self) -> usize {
        self.cache.borrow().as_ref().map_or(0, |cache| cache.slots.capacity())
    }

    pub fn expert_bytes(&self) -> u64 {
        self.files.expert_bytes()
    }

    pub(crate) fn trust_files(&self) {
        self.files.trust_files();
    }

    /// Since the last call.
    pub(crate) fn take_counts(&self) -> ExpertCounts {
        self.counts.take()
    }

    /// Keeps the most recently used experts that fit. `reservation` is for the new cache, since the
    /// old one lives until they are copied.
    pub fn resize(&self, capacity: usize, reservation: &Reservation) -> Result<()> {
        reservation.assert_covers(capacity as u64 * self.expert_bytes());
        let mut new = self.allocate(capacity)?;
        if let Some(old) = self.cache.take() {
            let moves;
            (new.slots, moves) = old.slots.resized(capacity);
            for (from, to) in old.arrays.iter().zip(&new.arrays) {
                // SAFETY: nothing has used the new array yet.
                let (from, to) = (bytes_of(from)?, unsafe { bytes_to_fill(to) });
                let each = to.len() / capacity;
                for (source, target) in &moves {
                    to[target * each..][..each].copy_from_slice(&from[source * each..][..each]);
                }
            }
        }
        self.cache.replace(Some(new));
        Ok(())
    }

    pub fn drop_cache(&self) {
        self.cache.take();
    }

    fn allocate(&self, capacity: usize) -> Result<Cache> {
        let arrays = self.files.allocate(capacity)?;
        let slots = Slots::new(capacity, self.spec.count as usize);
        Ok(Cache { slots, projections: self.layout.over(&arrays)?, arrays })
    }

    /// See [`Projections::apply`].
    pub(super) fn apply(&self, x: &Array, chosen: &Array) -> Result<Array> {
        let choices = chosen.size() as u64;
        self.counts.borrow_mut().choices += choices;
        match &mut *self.cache.borrow_mut() {
            // With nothing to read, the host need not wait for the router.
            Some(cache) if cache.slots.absent().next().is_none() => {
                self.counts.borrow_mut().hits += choices;
                cache.projections.apply(x, chosen)
            }
            Some(cache) => self.apply_with(cache, x, chosen),
            // The model's own reservation covers this one, which all layers take in turn.
            None => {
                let outputs =
                    self.apply_with(&mut self.allocate(self.spec.top_k as usize)?, x, chosen)?;
                work::wait([&outputs]).map(|()| outputs)
            }
        }
    }

    fn apply_with(&self, cache: &mut Cache, x: &Array, chosen: &Array) -> Result<Array> {
        let flat = chosen.as_dtype(Dtype::Uint32)?.reshape(&[-1])?.contiguous()?;
        work::wait([&flat, x])?;
        let (choices, top_k) = (flat.as_slice::<u32>(), self.spec.top_k as u32);
        // By expert, the indices of the choices that name it.
        let mut choosers = vec![Vec::new(); self.spec.count as usize];
        (0u32..).zip(choices).for_each(|(index, &expert)| choosers[expert as usize].push(index));
        let mut wanted: Vec<_> =
            (0..choosers.len()).filter(|&own| !choosers[own].is_empty()).collect();
        // The most popular come last, and so stay in the cache.
        wanted.sort_by_key(|&expert| choosers[expert].len());
        let hits = choices.iter().filter(|&&own| cache.slots.place(own as usize).is_some()).count();
        self.counts.borrow_mut().hits += hits as u64;
        let slot = |cache: &Cache, expert| cache.slots.place(expert).unwrap_or_default() as u32;

        if wanted.len() <= cache.slots.capacity() {
            if cache.slots.fits_all() {
                // Filling it a little at each step soon ends the waits for the router.
                let unchosen = cache.slots.absent().filter(|&expert| choosers[expert].is_empty());
                wanted.extend(unchosen.take(top_k as usize));
            }
            self.read_round(cache, &mut wanted)?;
            let slots: Vec<_> = choices.iter().map(|&own| slot(cache, own as usize)).collect();
            let outputs = cache.projections.apply(x, &Array::from_slice(&slots, chosen.shape()))?;
            // Left lazy, it could run after its slots have gone to other experts.
            return work::start([&outputs]).map(|()| outputs);
        }

        let (mut parts, mut places, mut done) = (Vec::new(), vec![0u32; choices.len()], 0..);
        while !wanted.is_empty() {
            let mut experts = self.read_round(cache, &mut wanted)?;
            experts.sort_by_key(|&expert| slot(cache, expert));
            let (mut tokens, mut slots) = (Vec::new(), Vec::new());
            for expert in experts {
                for (&index, place) in choosers[expert].iter().zip(&mut done) {
                    places[index as usize] = place;
                    tokens.push(index / top_k);
                    slots.push(slot(cache, expert));
                }
            }
            let rows = x.take_axis(array_1d(&tokens), 0)?;
            let part = cache.projections.run(&rows, &array_1d(&slots).reshape(&[-1, 1])?, true)?;
            drop(rows);
            work::wait([&part])?;
            parts.push(part);
        }
        ops::concatenate(&parts, 0)?.take_axis(array_1d(&places), 0)
    }

    /// Brings as many of `wanted` into the cache as fit, and returns those.
    fn read_round(&self, cache: &mut Cache, wanted: &mut Vec<usize>) -> Result<Vec<usize>> {
        let round = cache.slots.next_round(wanted);
        // SAFETY: the caller has waited for the device, and no lazy graph reads the cache.
        let read = unsafe { self.files.read(&round.reads, &cache.arrays) };
        read.inspect_err(|_| round.reads.iter().for_each(|&(_, slot)| cache.slots.empty(slot)))?;
        self.counts.borrow_mut().reads += round.reads.len() as u64;
        Ok(round.experts)
    }
}
