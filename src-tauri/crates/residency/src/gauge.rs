//! Turns readings that lag and spike into figures that are safe to act on.
//!
//! After an unload, macOS lowers the footprint late and raises "available" later still. Our own
//! allocations are known exactly, so each lagging figure bounds an unknown to an interval: the one
//! that fits all that we held during the lag. An estimate moves only if it falls outside.

use std::collections::VecDeque;
use std::time::Duration;

use perch_ledger::Ceiling;

use crate::messages::{Config, Reading};

/// Pressure that passes within this time evicts nothing.
const SPIKE: Duration = Duration::from_secs(2);

/// Three ceilings, each at most the one before, and the overhead that comes off them.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// With no other program running. What exceeds it can never fit.
    pub fixed: Ceiling,
    /// The highest of the last few seconds. Models are evicted to get under it.
    pub sustained: Ceiling,
    /// By the latest reading. Nothing is admitted above it.
    pub current: Ceiling,
    /// What the process uses outside all reservations: now, and when it last had nothing to do.
    pub overhead: u64,
    pub idle_overhead: u64,
    /// The process's footprint, corrected for the lag.
    pub used: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        let none = Ceiling { bytes: 0, source: "no reading" };
        Self { fixed: none, sustained: none, current: none, overhead: 0, idle_overhead: 0, used: 0 }
    }
}

impl Capacity {
    /// What can be reserved in all under `ceiling`.
    pub fn under(&self, ceiling: Ceiling) -> u64 {
        ceiling.bytes.saturating_sub(self.overhead)
    }

    /// The same, once the work in flight is over.
    pub fn idle_under(&self, ceiling: Ceiling) -> u64 {
        ceiling.bytes.saturating_sub(self.idle_overhead)
    }
}

struct Sample {
    time: Duration,
    allocated: u64,
    inputs: u64,
    obtainable: u64,
}

#[derive(Default)]
pub(crate) struct Gauge {
    samples: VecDeque<Sample>,
    /// The footprint outside MLX, the caches and requests' inputs: now, and when last idle.
    outside: u64,
    outside_when_idle: u64,
}

impl Gauge {
    /// Newest first, and back to the one that was in force `span` ago.
    fn recent(&self, now: Duration, span: Duration) -> impl Iterator<Item = &Sample> {
        let newer = self.samples.iter().rev().take_while(|sample| sample.time + span > now).count();
        self.samples.iter().rev().take(newer + usize::from(!span.is_zero()))
    }

    /// `inputs` is what is reserved for bodies and scratch work, which the footprint also shows.
    pub fn measure(
        &mut self,
        reading: &Reading,
        config: &Config,
        inputs: u64,
        is_idle: bool,
    ) -> Capacity {
        let &Reading { now, system, allocated, headroom, .. } = reading;
        // The least and the most that the system's figures may show of what we account for.
        let (least, most) = self
            .recent(now, config.lag)
            .fold((allocated, allocated + inputs), |(least, most), own| {
                (least.min(own.allocated), most.max(own.allocated + own.inputs))
            });
        let footprint_less = |bytes| system.footprint.saturating_sub(bytes);
        self.outside = self.outside.clamp(footprint_less(most), footprint_less(least));
        if is_idle {
            self.outside_when_idle = self.outside;
        }
        // An input may not have been read into the memory that is reserved for it yet.
        let used = self.outside + allocated + inputs.min(footprint_less(self.outside + allocated));

        let window = SPIKE + config.lag;
        let best = |gauge: &Self| gauge.recent(now, window).map(|sample| sample.obtainable).max();
        let beside = system.available + self.outside;
        let obtainable = match system.is_critical {
            true => used,
            false => best(self).unwrap_or(0).clamp(beside + least, beside + most),
        };
        self.samples.push_back(Sample { time: now, allocated, inputs, obtainable });
        self.samples.drain(..self.samples.len() - self.recent(now, window).count());

        Capacity {
            fixed: config.limits.ceiling(&system, None),
            sustained: config.limits.ceiling(&system, best(self)),
            current: config.limits.ceiling(&system, Some(obtainable)),
            // MLX counts a buffer before its pages are touched, which hides overhead for a while.
            overhead: self.outside.max(self.outside_when_idle) + headroom,
            idle_overhead: self.outside_when_idle + headroom,
            used,
        }
    }
}
