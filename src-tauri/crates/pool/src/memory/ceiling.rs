//! How much memory the process may use, from one reading. Plain arithmetic.

use perch_ledger::Ceiling;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Safe,
    #[default]
    Balanced,
    Aggressive,
}

impl std::str::FromStr for Tier {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(name.into())
            .map_err(|_| "the tiers are safe, balanced and aggressive")
    }
}

impl Tier {
    fn margin_percent(self) -> u64 {
        match self {
            Self::Safe => 20,
            Self::Balanced => 8,
            Self::Aggressive => 2,
        }
    }
}

/// What the operating system says.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SystemReading {
    pub footprint: u64,
    pub total: u64,
    pub available: u64,
    /// Metal's recommended working set.
    pub working_set: Option<u64>,
    /// The limit of a control group that has less than the machine.
    pub group_limit: Option<u64>,
    /// macOS says that memory is critically short.
    pub is_critical: bool,
}

impl SystemReading {
    pub fn ceiling(&self, tier: Tier, limit: Option<u64>) -> Ceiling {
        let obtainable = self.footprint + if self.is_critical { 0 } else { self.available };
        let bounds = [
            (self.working_set, "Metal's recommended working set"),
            (self.group_limit, "the control group's limit"),
            (Some(self.total), "this machine's memory"),
            (Some(obtainable), "what other programs leave"),
        ];
        let with_margin = bounds.into_iter().filter_map(|(bytes, source)| {
            Some(Ceiling { bytes: bytes? / 100 * (100 - tier.margin_percent()), source })
        });
        let fixed = Ceiling { bytes: limit.unwrap_or(u64::MAX), source: "the memory limit" };
        with_margin.fold(fixed, |least, next| if next.bytes < least.bytes { next } else { least })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_tier_keeps_its_margin_under_the_limit_that_binds() {
        let mac = SystemReading {
            footprint: 100,
            total: 1600,
            available: 1400,
            working_set: Some(1000),
            ..Default::default()
        };
        let bytes = [Tier::Safe, Tier::Balanced, Tier::Aggressive]
            .map(|tier| mac.ceiling(tier, None).bytes);
        assert_eq!(bytes, [800, 920, 980]);
        assert_eq!(
            mac.ceiling(Tier::Safe, Some(700)),
            Ceiling { bytes: 700, source: "the memory limit" }
        );
        let crowded = SystemReading { available: 400, ..mac }.ceiling(Tier::Balanced, Some(700));
        assert_eq!(crowded, Ceiling { bytes: 460, source: "what other programs leave" });
    }

    proptest! {
        #[test]
        fn our_own_growth_never_moves_it_and_no_bound_is_passed(
            (footprint, available, grown) in (0..1u64 << 36, 0..1u64 << 36, 0..1u64 << 36),
            (working_set, group_limit, limit) in any::<(Option<u32>, Option<u32>, Option<u32>)>(),
        ) {
            let [working_set, group_limit, limit] = [working_set, group_limit, limit].map(|bytes| bytes.map(|bytes| u64::from(bytes) << 5));
            let before = SystemReading { footprint, available: available + grown, total: 1 << 38, working_set, group_limit, is_critical: false };
            let ceiling = before.ceiling(Tier::Balanced, limit);
            prop_assert_eq!(SystemReading { footprint: footprint + grown, available, ..before }.ceiling(Tier::Balanced, limit), ceiling);
            prop_assert!([working_set, group_limit, limit].into_iter().flatten().all(|bound| ceiling.bytes <= bound));
        }
    }
}
