//! How many tokens are worth guessing, from what steps and guesses have measured. No MLX.

use std::collections::HashMap;

/// A guess must promise this much more than it costs.
const MARGIN: f32 = 1.15;
/// After this many steps with guesses comes one without, to keep its time known.
const REFRESH_EVERY: usize = 32;

/// How often something happens: a mean that leaves its prior quickly, and then follows the recent past.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rate {
    pub share: f32,
    samples: f32,
}

impl Rate {
    pub fn prior(share: f32) -> Self {
        Self { share, samples: 2.0 }
    }

    pub fn observe(&mut self, happened: bool) {
        self.samples = (self.samples + 1.0).min(8.0);
        self.share += (f32::from(happened) - self.share) / self.samples;
    }
}

/// A running time. A stall only makes a step slower, so one slow sample counts for little.
pub(super) fn blend(known: Option<f32>, seconds: f32) -> f32 {
    known.map_or(seconds, |known| {
        if seconds < known {
            known.midpoint(seconds)
        } else {
            known + 0.2 * (seconds - known).min(known)
        }
    })
}

#[derive(Debug, Clone, Copy)]
pub(super) struct StepCosts {
    /// Seconds for a step with no guesses.
    pub plain: f32,
    /// What each guess adds.
    pub row: f32,
}

/// One model's decode steps, by how many streams shared them.
#[derive(Debug, Default)]
pub(crate) struct Timings(HashMap<usize, Timing>);

#[derive(Debug, Default)]
struct Timing {
    plain: Option<f32>,
    row: Option<f32>,
    since_plain: usize,
}

impl Timings {
    pub fn record(&mut self, streams: usize, guesses: usize, seconds: f32) {
        let timing = self.0.entry(streams).or_default();
        if guesses == 0 {
            (timing.plain, timing.since_plain) = (Some(blend(timing.plain, seconds)), 0);
            // What is not tried is not measured, so an old estimate slowly turns hopeful.
            timing.row = timing.row.map(|row| row * 0.997);
        } else if let Some(plain) = timing.plain {
            let row =
                ((seconds - plain) / guesses as f32).clamp(0.02 * plain / streams as f32, plain);
            (timing.row, timing.since_plain) =
                (Some(blend(timing.row, row)), timing.since_plain + 1);
        }
    }

    /// `None` if a plain step must be timed first.
    pub(super) fn costs(&self, streams: usize) -> Option<StepCosts> {
        let timing = self.0.get(&streams).filter(|timing| timing.since_plain < REFRESH_EVERY)?;
        timing.plain.map(|plain| StepCosts {
            plain,
            row: timing.row.unwrap_or(0.2 * plain / streams as f32),
        })
    }
}

/// What one sequence could guess.
#[derive(Debug, Clone)]
pub(super) struct Offer {
    /// That each guess is right, if those before it are.
    pub odds: Vec<f32>,
    /// For making and checking one.
    pub seconds: f32,
}

/// Adds the guess that gives the most tokens for its time, for as long as that speeds the batch up.
pub(super) fn choose(offers: &[Offer], streams: usize, plain: f32) -> Vec<usize> {
    let (mut depths, mut tokens, mut seconds) = (vec![0; offers.len()], streams as f32, plain);
    loop {
        let next = offers.iter().zip(&depths).enumerate().filter_map(|(index, (offer, &depth))| {
            Some((index, offer.odds.get(..=depth)?.iter().product::<f32>(), offer.seconds))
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
        fn guessing_never_promises_less_than_not_guessing(
            offers in prop::collection::vec((prop::collection::vec(0.0..1.0f32, 0..8), 0.001..2.0f32), 1..6),
        ) {
            let offers: Vec<_> = offers.into_iter().map(|(odds, seconds)| Offer { odds, seconds }).collect();
            let (mut tokens, mut seconds) = (offers.len() as f32, 1.0);
            for (offer, depth) in offers.iter().zip(choose(&offers, offers.len(), 1.0)) {
                tokens += (1..=depth).map(|end| offer.odds[..end].iter().product::<f32>()).sum::<f32>();
                seconds += depth as f32 * offer.seconds;
            }
            prop_assert!(tokens / seconds >= offers.len() as f32);
        }
    }

    #[test]
    fn depth_follows_the_odds_and_the_measured_cost() {
        let depth = |odds: f32, step_with_four: f32| {
            let mut timings = Timings::default();
            timings.record(1, 0, 1.0);
            timings.record(1, 4, step_with_four);
            let costs = timings.costs(1).unwrap();
            choose(&[Offer { odds: vec![odds; 7], seconds: costs.row }], 1, costs.plain)[0]
        };
        assert_eq!(
            [depth(0.99, 1.2), depth(0.5, 1.4), depth(0.02, 1.2), depth(0.99, 5.0)],
            [7, 2, 0, 0]
        );
    }
}
