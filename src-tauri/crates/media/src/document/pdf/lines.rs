//! Gathers fragments into lines, and writes lines as text.

use unicode_normalization::UnicodeNormalization;

use super::fragments::{Fragment, SPACE};

/// In ems. A wider gap within a line is written as a tab.
const TAB: f64 = 1.2;
/// In ems, between baselines. A wider step is written as a blank line.
const PARAGRAPH: f64 = 1.7;

/// Its fragments, from left to right.
pub(super) type Line<'a> = Vec<&'a Fragment>;

pub(super) fn is_right_to_left(character: char) -> bool {
    matches!(character, '\u{590}'..='\u{8FF}' | '\u{FB1D}'..='\u{FDFF}' | '\u{FE70}'..='\u{FEFC}')
        && !character.is_numeric()
}

pub(super) fn is_mostly_right_to_left<'a>(texts: impl Iterator<Item = &'a str>) -> bool {
    let letters = texts.flat_map(str::chars).filter(|own| own.is_alphabetic());
    letters.map(|own| if is_right_to_left(own) { 1 } else { -1 }).sum::<i64>() > 0
}

/// From top to bottom.
pub(super) fn gather<'a>(mut fragments: Vec<&'a Fragment>) -> Vec<Line<'a>> {
    fragments.sort_by(|a, b| a.baseline.total_cmp(&b.baseline));
    let mut lines: Vec<Line> = Vec::new();
    for fragment in fragments {
        let is_level = |line: &&mut Line| {
            fragment.baseline - line[0].baseline < 0.55 * fragment.size.min(line[0].size)
        };
        match lines.last_mut().filter(is_level) {
            Some(line) => line.push(fragment),
            None => lines.push(vec![fragment]),
        }
    }
    for line in &mut lines {
        line.sort_by(|a, b| a.left.total_cmp(&b.left));
        // Shadows and outlines draw the same text again.
        line.dedup_by(|a, b| a.text == b.text && a.left - b.left < 0.15 * a.size);
    }
    lines
}

/// In ems, from one line's baseline to the next one's.
pub(super) fn step(above: &Line, below: &Line) -> f64 {
    (below[0].baseline - above[0].baseline) / above[0].size.min(below[0].size)
}

pub(super) fn write(lines: &[Line], out: &mut String) {
    for (index, line) in lines.iter().enumerate() {
        if !out.is_empty() && (index == 0 || step(&lines[index - 1], line) > PARAGRAPH) {
            out.push('\n');
        }
        let mut text = line[0].text.clone();
        for pair in line.windows(2) {
            text += match (pair[1].left - pair[0].right) / pair[0].size.min(pair[1].size) {
                TAB.. => "\t",
                SPACE.. => " ",
                _ => "",
            };
            text += &pair[1].text;
        }
        out.extend(plain(&logical_order(text)).nfc().chain(['\n']));
    }
}

/// Hebrew and Arabic are drawn from left to right like the rest, so their runs are turned back.
fn logical_order(text: String) -> String {
    if !text.contains(is_right_to_left) {
        return text;
    }
    let mut characters: Vec<char> = text.chars().collect();
    let is_reversed = is_mostly_right_to_left([&*text].into_iter());
    if is_reversed {
        characters.reverse();
    }
    let runs_against = |own: &char| own.is_alphanumeric() && is_right_to_left(*own) != is_reversed;
    let runs_along = |own: &char| *own == '\t' || own.is_alphanumeric() && !runs_against(own);
    for run in characters.split_mut(runs_along) {
        if let Some((first, last)) =
            run.iter().position(runs_against).zip(run.iter().rposition(runs_against))
        {
            run[first..=last].reverse();
        }
    }
    characters.into_iter().collect()
}

/// Spells out ligatures and other forms that only typesetting has.
fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\u{2F00}'..='\u{2FDF}' | '\u{FB00}'..='\u{FDFF}' | '\u{FE70}'..='\u{FEFC}' => {
                plain.extend([character].into_iter().nfkc());
            }
            '\u{AD}' => plain.push('-'),
            // The bullets of the Symbol and Wingdings fonts.
            '\u{F0B7}' | '\u{F0A7}' => plain.push('•'),
            _ if character.is_control() && character != '\t' => {}
            _ => plain.push(character),
        }
    }
    plain
}
