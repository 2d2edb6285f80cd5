//! Chooses the speculation depth (the number of draft tokens) from measured step times and
//! acceptance rates. No MLX.

use std::collections::HashMap;

/// A draft token's expected gain must exceed its cost by this factor.
const MARGIN: f32 = 1.15;
/// After this many speculative steps comes one with no draft tokens, to measure the base time
/// again.
const REFRESH_EVERY: usize = 32;

/// The share of draft tokens that are accepted: a moving average that leaves its prior quickly.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AcceptanceRate {
    pub value: f32,
    samples: f32,
}

impl AcceptanceRate {
    pub fn prior(value: f32) -> Self {
        Self { value, samples: 2.0 }
    }

    pub fn observe(&mut self, accepted: bool) {
        self.samples = (self.samples + 1.0).min(8.0);
        self.value += (f32::from(accepted) - self.value) / self.samples;
    }
}

/// Averages step times. Noise only ever makes a step slower, so a slow sample gets little weight.
pub(super) fn moving_average(average: Option<f32>, seconds: f32) -> f32 {
    average.map_or(seconds, |average| {
        if seconds < average {
            average.midpoint(seconds)
        } else {
            average + 0.2 * (seconds - average).min(average)
        }
    })
}

#[derive(Debug, Clone, Copy)]
pub(super) struct StepCosts {
    /// Seconds for a step with no draft tokens.
    pub base: f32,
    /// Seconds that each draft token adds.
    pub per_token: f32,
}

/// The measured times of one model's decode steps, by batch size.
#[derive(Debug, Default)]
pub(crate) struct Timings(HashMap<usize, Timing>);

#[derive(Debug, Default)]
struct Timing {
    base: Option<f32>,
    per_token: Option<f32>,
    since_base: usize,
}

impl Timings {
    pub fn record(&mut self, batch_size: usize, draft_count: usize, seconds: f32) {
        let timing = self.0.entry(batch_size).or_default();
        if draft_count == 0 {
            (timing.base, timing.since_base) = (Some(moving_average(timing.base, seconds)), 0);
            // The cost is measured only while speculating, so let it decay until that is tried
            // again.
            timing.per_token = timing.per_token.map(|per_token| per_token * 0.997);
        } else if let Some(base) = timing.base {
            let per_token = ((seconds - base) / draft_count as f32)
                .clamp(0.02 * base / batch_size as f32, base);
            (timing.per_token, timing.since_base) =
                (Some(moving_average(timing.per_token, per_token)), timing.since_base + 1);
        }
    }

    /// `None` if a step with no draft tokens must be timed first.
    pub(super) fn costs(&self, batch_size: usize) -> Option<StepCosts> {
        let timing = self.0.get(&batch_size).filter(|timing| timing.since_base < REFRESH_EVERY)?;
        timing.base.map(|base| StepCosts {
            base,
            per_token: timing.per_token.unwrap_or(0.2 * base / batch_size as f32),
        })
    }
}

/// The draft tokens that one sequence could propose.
#[derive(Debug, Clone)]
pub(super) struct DraftOption {
    /// For each draft token, the probability that it is accepted if those before it are.
    pub acceptance: Vec<f32>,
    /// The time to propose and verify one draft token.
    pub seconds: f32,
}

/// Returns a depth for each option. It greedily adds the draft token with the best expected gain
/// per second, for as long as that raises the batch's throughput.
pub(super) fn choose_depths(options: &[DraftOption], batch_size: usize, base: f32) -> Vec<usize> {
    let (mut depths, mut tokens, mut seconds) = (vec![0; options.len()], batch_size as f32, base);
    loop {
        let next =
            options.iter().zip(&depths).enumerate().filter_map(|(index, (option, &depth))| {
                Some((
                    index,
                    option.acceptance.get(..=depth)?.iter().product::<f32>(),
                    option.seconds,
                ))
            });
        match next.max_by(|a, b| (a.1 * b.2).total_cmp(&(b.1 * a.2))) {
            Some((index, gain, cost)) if gain * seconds > MARGIN * tokens * cost => {
                depths[index] += 1;
                (tokens, seconds) = (tokens + gain, seconds + cost);
            }
            _ => return depths,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_chosen_depths_never_lower_the_expected_throughput(
            options in prop::collection::vec((prop::collection::vec(0.0..1.0f32, 0..8), 0.001..2.0f32), 1..6),
        ) {
            let options: Vec<_> = options.into_iter().map(|(acceptance, seconds)| DraftOption { acceptance, seconds }).collect();
            let (mut tokens, mut seconds) = (options.len() as f32, 1.0);
            for (option, depth) in options.iter().zip(choose_depths(&options, options.len(), 1.0)) {
                tokens += (1..=depth).map(|end| option.acceptance[..end].iter().product::<f32>()).sum::<f32>();
                seconds += depth as f32 * option.seconds;
            }
            prop_assert!(tokens / seconds >= options.len() as f32);
        }
    }

    #[test]
    fn depth_follows_the_acceptance_rate_and_the_measured_cost() {
        let depth = |acceptance: f32, step_with_four: f32| {
            let mut timings = Timings::default();
            timings.record(1, 0, 1.0);
            timings.record(1, 4, step_with_four);
            let costs = timings.costs(1).unwrap();
            choose_depths(
                &[DraftOption { acceptance: vec![acceptance; 7], seconds: costs.per_token }],
                1,
                costs.base,
            )[0]
        };
        assert_eq!(
            [depth(0.99, 1.2), depth(0.5, 1.4), depth(0.02, 1.2), depth(0.99, 5.0)],
            [7, 2, 0, 0]
        );
    }
}
