//! Joins glyphs, in the order that they are drawn, into *fragments*: runs of text with no wide gap.

use hayro::kurbo::{Affine, Point, Rect, Vec2};

use super::lines::is_right_to_left;

/// In ems. A wider gap is a space.
pub(super) const SPACE: f64 = 0.14;
/// In ems. A wider gap may be between columns.
const WIDE_GAP: f64 = 0.85;
/// Each accent that TeX draws by itself, over the next letter, and its combining form.
const ACCENTS: [(&str, char); 12] = [
    ("`", '\u{300}'),
    ("´", '\u{301}'),
    ("ˆ", '\u{302}'),
    ("˜", '\u{303}'),
    ("¯", '\u{304}'),
    ("˘", '\u{306}'),
    ("˙", '\u{307}'),
    ("¨", '\u{308}'),
    ("˚", '\u{30A}'),
    ("˝", '\u{30B}'),
    ("ˇ", '\u{30C}'),
    ("¸", '\u{327}'),
];

/// Its coordinates are on the page turned so that its text runs from left to right.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Fragment {
    pub text: String,
    pub left: f64,
    pub right: f64,
    pub baseline: f64,
    pub size: f64,
    /// How far its text is turned, clockwise, in steps of 45 degrees.
    pub turn: u8,
    /// Its place in the order of drawing.
    pub index: usize,
}

/// A fragment of one glyph.
pub(super) struct Letter(Fragment);

/// From the page's coordinates to those of text with this turn.
pub(super) fn upright(turn: u8) -> Affine {
    Affine::rotate(-f64::from(turn) * std::f64::consts::FRAC_PI_4)
}

impl Letter {
    pub fn new(text: String, origin: Point, direction: Vec2, width: f64, size: f64) -> Self {
        let turn = (direction.atan2() / std::f64::consts::FRAC_PI_4).round().rem_euclid(8.0) as u8;
        let Point { x: left, y: baseline } = upright(turn) * origin;
        // The line is reversed later, and a ligature's letters are to come out in order then.
        let text =
            if text.contains(is_right_to_left) { text.chars().rev().collect() } else { text };
        // A bitmap font's em is arbitrary, so there the glyph's width stands for it.
        let size = if width > 4.0 * size || size > 40.0 * width && width > 0.5 {
            2.0 * width
        } else {
            size
        };
        Self(Fragment {
            text,
            left,
            right: left + width,
            baseline,
            size: size.max(0.1),
            turn,
            index: 0,
        })
    }
}

impl Fragment {
    /// On the page.
    pub fn bounds(&self) -> Rect {
        let own = Rect::new(self.left, self.baseline - 0.75 * self.size, self.right, self.baseline);
        upright(self.turn).inverse().transform_rect_bbox(own)
    }

    /// Sets `letter` under the accent that this ends with, if it lies there.
    fn take_accented(&mut self, letter: &Self, last_left: f64) -> bool {
        let overlaps = letter.left < last_left.midpoint(self.right) && letter.right > last_left;
        let accent = ACCENTS.iter().find(|own| overlaps && self.text.ends_with(own.0));
        let Some((spacing, combining)) = accent else { return false };
        self.text.truncate(self.text.len() - spacing.len());
        self.text += &letter.text.replace('ı', "i");
        self.text.push(*combining);
        true
    }
}

#[derive(Debug, Default)]
pub(super) struct Fragments {
    pub all: Vec<Fragment>,
    /// Where the last glyph starts.
    last_left: f64,
    /// A space was drawn after it.
    has_space: bool,
    is_raised: bool,
}

impl Fragments {
    pub fn add(&mut self, Letter(letter): Letter) {
        if !letter.text.is_empty() && letter.text.trim().is_empty() {
            self.has_space = true;
            return;
        }
        let last_left = std::mem::replace(&mut self.last_left, letter.left);
        let (has_space, index) = (std::mem::take(&mut self.has_space), self.all.len());
        let continues = |last: &&mut Fragment| {
            let size = last.size.max(letter.size);
            // TeX hangs a root sign from far above its line.
            let is_adjacent = (-0.1..0.5).contains(&((letter.left - last.right) / size));
            last.turn == letter.turn
                && (letter.baseline - last.baseline).abs()
                    < if is_adjacent { 0.9 } else { 0.5 } * size
                && (last_left - 0.3 * size..last.right + WIDE_GAP * size).contains(&letter.left)
        };
        let Some(last) = self.all.last_mut().filter(continues) else {
            return self.all.push(Fragment { index, ..letter });
        };
        let is_raised =
            letter.size < 0.9 * last.size && last.baseline - letter.baseline > 0.2 * last.size;
        let was_raised = std::mem::replace(&mut self.is_raised, is_raised);
        // Bold is sometimes imitated by drawing a glyph twice.
        let is_repeat = (letter.left - last_left).abs() < 0.2 * (letter.right - letter.left)
            && last.text.ends_with(&letter.text);
        if !is_repeat && !last.take_accented(&letter, last_left) {
            if has_space || letter.left - last.right > SPACE * last.size.min(letter.size) {
                last.text.push(' ');
            }
            // Without it, 10 to the power of 3 would read as 103.
            if is_raised && !was_raised && letter.text.starts_with(|own: char| !own.is_alphabetic())
            {
                last.text.push('^');
            }
            last.text += &letter.text;
        }
        last.right = last.right.max(letter.right);
        // After a raised note number or a bullet, the line is that of the larger text.
        if letter.size > 1.1 * last.size {
            (last.size, last.baseline) = (letter.size, letter.baseline);
        }
    }
}
