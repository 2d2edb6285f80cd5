//! Prompt lookup (n-gram speculation): finds the last few tokens earlier in the text, and proposes
//! what followed them there. No MLX.

use super::AcceptanceRate;

/// The initial acceptance rate for each match length. Longer matches use the last.
const PRIOR_RATES: [f32; 6] = [0.1, 0.3, 0.5, 0.6, 0.7, 0.85];
/// A match this long is taken without looking for a longer one.
const LONG_ENOUGH: usize = 12;

pub(super) struct PromptLookup {
    rates: [AcceptanceRate; PRIOR_RATES.len()],
    /// The last match's length and continuation, even if it was not proposed.
    last: (usize, Vec<u32>),
}

impl Default for PromptLookup {
    fn default() -> Self {
        Self { rates: PRIOR_RATES.map(AcceptanceRate::prior), last: (0, Vec::new()) }
    }
}

/// The longest earlier match of the text's ending, the latest if several tie: its length and end.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let mut best: Option<(usize, usize)> = None;
    for end in (1..tokens.len()).rev().filter(|&end| tokens.last() == Some(&tokens[end - 1])) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONG_ENOUGH).take_while(|(a, b)| a == b).count();
        if best.is_none_or(|(longest, _)| length > longest) {
            best = Some((length, end));
        }
        if length == LONG_ENOUGH {
            break;
        }
    }
    best
}

impl PromptLookup {
    fn rate(&mut self, length: usize) -> &mut AcceptanceRate {
        &mut self.rates[length.min(PRIOR_RATES.len()) - 1]
    }

    /// Up to `max_tokens` draft tokens, all below `vocabulary`, and the acceptance rate of each.
    pub fn find(
        &mut self,
        tokens: &[u32],
        max_tokens: usize,
        vocabulary: u32,
    ) -> (Vec<u32>, Vec<f32>) {
        self.last = longest_match(tokens).map_or((0, Vec::new()), |(length, end)| {
            (
                length,
                tokens[end..]
                    .iter()
                    .copied()
                    .cycle()
                    .take(max_tokens)
                    .take_while(|&token| token < vocabulary)
                    .collect(),
            )
        });
        let (length, found) = self.last.clone();
        let acceptance =
            (0..found.len()).map(|matched| self.rate(length + matched).value).collect();
        (found, acceptance)
    }

    /// Compares the last continuation with what the model wrote. That costs nothing, so the rates
    /// stay current even while nothing is proposed.
    pub fn record_acceptance(&mut self, written: &[u32]) {
        let (length, found) = std::mem::take(&mut self.last);
        for (matched, (draft_token, token)) in found.iter().zip(written).enumerate() {
            self.rate(length + matched).observe(draft_token == token);
            if draft_token != token {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_repeated_passage_is_continued(passage in Just((0..40u32).collect::<Vec<_>>()).prop_shuffle(), repeated in 1..30usize) {
            let tokens = [&passage[..], &[77], &passage[..repeated]].concat();
            prop_assert_eq!(PromptLookup::default().find(&tokens, 7, 100).0, &passage[repeated..repeated + 7]);
        }

        #[test]
        fn draft_tokens_stay_within_their_bounds(tokens in prop::collection::vec(0..6u32, 0..30), max_tokens in 0..9usize) {
            let (found, acceptance) = PromptLookup::default().find(&tokens, max_tokens, 5);
            prop_assert!(found.len() <= max_tokens && found.len() == acceptance.len() && found.iter().all(|&token| token < 5));
        }
    }

    #[test]
    fn rejected_tokens_lower_the_acceptance_rate() {
        let mut lookup = PromptLookup::default();
        for _ in 0..20 {
            lookup.find(&[1, 2, 3, 1, 2], 1, 9);
            lookup.record_acceptance(&[8]);
        }
        assert!(lookup.find(&[1, 2, 3, 1, 2], 1, 9).1[0] < 0.02);
    }
}
