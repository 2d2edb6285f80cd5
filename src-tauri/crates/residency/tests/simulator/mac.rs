//! A machine whose memory figures lag as a Mac's do.

use std::time::Duration;

use perch_residency::SystemReading;

pub const MB: u64 = 1 << 20;
pub const GB: u64 = 1 << 30;
/// What the process holds outside all reservations.
pub const OVERHEAD: u64 = 150 * MB;
pub const HEADROOM: u64 = 282 * MB;

/// Other programs take `bytes` more for a while, or macOS reports critical pressure.
#[derive(Debug, Clone, Copy)]
pub struct Pressure {
    pub start: Duration,
    pub length: Duration,
    pub bytes: u64,
    pub is_critical: bool,
}

#[derive(Debug, Clone)]
pub struct Mac {
    pub total: u64,
    pub limit: Option<u64>,
    pub others: u64,
    pub pressure: Option<Pressure>,
    /// How late the footprint is, and how late "available".
    pub lags: [Duration; 2],
    footprints: Vec<(Duration, u64)>,
}

impl Mac {
    pub fn new(gigabytes: u64, others: u64, lags: [Duration; 2]) -> Self {
        let footprints = vec![(Duration::ZERO, OVERHEAD)];
        Self { total: gigabytes * GB, limit: None, others, pressure: None, lags, footprints }
    }

    fn working_set(&self) -> u64 {
        self.total / 3 * 2
    }

    /// What can be reserved with no other program running.
    pub fn fixed_room(&self) -> u64 {
        self.working_set().min(self.limit.unwrap_or(u64::MAX)) - OVERHEAD - HEADROOM
    }

    /// The same, beside other programs at their usual size.
    pub fn usual_room(&self) -> u64 {
        self.fixed_room().min((self.total - self.others) / 100 * 92 - OVERHEAD - HEADROOM)
    }

    /// `held` is what the process really has now, beyond its overhead.
    pub fn read(&mut self, now: Duration, held: u64) -> SystemReading {
        self.footprints.push((now, OVERHEAD + held));
        let [footprint_time, available_time] = self.lags.map(|lag| now.saturating_sub(lag));
        let footprint_at = |time| self.footprints.iter().rfind(|own| own.0 <= time).unwrap().1;
        let pressure = self
            .pressure
            .filter(|own| (own.start..own.start + own.length).contains(&available_time));
        let taken =
            self.others + pressure.map_or(0, |own| own.bytes) + footprint_at(available_time);
        SystemReading {
            footprint: footprint_at(footprint_time),
            total: self.total,
            available: self.total.saturating_sub(taken),
            working_set: Some(self.working_set()),
            group_limit: None,
            is_critical: pressure.is_some_and(|own| own.is_critical),
        }
    }
}
