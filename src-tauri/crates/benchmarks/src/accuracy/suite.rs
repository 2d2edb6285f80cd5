//! The built-in questions. One seed always gives the same ones.

use fastrand::Rng;

use super::{Expected, Question};
use crate::pictures::{COLOURS, Picture};

const PER_CATEGORY: usize = 10;
const WORDS: [&str; 12] = [
    "apple", "river", "tiger", "piano", "lemon", "cloud", "house", "train", "bread", "chair",
    "night", "stone",
];

type Maker = fn(&mut Rng) -> (String, Option<Picture>, Expected);

/// The text categories come first, then those that need vision.
const CATEGORIES: [(&str, Maker, usize); 5] = [
    ("arithmetic", arithmetic, 48),
    ("instruction following", instruction, 64),
    ("colours", colour, 16),
    ("counting", counting, 16),
    ("reading", reading, 16),
];

/// The categories take turns. Each has its own random generator, so an LLM and a VLM get the same
/// text.
pub(super) fn generate(seed: u32, sees: bool, count: Option<usize>) -> Vec<Question> {
    let categories = &CATEGORIES[..if sees { 5 } else { 2 }];
    let mut streams: Vec<Rng> =
        (0..5).map(|index| Rng::with_seed(u64::from(seed) << 8 | index)).collect();
    let question = |number: usize| {
        let index = number % categories.len();
        let (category, make, max_tokens) = categories[index];
        let (prompt, picture, expected) = make(&mut streams[index]);
        Question { category: category.into(), prompt, picture, expected, max_tokens }
    };
    (0..count.unwrap_or(PER_CATEGORY * categories.len())).map(question).collect()
}

fn word(rng: &mut Rng) -> &'static str {
    WORDS[rng.u8(..WORDS.len() as u8) as usize]
}

fn arithmetic(rng: &mut Rng) -> (String, Option<Picture>, Expected) {
    let (small, other) = (rng.u32(2..13), rng.u32(2..20));
    let (large, second) = (rng.u32(10..500), rng.u32(10..100));
    let (sum, value) = match rng.u8(..5) {
        0 => (format!("{small} + {other}"), small + other),
        1 => (format!("{large} + {second}"), large + second),
        2 => (format!("{} - {second}", large + second), large),
        3 => (format!("{small} * {other}"), small * other),
        _ => (format!("{} / {small}", small * other), other),
    };
    (format!("What is {sum}? Answer with the number alone."), None, Expected::Number(value.into()))
}

fn instruction(rng: &mut Rng) -> (String, Option<Picture>, Expected) {
    let (topic, count) = (word(rng), rng.u8(2..5).into());
    let (prompt, expected) = match rng.u8(..5) {
        0 => (
            format!("Reply with the word \"{topic}\" and nothing else."),
            Expected::Exactly(topic.into()),
        ),
        1 => (
            format!("Write one short sentence with the word \"{topic}\", in capital letters only."),
            Expected::Capitals(topic.into()),
        ),
        2 => (
            format!(
                "Write the word \"{topic}\" {count} times, with spaces between, and nothing else."
            ),
            Expected::Exactly(vec![topic; count].join(" ")),
        ),
        3 => (
            format!(
                "Name exactly {count} animals, one on each line. Start each line with \"- \", and write nothing else."
            ),
            Expected::Bullets(count),
        ),
        _ => (
            format!("Reply with only a JSON object whose key \"word\" has the value \"{topic}\"."),
            Expected::Json(serde_json::json!({"word": topic})),
        ),
    };
    (prompt, None, expected)
}

fn colour(rng: &mut Rng) -> (String, Option<Picture>, Expected) {
    let (name, levels) = COLOURS[rng.u8(..COLOURS.len() as u8) as usize];
    let rivals = COLOURS.iter().map(|(other, _)| *other).filter(|other| *other != name).collect();
    let picture = Picture::Square(levels.map(|level| level.saturating_sub(rng.u8(..12))));
    (
        "What colour is the square? Answer in one word.".into(),
        Some(picture),
        Expected::Word { word: name, rivals },
    )
}

fn counting(rng: &mut Rng) -> (String, Option<Picture>, Expected) {
    let (mut cells, count) = ((0..9).collect::<Vec<_>>(), rng.u8(1..7));
    rng.shuffle(&mut cells);
    cells.truncate(count.into());
    (
        "How many black dots are there? Answer with the number alone.".into(),
        Some(Picture::Dots(cells)),
        Expected::Number(count.into()),
    )
}

fn reading(rng: &mut Rng) -> (String, Option<Picture>, Expected) {
    let word = word(rng);
    let expected = Expected::Word { word, rivals: Vec::new() };
    (
        "What word is written in the image?".into(),
        Some(Picture::Word(word.to_uppercase())),
        expected,
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_seed_fixes_the_questions_and_silence_answers_none(seed in 0..u32::MAX) {
            let questions = generate(seed, true, None);
            prop_assert_eq!(&questions, &generate(seed, true, None));
            prop_assert_ne!(&questions, &generate(seed + 1, true, None));
            prop_assert!(questions.iter().all(|question| !question.expected.is_met_by("")));
            let text: Vec<_> = questions.into_iter().filter(|question| question.picture.is_none()).collect();
            prop_assert_eq!(text, generate(seed, false, None));
        }
    }
}
