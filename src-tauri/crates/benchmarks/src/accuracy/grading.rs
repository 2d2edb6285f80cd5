//! Whether a reply is right.

use std::fmt::{self, Display};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

const NUMBER_WORDS: [&str; 11] =
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns are constants")
}

static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:\B[-−]\$?)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)")
});
static FINAL_MARK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i)####|\\boxed|answer is|answer:"));
/// The likelier ways to name a choice come first.
static LETTERS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [
        r"(?i:answer|option|choice)(?i: is| would be)?\W{1,8}([A-Z])(?:$|[^\w ]| [^a-z]| because| is\b)",
        r"^\W*([A-Za-z])(?:\W*$|[.):*\n])",
        r"\(([A-Z])\)|(?m:^|\bis )\W*([A-Z])(?:[.)*]|$)",
    ]
    .map(pattern)
});

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Expected {
    Choice {
        index: usize,
        choices: Vec<String>,
    },
    Number(f64),
    /// The reply has the word, and none of the wrong alternatives.
    Word {
        word: &'static str,
        rivals: Vec<&'static str>,
    },
    Exactly(String),
    /// The reply has the word, and no lower-case letter.
    Capitals(String),
    Bullets(usize),
    Json(Value),
}

pub(super) fn letter(index: usize) -> char {
    char::from(b'A' + index as u8)
}

fn words(text: &str) -> Vec<String> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// The number after the last mark of a final answer, or else the last number.
fn number_in(reply: &str) -> Option<f64> {
    let marked =
        FINAL_MARK.find_iter(reply).last().and_then(|mark| NUMBER.find_at(reply, mark.end()));
    match marked.or_else(|| NUMBER.find_iter(reply).last()) {
        Some(found) => found.as_str().replace([',', '$'], "").replace('−', "-").parse().ok(),
        None => words(reply)
            .iter()
            .rev()
            .find_map(|word| NUMBER_WORDS.iter().position(|name| name == word))
            .map(|value| value as f64),
    }
}

/// By its letter, or else by its text.
fn choice_in(reply: &str, choices: &[String]) -> Option<usize> {
    let by_letter = LETTERS.iter().find_map(|pattern| {
        let found = pattern.captures(reply)?.iter().skip(1).flatten().next()?;
        Some(usize::from(found.as_str().as_bytes()[0].to_ascii_uppercase() - b'A'))
            .filter(|&index| index < choices.len())
    });
    by_letter.or_else(|| {
        let said = words(reply);
        let is_said = |choice: &String| {
            let choice = words(choice);
            !choice.is_empty() && said.windows(choice.len()).any(|run| run == choice)
        };
        let mut named = (0..choices.len()).filter(|&index| is_said(&choices[index]));
        named.next().filter(|_| named.next().is_none())
    })
}

impl Expected {
    pub fn is_met_by(&self, reply: &str) -> bool {
        let reply = reply.trim();
        let says = |word: &str| words(reply).iter().any(|said| said == word);
        match self {
            Self::Choice { index, choices } => choice_in(reply, choices) == Some(*index),
            Self::Number(value) => {
                number_in(reply).is_some_and(|found| (found - value).abs() <= 1e-6)
            }
            Self::Word { word, rivals } => says(word) && !rivals.iter().any(|rival| says(rival)),
            Self::Exactly(text) => words(reply) == words(text),
            Self::Capitals(word) => says(word) && !reply.contains(char::is_lowercase),
            Self::Bullets(count) => {
                reply.lines().count() == *count && reply.lines().all(|line| line.starts_with("- "))
            }
            Self::Json(value) => {
                let bare = reply.trim_matches('`').trim_start_matches("json");
                serde_json::from_str::<Value>(bare).is_ok_and(|found| found == *value)
            }
        }
    }
}

impl Display for Expected {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Choice { index, .. } => write!(out, "{}", letter(*index)),
            Self::Number(value) => write!(out, "{value}"),
            Self::Word { word, .. } => write!(out, "{word}"),
            Self::Exactly(text) => write!(out, "{text}"),
            Self::Capitals(word) => write!(out, "capitals only, with {}", word.to_uppercase()),
            Self::Bullets(count) => write!(out, "{count} lines that start with \"- \""),
            Self::Json(value) => write!(out, "{value}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_choice_is_found_however_it_is_worded() {
        let choices = ["Rome", "Paris", "New York", "Oslo"].map(String::from);
        for reply in [
            "B",
            "b",
            "B.",
            "(B)",
            "**B**",
            "B) Paris",
            "The answer is B.",
            "Answer: B",
            "A good guess is Paris.",
            "A is wrong, so the answer is (B)",
            "It is B.",
        ] {
            assert_eq!(choice_in(reply, &choices), Some(1), "{reply}");
        }
        for reply in ["", "I do not know.", "A city.", "Rome or Paris", "E"] {
            assert_eq!(choice_in(reply, &choices), None, "{reply}");
        }
    }

    #[test]
    fn the_final_number_counts() {
        for (reply, value) in [
            ("3 + 4 = 7", 7.0),
            ("#### 1,250\nThat is 2 more.", 1250.0),
            ("It costs $18.50.", 18.5),
            ("10-3", 3.0),
            ("So -4.", -4.0),
            ("\\boxed{12} in 3 days", 12.0),
            ("There are three.", 3.0),
        ] {
            assert_eq!(number_in(reply), Some(value), "{reply}");
        }
    }

    proptest! {
        #[test]
        fn a_marked_answer_beats_whatever_came_before(before in "\\PC{0,40}", value in -99_999..99_999i32) {
            let reply = format!("{before}\n#### {value}");
            prop_assert!(Expected::Number(value.into()).is_met_by(&reply));
            prop_assert!(!Expected::Number((value + 1).into()).is_met_by(&reply));
            prop_assert!(choice_in(&before, &["x".into(), "y".into()]).is_none_or(|index| index < 2));
        }
    }
}
