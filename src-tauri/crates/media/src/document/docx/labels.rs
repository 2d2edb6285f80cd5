//! What goes before a paragraph's text: a heading's level, a bullet, or a list's number.

use std::collections::HashMap;

use super::package::Element;

const LEVELS: usize = 9;
/// Styles may be based on each other in a circle.
const MAX_STYLE_DEPTH: usize = 10;

#[derive(Default)]
pub(super) struct Labels {
    styles: Element,
    numbering: Element,
    /// By list, each level's number so far.
    counts: HashMap<String, [Option<u32>; LEVELS]>,
}

fn with<'a>(parent: &'a Element, name: &'a str, key: &str, value: &str) -> Option<&'a Element> {
    parent.all(name).find(|own| own.attribute(key) == Some(value))
}

fn roman(mut number: u32) -> String {
    let signs = "M CM D CD C XC L XL X IX V IV I".split(' ');
    let mut written = String::new();
    for (sign, value) in signs.zip([1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1]) {
        written += &sign.repeat((number / value) as usize);
        number %= value;
    }
    written
}

fn spell(number: u32, format: &str) -> String {
    let letter = |first: u8| char::from(first + (number - 1) as u8).to_string();
    match (format, number) {
        ("lowerLetter", 1..=26) => letter(b'a'),
        ("upperLetter", 1..=26) => letter(b'A'),
        ("lowerRoman", 1..4000) => roman(number).to_lowercase(),
        ("upperRoman", 1..4000) => roman(number),
        _ => number.to_string(),
    }
}

impl Labels {
    pub fn new(styles: Element, numbering: Element) -> Self {
        Self { styles, numbering, counts: HashMap::new() }
    }

    /// In Markdown. Call it for each paragraph in turn, since it counts them.
    pub fn next(&mut self, paragraph: &Element) -> String {
        let style = |id: Option<&str>| with(&self.styles, "style", "styleId", id?);
        let first = style(paragraph.value(&["pPr", "pStyle"]));
        let styles = std::iter::successors(first, |own| style(own.value(&["basedOn"])));
        let layers: Vec<_> = [paragraph].into_iter().chain(styles.take(MAX_STYLE_DEPTH)).collect();
        let setting = |path: &[&str]| layers.iter().find_map(|own| own.value(path));
        let name = first.and_then(|own| own.value(&["name"])).unwrap_or_default().to_lowercase();
        let outline = setting(&["pPr", "outlineLvl"]).and_then(|own| own.parse::<usize>().ok());
        let named = name.strip_prefix("heading ").and_then(|own| own.parse().ok());
        let heading = match named.or(outline.map(|own| own.saturating_add(1))) {
            Some(level @ 1..=LEVELS) => "#".repeat(level) + " ",
            _ => String::new(),
        };
        let level = setting(&["pPr", "numPr", "ilvl"]).and_then(|own| own.parse().ok());
        let list = setting(&["pPr", "numPr", "numId"]).map(String::from);
        let level = level.unwrap_or(0).min(LEVELS - 1);
        match list.and_then(|list| self.count(&list, level)) {
            Some(label) if heading.is_empty() => format!("{}{label} ", "  ".repeat(level)),
            Some(label) => format!("{heading}{label} "),
            None => heading,
        }
    }

    fn count(&mut self, list: &str, level: usize) -> Option<String> {
        let instance = with(&self.numbering, "num", "numId", list)?;
        let shared = instance.value(&["abstractNumId"])?;
        let definition = with(&self.numbering, "abstractNum", "abstractNumId", shared)?;
        let of = |level: usize| with(definition, "lvl", "ilvl", &level.to_string());
        let restart = |level: usize| {
            with(instance, "lvlOverride", "ilvl", &level.to_string())?.value(&["startOverride"])
        };
        let start = |level| {
            let stated = restart(level).or_else(|| of(level)?.value(&["start"]));
            stated.and_then(|own| own.parse().ok()).unwrap_or(1u32)
        };
        let format = |level| of(level).and_then(|own| own.value(&["numFmt"])).unwrap_or_default();
        if format(level) == "bullet" {
            return Some("-".into());
        }
        // Lists with one definition count on from each other, unless one restarts.
        let key = if restart(0).is_some() { format!("list {list}") } else { shared.to_owned() };
        let counts = self.counts.entry(key).or_default();
        counts[level] = Some(counts[level].map_or(start(level), |last| last.saturating_add(1)));
        counts[level + 1..].fill(None);
        let mut label = of(level)?.value(&["lvlText"])?.to_owned();
        for (outer, count) in counts.iter().enumerate().take(level + 1) {
            let number = spell(count.unwrap_or(start(outer)), format(outer));
            label = label.replace(&format!("%{}", outer + 1), &number);
        }
        (!label.is_empty()).then_some(label)
    }
}
