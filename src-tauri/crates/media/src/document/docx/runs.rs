//! What a run of text means beyond its letters. Without it, "10⁵ µg" would read "105 g".

use super::package::Element;

/// What the Symbol font draws for `A` to `Z`, and for `a` to `z`.
const GREEK: [&str; 2] = ["ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", "αβχδεφγηιϕκλμνοπθρστυϖωξψζ"];
/// And for its codes from 0xA0 on.
const SIGNS: &str = "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…";

/// What goes before and after a run that is raised, lowered or struck through.
pub(super) fn marks(run: &Element) -> [&'static str; 2] {
    let is_on = |name| {
        let switch = run.at(&["rPr", name]);
        switch.is_some_and(|own| !matches!(own.attribute("val"), Some("0" | "false" | "off")))
    };
    match run.value(&["rPr", "vertAlign"]) {
        _ if run.all("t").all(|own| own.text.trim().is_empty()) => ["", ""],
        _ if is_on("strike") || is_on("dstrike") => ["~~", "~~"],
        Some("superscript") => ["^(", ")"],
        Some("subscript") => ["_(", ")"],
        _ => ["", ""],
    }
}

/// A character from Insert Symbol, which is stored as its place in a font.
pub(super) fn symbol(element: &Element) -> String {
    let code = element.attribute("char").and_then(|own| u16::from_str_radix(own, 16).ok());
    let font = element.attribute("font").unwrap_or_default();
    let character = code.and_then(|code| match (font, code as u8) {
        ("Symbol", code @ b'A'..=b'Z') => GREEK[0].chars().nth((code - b'A').into()),
        ("Symbol", code @ b'a'..=b'z') => GREEK[1].chars().nth((code - b'a').into()),
        ("Symbol", b'-') => Some('−'),
        ("Symbol", code @ 0xA0..) => SIGNS.chars().nth((code - 0xA0).into()),
        ("Wingdings", 0x6F | 0xA8) => Some('☐'),
        ("Wingdings", 0xE0) => Some('→'),
        ("Wingdings", code @ 0xFB..=0xFE) => "✗✓☒☑".chars().nth((code - 0xFB).into()),
        _ => None,
    });
    character.map_or("[a symbol]".into(), String::from)
}
