//! The limits on the whole process's memory.

use perch_ledger::Ceiling;

/// What the operating system says.
#[derive(Debug, Clone, Copy, Default)]
pub struct SystemReading {
    pub footprint: u64,
    pub total: u64,
    /// What it can give without swapping or compressing other programs.
    pub available: u64,
    /// Metal's recommended working set.
    pub working_set: Option<u64>,
    /// The limit of a control group that has less than the machine.
    pub group_limit: Option<u64>,
    /// macOS says that memory is critically short.
    pub is_critical: bool,
}

/// The user's.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Limits {
    pub margin_percent: u64,
    pub limit: Option<u64>,
}

impl Limits {
    /// `obtainable` is our footprint plus what the system has available. Without it, this is the
    /// ceiling of a machine that runs nothing else.
    pub fn ceiling(&self, system: &SystemReading, obtainable: Option<u64>) -> Ceiling {
        let less_margin = |bytes: u64| bytes / 100 * (100 - self.margin_percent);
        let bounds = [
            (self.limit, "the memory limit"),
            // It leaves a quarter or a third of the memory already.
            (system.working_set, "Metal's recommended working set"),
            (system.group_limit.map(less_margin), "the control group's limit"),
            (obtainable.map(less_margin), "what other programs leave"),
        ];
        let machine = Ceiling { bytes: less_margin(system.total), source: "this machine's memory" };
        let bounds = bounds
            .into_iter()
            .filter_map(|(bytes, source)| Some(Ceiling { bytes: bytes?, source }));
        bounds.chain([machine]).min_by_key(|ceiling| ceiling.bytes).unwrap_or(machine)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_comes_off_the_systems_memory_and_not_off_the_working_set_or_the_limit() {
        let mac = SystemReading { total: 1600, working_set: Some(1000), ..Default::default() };
        let ceiling = |limit, obtainable| {
            let found = Limits { margin_percent: 8, limit }.ceiling(&mac, Some(obtainable));
            (found.bytes, found.source)
        };
        assert_eq!(ceiling(None, 1500), (1000, "Metal's recommended working set"));
        assert_eq!(ceiling(Some(700), 1500), (700, "the memory limit"));
        assert_eq!(ceiling(Some(700), 500), (460, "what other programs leave"));
    }
}
