//! The last ten minutes of memory, for a chart.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use serde::Serialize;

const KEPT_SECONDS: u64 = 600;
const SECONDS_APART: u64 = 2;

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Sample {
    /// In seconds since 1970.
    pub time: u64,
    /// The most since the sample before.
    pub process_bytes: u64,
    pub ceiling_bytes: u64,
}

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Sample>>);

impl History {
    pub fn record(&self, process_bytes: u64, ceiling_bytes: u64) {
        let time = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        let mut samples = self.0.lock();
        samples.retain(|sample| sample.time <= time && time - sample.time <= KEPT_SECONDS);
        match samples.back_mut().filter(|last| time - last.time < SECONDS_APART) {
            Some(last) => last.process_bytes = last.process_bytes.max(process_bytes),
            None => samples.push_back(Sample { time, process_bytes, ceiling_bytes }),
        }
    }

    pub fn list(&self) -> Vec<Sample> {
        self.0.lock().iter().cloned().collect()
    }
}
