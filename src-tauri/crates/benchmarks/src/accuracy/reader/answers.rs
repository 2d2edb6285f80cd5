//! What the answers of a file mean. Where they could mean two things, the whole file decides; if
//! it cannot, that is an error.

use std::sync::LazyLock;

use regex::Regex;

use super::{Entry, Result};
use crate::accuracy::Question;
use crate::accuracy::grading::{Expected, letter};

const MAX_CHOICES: usize = 26;
const CHOICE_TOKENS: usize = 32;
const WORKING_TOKENS: usize = 512;

/// Patterns for a number with a decimal point, and for one with a decimal comma.
static NOTATIONS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [(",", r"\."), (r"\.", ",")].map(|(group, point)| {
        let digits =
            format!("[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2}})*(?:{group}[0-9]{{3}})+|[0-9]*");
        Regex::new(&format!("^[-+]?(?:{digits})(?:{point}[0-9]*)?(?:[eE][-+]?[0-9]+)?$"))
            .expect("the patterns are constants")
    })
});

/// A way to read an answer. Each gives `None` where it does not apply.
type Reading<T> = fn(&Entry) -> Option<T>;

const CHOICE_READINGS: [Reading<usize>; 3] = [
    |entry| position(entry, 0),
    |entry| position(entry, 1),
    |entry| {
        entry.choices.iter().position(|choice| choice.to_lowercase() == entry.answer.to_lowercase())
    },
];
const NUMBER_READINGS: [Reading<f64>; 2] =
    [|entry| number(&entry.answer, false), |entry| number(&entry.answer, true)];

/// `B`, `b`, `(B)`, `B.` and `B) Paris`.
fn letter_index(answer: &str) -> Option<usize> {
    match answer.trim_start_matches('(').as_bytes() {
        [letter] | [letter, b')' | b'.'] | [letter, b')' | b'.' | b':', b' ', ..]
            if letter.is_ascii_alphabetic() =>
        {
            Some(usize::from(letter.to_ascii_uppercase() - b'A'))
        }
        _ => None,
    }
}

pub(super) fn is_letter(answer: &str) -> bool {
    letter_index(answer).is_some()
}

pub(super) fn is_numeric(answer: &str) -> bool {
    number(answer, false).or(number(answer, true)).is_some()
}

fn position(entry: &Entry, first: usize) -> Option<usize> {
    let whole = entry
        .answer
        .split_once(['.', ','])
        .filter(|(_, rest)| rest.bytes().all(|digit| digit == b'0'));
    let count: usize = whole.map_or(&*entry.answer, |(whole, _)| whole).parse().ok()?;
    count.checked_sub(first).filter(|&index| index < entry.choices.len())
}

/// GSM8K puts the number after its working, behind `####`.
fn number(answer: &str, has_decimal_comma: bool) -> Option<f64> {
    let is_decoration = |letter: char| letter.is_whitespace() || "$€£¥%'’".contains(letter);
    let text = answer.rsplit("####").next()?.replace(is_decoration, "").replace('−', "-");
    let text = match text.strip_prefix('(').and_then(|text| text.strip_suffix(')')) {
        Some(owed) => format!("-{owed}"),
        None => text,
    };
    NOTATIONS[usize::from(has_decimal_comma)].find(&text)?;
    let plain = if has_decimal_comma {
        text.replace('.', "").replace(',', ".")
    } else {
        text.replace(',', "")
    };
    plain.parse().ok().filter(|value: &f64| value.is_finite())
}

/// The readings that apply to every entry; if none does, all of them, to be tried on each.
fn shared<T>(readings: &[Reading<T>], entries: &[&Entry]) -> Vec<usize> {
    let all = || 0..readings.len();
    let holding: Vec<usize> =
        all().filter(|&at| entries.iter().all(|entry| readings[at](entry).is_some())).collect();
    if holding.is_empty() { all().collect() } else { holding }
}

/// What `entry` means, unless the readings in `allowed` disagree. If `prefers_first`, that one
/// wins.
fn meaning<T: PartialEq>(
    entry: &Entry,
    readings: &[Reading<T>],
    allowed: &[usize],
    prefers_first: bool,
) -> std::result::Result<T, bool> {
    let mut found = allowed.iter().filter_map(|&at| readings[at](entry));
    let first = found.next().ok_or(false)?;
    if prefers_first || found.all(|other| other == first) { Ok(first) } else { Err(true) }
}

pub(super) fn questions(entries: Vec<Entry>, has_semicolons: bool) -> Result<Vec<Question>> {
    let (open, closed): (Vec<&Entry>, Vec<_>) =
        entries.iter().partition(|entry| entry.choices.is_empty());
    let unlettered: Vec<_> = closed.into_iter().filter(|entry| !is_letter(&entry.answer)).collect();
    let (for_choices, for_numbers) =
        (shared(&CHOICE_READINGS, &unlettered), shared(&NUMBER_READINGS, &open));

    let question = |entry: &Entry| {
        let (place, answer, count) = (&entry.place, &entry.answer, entry.choices.len());
        if entry.question.is_empty() || answer.is_empty() {
            return Err(format!(
                "{place} has no {}.",
                if entry.question.is_empty() { "question" } else { "answer" }
            ));
        }
        if count == 0 {
            let prefers_point = !has_semicolons || answer.contains("####");
            let value = meaning(entry, &NUMBER_READINGS, &for_numbers, prefers_point).map_err(|is_ambiguous| match is_ambiguous {
                true => format!("{place}: \"{answer:.60}\" could be thousands or a decimal. Write it without a thousands separator, or with other than three decimals."),
                false => format!("{place}: the answer \"{answer:.60}\" is not a number, and the question has no choices."),
            })?;
            return Ok(worded(entry, Expected::Number(value)));
        }
        if !(2..=MAX_CHOICES).contains(&count) {
            return Err(format!("{place} needs from 2 to {MAX_CHOICES} choices, and has {count}."));
        }
        let index = match letter_index(answer).filter(|&index| index < count) {
            Some(index) => index,
            None => meaning(entry, &CHOICE_READINGS, &for_choices, entry.has_list).map_err(|is_ambiguous| match is_ambiguous {
                true => format!("{place}: the answer \"{answer:.60}\" could name more than one choice. Give the answers as letters."),
                false => format!("{place}: the answer \"{answer:.60}\" is none of the choices A to {}.", letter(count - 1)),
            })?,
        };
        Ok(worded(entry, Expected::Choice { index, choices: entry.choices.clone() }))
    };
    entries.iter().map(question).collect()
}

fn worded(entry: &Entry, expected: Expected) -> Question {
    let choices: String = entry
        .choices
        .iter()
        .enumerate()
        .map(|(index, choice)| format!("\n{}. {choice}", letter(index)))
        .collect();
    let (kind, request, max_tokens) = match expected {
        Expected::Choice { .. } => (
            "multiple choice",
            "Answer with the letter of the correct choice alone.",
            CHOICE_TOKENS,
        ),
        _ => (
            "numeric",
            "Work it out step by step, and end with \"####\" and the number.",
            WORKING_TOKENS,
        ),
    };
    Question {
        category: format!("{:.60}", if entry.category.is_empty() { kind } else { &entry.category }),
        prompt: format!("{}{choices}\n\n{request}", entry.question),
        picture: None,
        expected,
        max_tokens,
    }
}
