//! What Whisper's decoder starts from, and which tokens it may write next.

use super::{Language, SpeechTokenizer, TIMESTAMPS};

/// The first timestamp of a window is at most one second.
const MAX_FIRST_TIMESTAMP: u32 = 50;
/// A prompt leaves half of the decoder's positions for the transcript.
const MAX_PROMPT_TOKENS: usize = 223;

#[derive(Debug, Clone, Default)]
pub struct SpeechOptions {
    /// `None` is detected.
    pub language: Option<Language>,
    /// Into English.
    pub translates: bool,
    pub has_timestamps: bool,
    /// Words that guide the spelling and the style.
    pub prompt: String,
    pub temperature: f32,
}

impl SpeechTokenizer {
    /// The tokens that the transcript follows.
    pub fn prefix(&self, options: &SpeechOptions, language: Language) -> Vec<u32> {
        let (special, mut prefix) = (&self.special, Vec::new());
        if !options.prompt.trim().is_empty() {
            let prompt = self.encode(&format!(" {}", options.prompt.trim()));
            prefix.push(special.previous);
            prefix.extend(&prompt[prompt.len().saturating_sub(MAX_PROMPT_TOKENS)..]);
        }
        prefix.push(special.start);
        if !special.languages.is_empty() {
            let task = if options.translates { special.translate } else { special.transcribe };
            prefix.extend([special.languages.start + language.0, task]);
        }
        prefix.extend((!options.has_timestamps).then_some(special.no_timestamps));
        prefix
    }

    /// What to add to each token's logit after `written`: 0, or minus infinity to forbid it.
    /// Timestamps come in pairs around each piece of text, and never go back.
    pub fn logit_mask(&self, written: &[u32], has_timestamps: bool) -> Vec<f32> {
        let (end, first) = (self.special.end, self.special.first_timestamp);
        let all = first + TIMESTAMPS;
        let latest = written.iter().copied().rfind(|&token| token >= first).unwrap_or(first);
        let (text, timestamps) = match *written {
            _ if !has_timestamps => (0..end + 1, 0..0),
            [] => (0..0, first..first + MAX_FIRST_TIMESTAMP + 1),
            [.., before, last] if last >= first && before < first => (end..end + 1, latest..all),
            [.., last] if last >= first => (0..end + 1, 0..0),
            _ => (0..end + 1, latest + 1..all),
        };
        let mut mask = vec![f32::NEG_INFINITY; all as usize];
        for allowed in [text, timestamps] {
            mask[allowed.start as usize..allowed.end as usize].fill(0.0);
        }
        let blank = self.ids.get(&b" "[..]).into_iter().chain([&end]);
        for &token in self.suppressed.iter().chain(blank.filter(|_| written.is_empty())) {
            mask[token as usize] = f32::NEG_INFINITY;
        }
        mask
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use crate::speech::tests::MULTILINGUAL;
    use crate::{WINDOW_FRAMES, split_window};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn whatever_the_rules_allow_moves_on_and_keeps_its_times_in_order(
            choices in prop::collection::vec(any::<(bool, Index)>(), 1..12),
            frames in 1..=WINDOW_FRAMES,
        ) {
            let (special, mut written) = (&MULTILINGUAL.special, Vec::new());
            for (wants_time, choice) in choices {
                let mask = MULTILINGUAL.logit_mask(&written, true);
                let allowed = (0..mask.len() as u32).filter(|&token| mask[token as usize] == 0.0);
                let (times, text): (Vec<_>, Vec<_>) =
                    allowed.partition(|&token| token >= special.first_timestamp);
                let is_time = !times.is_empty() && (wants_time || text.len() <= 1);
                match *choice.get(if is_time { &times } else { &text }) {
                    token if token == special.end => break,
                    token => written.push(token),
                }
            }
            let (pieces, advance) = split_window(&written, special.first_timestamp, frames);
            prop_assert!((1..=frames).contains(&advance));
            let times = pieces.iter().flat_map(|piece| [piece.frames.start, piece.frames.end]);
            prop_assert!(times.chain([advance]).is_sorted(), "{pieces:?}");
        }
    }
}
