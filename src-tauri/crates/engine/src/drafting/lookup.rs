//! Guesses that the text goes on as it did where its last few tokens stood before. No MLX.

use super::Rate;

/// The odds to start from, by the length of the match. Longer matches count as the last.
const ODDS: [f32; 6] = [0.1, 0.3, 0.5, 0.6, 0.7, 0.85];
/// A match this long is taken without looking for a longer one.
const LONG_ENOUGH: usize = 12;

pub(super) struct Lookup {
    rates: [Rate; ODDS.len()],
    /// The last match's length and what followed it, whether or not that was put to the model.
    last: (usize, Vec<u32>),
}

impl Default for Lookup {
    fn default() -> Self {
        Self { rates: ODDS.map(Rate::prior), last: (0, Vec::new()) }
    }
}

/// The latest of the longest earlier stretches that equal the end: its length, and where it ends.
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

impl Lookup {
    fn rate(&mut self, length: usize) -> &mut Rate {
        &mut self.rates[length.min(ODDS.len()) - 1]
    }

    /// Up to `most` tokens, all below `vocabulary`, and the odds of each.
    pub fn find(&mut self, tokens: &[u32], most: usize, vocabulary: u32) -> (Vec<u32>, Vec<f32>) {
        self.last = longest_match(tokens).map_or((0, Vec::new()), |(length, end)| {
            (
                length,
                tokens[end..]
                    .iter()
                    .copied()
                    .cycle()
                    .take(most)
                    .take_while(|&token| token < vocabulary)
                    .collect(),
            )
        });
        let (length, found) = self.last.clone();
        let odds = (0..found.len()).map(|right| self.rate(length + right).share).collect();
        (found, odds)
    }

    /// Checking a guess against what was written costs nothing, so the odds are always current.
    pub fn learn(&mut self, written: &[u32]) {
        let (length, found) = std::mem::take(&mut self.last);
        for (right, (guess, token)) in found.iter().zip(written).enumerate() {
            self.rate(length + right).observe(guess == token);
            if guess != token {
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
        fn a_repeated_passage_is_continued(passage in Just((0..40u32).collect::<Vec<_>>()).prop_shuffle(), said in 1..30usize) {
            let tokens = [&passage[..], &[77], &passage[..said]].concat();
            prop_assert_eq!(Lookup::default().find(&tokens, 7, 100).0, &passage[said..said + 7]);
        }

        #[test]
        fn guesses_stay_within_their_bounds(tokens in prop::collection::vec(0..6u32, 0..30), most in 0..9usize) {
            let (found, odds) = Lookup::default().find(&tokens, most, 5);
            prop_assert!(found.len() <= most && found.len() == odds.len() && found.iter().all(|&token| token < 5));
        }
    }

    #[test]
    fn wrong_guesses_lower_the_odds() {
        let mut lookup = Lookup::default();
        for _ in 0..20 {
            lookup.find(&[1, 2, 3, 1, 2], 1, 9);
            lookup.learn(&[8]);
        }
        assert!(lookup.find(&[1, 2, 3, 1, 2], 1, 9).1[0] < 0.02);
    }
}
