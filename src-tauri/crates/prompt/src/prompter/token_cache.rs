//! The tokens of the latest long prompts. An agent sends its whole history with every step, and
//! only the new text is tokenized.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use super::shared_length;
use crate::vocabulary::Boundary;
use crate::{Result, Vocabulary};

/// Room for four prompts of 200,000 tokens. It passes as the process's overhead.
const BUDGET_BYTES: usize = 8 << 20;
/// A shorter text takes a millisecond or two.
const MIN_TEXT_BYTES: usize = 2048;

#[derive(Debug)]
struct Entry {
    text: String,
    guard: char,
    tokens: Vec<u32>,
    boundaries: Vec<Boundary>,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.tokens[..]) + size_of_val(&self.boundaries[..])
    }
}

/// Least recently used first.
#[derive(Debug, Default)]
pub(super) struct TokenCache(Mutex<VecDeque<Arc<Entry>>>);

impl TokenCache {
    /// The same tokens as [`Vocabulary::encode_guarded`] gives.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, guard: char) -> Result<Vec<u32>> {
        let entries = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known: Vec<_> = entries().iter().filter(|own| own.guard == guard).cloned().collect();
        let matches = known.into_iter().filter_map(|entry| {
            let shared = shared_length(entry.text.as_bytes(), text.as_bytes());
            let usable = entry.boundaries.partition_point(|boundary| boundary.bytes.end <= shared);
            Some((usable.checked_sub(1)?, entry))
        });
        let best = matches.max_by_key(|(index, entry)| entry.boundaries[*index].token);
        // Tokenizing resumes at a special token, across which nothing merges.
        let (start, mut tokens, mut boundaries) = match &best {
            Some((index, entry)) => {
                let Boundary { bytes, token } = &entry.boundaries[*index];
                (bytes.start, entry.tokens[..*token].to_vec(), entry.boundaries[..*index].to_vec())
            }
            None => Default::default(),
        };
        vocabulary
            .encode_from(text, start, Some(guard), &mut tokens, |own| boundaries.push(own))?;

        let (text_bytes, mut entries) = (text.len(), entries());
        if (MIN_TEXT_BYTES..BUDGET_BYTES / 2).contains(&text_bytes) {
            // A conversation's new prompt replaces its last one.
            entries.retain(|own| {
                best.as_ref().is_none_or(|(_, old)| {
                    !Arc::ptr_eq(own, old) || 10 * start < 9 * old.text.len()
                })
            });
            let entry = Entry { text: text.into(), guard, tokens: tokens.clone(), boundaries };
            entries.push_back(Arc::new(entry));
            let mut total: usize = entries.iter().map(|entry| entry.bytes()).sum();
            while let Some(oldest) = entries.pop_front_if(|_| total > BUDGET_BYTES) {
                total -= oldest.bytes();
            }
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn resuming_gives_the_same_tokens_as_starting_again() {
        let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures/tiny");
        for family in ["qwen3", "gemma4", "mistral3"] {
            let (vocabulary, cache) =
                (Vocabulary::open(&tiny.join(family)).unwrap(), TokenCache::default());
            let mut specials: Vec<String> =
                vocabulary.special_ids().filter_map(|id| vocabulary.added_spelling(id)).collect();
            specials.sort();
            let plain = ["the", " bird", " ", "\n", "é", "<", "\u{FDD0}", "ing"].map(String::from);
            let piece = prop_oneof![
                prop::sample::select(specials.clone()),
                prop::sample::select(plain.to_vec())
            ];
            let ending = prop::collection::vec(piece, 0..12).prop_map(|pieces| pieces.concat());
            let opening = format!("{}{}", "a bird ".repeat(300), specials[0]);
            proptest!(ProptestConfig::with_cases(40), |(first in &ending, second in &ending, cut: prop::sample::Index)| {
                let kept = &first[..first.floor_char_boundary(cut.index(first.len() + 1))];
                for text in [format!("{opening}{first}"), format!("{opening}{kept}{second}")] {
                    let expected = vocabulary.encode_guarded(&text, Some('\u{FDD0}'));
                    prop_assert_eq!(cache.encode(&vocabulary, &text, '\u{FDD0}'), expected);
                }
            });
        }
    }
}
