//! Keeps a special token that someone typed from becoming that token.
//!
//! A guard character is put inside the spelling before the template runs. The tokenizer drops it
//! after it has picked out the real special tokens, so what was typed is tokenized as plain text.

use std::collections::HashSet;

#[derive(Debug, Default)]
pub(crate) struct Escaper {
    spellings: HashSet<String>,
    /// Every proper prefix of a spelling.
    openings: HashSet<String>,
    /// The first character of each spelling. There are few, and most text has none of them.
    initials: Vec<char>,
}

impl Escaper {
    pub fn new(spellings: impl IntoIterator<Item = String>) -> Self {
        let spellings: HashSet<String> = spellings.into_iter().collect();
        let openings = spellings
            .iter()
            .flat_map(|spelling| {
                spelling.char_indices().skip(1).map(|(end, _)| spelling[..end].to_owned())
            })
            .collect();
        let initials: HashSet<char> =
            spellings.iter().filter_map(|own| own.chars().next()).collect();
        Self { spellings, openings, initials: initials.into_iter().collect() }
    }

    pub fn escape(&self, text: &str, guard: char) -> String {
        let mut escaped = String::with_capacity(text.len());
        for (start, character) in text.char_indices() {
            escaped.push(character);
            if self.initials.contains(&character) && self.opens_token(&text[start..]) {
                escaped.push(guard);
            }
        }
        escaped
    }

    /// Also true when the text ends midway, because the next part could finish the spelling.
    fn opens_token(&self, text: &str) -> bool {
        for (start, character) in text.char_indices() {
            let prefix = &text[..start + character.len_utf8()];
            if self.spellings.contains(prefix) {
                return true;
            }
            if !self.openings.contains(prefix) {
                return false;
            }
        }
        true
    }
}

/// A noncharacter or private-use character that none of the texts holds.
pub(crate) fn unused_guard<'a>(texts: impl Iterator<Item = &'a str>) -> Option<char> {
    let used: HashSet<char> = texts.flat_map(str::chars).filter(|&c| c >= '\u{FDD0}').collect();
    ('\u{FDD0}'..='\u{FDEF}').chain('\u{100000}'..='\u{10FFFD}').find(|guard| !used.contains(guard))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_spelling_survives_and_no_text_is_lost(
            parts in prop::collection::vec("(<|im|age|>|<image>|\\||e|\u{FDD0}| ){0,6}", 0..4),
        ) {
            let escaper = Escaper::new(["<image>".to_owned(), "<|e|>".to_owned()]);
            let guard = unused_guard(parts.iter().map(String::as_str)).unwrap();
            let joined: String = parts.iter().map(|part| escaper.escape(part, guard)).collect();
            prop_assert!(!joined.contains("<image>") && !joined.contains("<|e|>"));
            prop_assert_eq!(joined.replace(guard, ""), parts.concat());
        }
    }
}
