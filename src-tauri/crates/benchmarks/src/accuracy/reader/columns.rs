//! What a column or a key holds, by its name.

use std::sync::LazyLock;

use regex::Regex;

use super::{Entry, Result};

const QUESTION: [&str; 7] =
    ["question", "questions", "questiontext", "problem", "prompt", "query", "input"];
/// Where several are present, the earliest here counts.
const ANSWER: [&str; 14] = [
    "answerkey",
    "answerletter",
    "correctanswer",
    "finalanswer",
    "answer",
    "answers",
    "answerindex",
    "correctoption",
    "correct",
    "target",
    "label",
    "expected",
    "solution",
    "output",
];
const CATEGORY: [&str; 3] = ["subject", "category", "topic"];

static QUOTED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)""#).expect("the pattern is a constant")
});

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Columns {
    pub question: usize,
    answer: usize,
    category: Option<usize>,
    list: Option<usize>,
    choices: Vec<usize>,
}

/// Where a choice's column comes among them, for names such as `B`, `Option B` and `choice_2`.
fn choice_rank(name: &str) -> Option<u8> {
    let rest =
        ["option", "choice", "answer", "op"].iter().find_map(|prefix| name.strip_prefix(prefix));
    match rest.unwrap_or(name).as_bytes() {
        [letter @ b'a'..=b'j'] => Some(letter - b'a'),
        _ => rest?.parse().ok(),
    }
}

impl Columns {
    pub fn named<'a>(names: impl Iterator<Item = &'a str>) -> Option<Self> {
        let plain = |name: &str| {
            name.chars()
                .filter(|letter| letter.is_alphanumeric())
                .collect::<String>()
                .to_lowercase()
        };
        let names: Vec<String> = names.map(plain).collect();
        let find = |known: &[&str]| {
            known.iter().find_map(|known| names.iter().position(|name| name == known))
        };
        let mut choices: Vec<_> = names
            .iter()
            .enumerate()
            .filter_map(|(at, name)| Some((choice_rank(name)?, at)))
            .collect();
        choices.sort_unstable();
        Some(Self {
            question: find(&QUESTION)?,
            answer: find(&ANSWER)?,
            category: find(&CATEGORY),
            list: find(&["choices", "options"]),
            choices: choices.into_iter().map(|(_, at)| at).collect(),
        })
    }

    /// MMLU's own files have no header: a question, its choices, and the answer.
    pub fn by_position(question: usize, answer: usize) -> Self {
        Self {
            question,
            answer,
            category: None,
            list: None,
            choices: (question + 1..answer).collect(),
        }
    }

    pub fn entry(&self, place: String, cells: &[String]) -> Result<Entry> {
        let cell = |at: usize| cells.get(at).map_or("", |cell| cell.trim()).to_owned();
        let list = self.list.map(cell).filter(|list| !list.is_empty());
        let mut choices = match &list {
            Some(text) => parse_list(text).ok_or_else(|| {
                format!("{place}: the choices are not a list, such as [\"yes\", \"no\"].")
            })?,
            None => self.choices.iter().copied().map(cell).collect(),
        };
        while choices.pop_if(|choice| choice.is_empty()).is_some() {}
        Ok(Entry {
            place,
            category: self.category.map(cell).unwrap_or_default(),
            question: cell(self.question),
            answer: cell(self.answer),
            has_list: list.is_some(),
            choices,
        })
    }
}

/// As JSON, Python and NumPy print one, or with bars between.
fn parse_list(text: &str) -> Option<Vec<String>> {
    use serde_json::Value;
    let items = match serde_json::from_str(text) {
        Ok(Value::Array(items)) => items,
        // ARC's form, or an object keyed by letter.
        Ok(Value::Object(mut fields)) => match fields.remove("text") {
            Some(Value::Array(items)) => items,
            _ => {
                fields.sort_keys();
                fields.into_values().collect()
            }
        },
        _ if text.starts_with('[') => {
            let inner =
                QUOTED.captures_iter(text).filter_map(|found| found.get(1).or(found.get(2)));
            inner
                .map(|item| item.as_str().replace("\\'", "'").replace("\\\\", "\\").into())
                .collect()
        }
        _ => text.split('|').map(Value::from).collect(),
    };
    let choices: Vec<_> = items
        .iter()
        .map(|item| super::json::text_of(item.get("text").unwrap_or(item)).trim().to_owned())
        .collect();
    (choices.len() > 1).then_some(choices)
}
