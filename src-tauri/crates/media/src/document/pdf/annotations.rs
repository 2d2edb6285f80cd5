//! What a PDF holds beside its pages' drawing: comments, the answers in a form, and attached files.

use hayro::hayro_interpret::util::RectExt;
use hayro::hayro_syntax::Pdf;
use hayro::hayro_syntax::object::{Array, Dict, Name, Rect as PdfRect};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{Affine, Point, Rect};

use super::decode_string;
use super::fragments::{Fragment, Fragments, Letter};
use super::lines::is_mostly_right_to_left;

/// Bits of an annotation's flags, and of a field's.
const UNSEEN: u32 = 1 << 1 | 1 << 5;
const PASSWORD: u32 = 1 << 13;
const PUSH_BUTTON: u32 = 1 << 16;
/// In points.
const FIELD_TEXT_SIZE: f64 = 10.0;
const MAX_FIELD_DEPTH: usize = 32;

/// With its kind.
type Annotation<'a> = (Name<'a>, Dict<'a>);

pub(super) fn of<'a>(page: &Page<'a>) -> Vec<Annotation<'a>> {
    let list = page.raw().get::<Array>("Annots").unwrap_or_default();
    list.filter_iter::<Dict>().filter_map(|own| Some((own.get("Subtype")?, own))).collect()
}

/// The text of sticky notes and of remarks on highlights.
pub(super) fn comments(all: &[Annotation]) -> String {
    let comment = |(kind, annotation): &Annotation| {
        let text = decode_string(&annotation.get("Contents")?);
        let is_comment = !["Link", "Widget", "Popup", "FreeText"].contains(&kind.as_str());
        (is_comment && !text.trim().is_empty()).then(|| format!("[Comment: {}]\n", text.trim()))
    };
    all.iter().filter_map(comment).collect()
}

/// The field or the group of fields that it inherits this key from.
fn owner<'a>(field: &Dict<'a>, key: &str) -> Option<Dict<'a>> {
    let line = std::iter::successors(Some(field.clone()), |own| own.get::<Dict>("Parent"));
    line.take(MAX_FIELD_DEPTH).find(|own| own.contains_key(key))
}

/// A box's tick, or a value that the viewer is left to draw.
fn answer(field: &Dict) -> Option<String> {
    let flags = owner(field, "Ff").and_then(|own| own.get::<u32>("Ff")).unwrap_or(0);
    if field.get::<u32>("F").unwrap_or(0) & UNSEEN != 0 || flags & (PASSWORD | PUSH_BUTTON) != 0 {
        return None;
    }
    if owner(field, "FT")?.get::<Name>("FT")?.as_str() == "Btn" {
        let state = field.get::<Name>("AS").or_else(|| owner(field, "V")?.get("V"));
        return Some(if state.is_some_and(|own| own.as_str() != "Off") { "☑" } else { "☐" }.into());
    }
    let value = decode_string(&owner(field, "V")?.get("V")?).replace(['\r', '\n'], " ");
    Some(value).filter(|own| !own.trim().is_empty())
}

/// Sets each of a form's answers among the page's text, where its field stands.
pub(super) fn add_answers(all: &[Annotation], transform: Affine, text: &mut Fragments) {
    for (_, field) in all.iter().filter(|own| own.0.as_str() == "Widget") {
        let Some((answer, place)) = answer(field).zip(field.get::<PdfRect>("Rect")) else {
            continue;
        };
        let (place, is_tick) = (place.to_kurbo().abs(), answer.starts_with(['☑', '☐']));
        let on_page = transform.transform_rect_bbox(place);
        let is_drawn = |own: &Fragment| match is_tick {
            // A tick is often drawn with a letter of a symbol font.
            true => own.text.chars().count() == 1,
            false => field.contains_key("AP") && own.text.contains(char::is_alphanumeric),
        };
        let is_inside = |own: &Fragment| on_page.contains(own.bounds().center());
        let drawn: Vec<_> =
            text.all.extract_if(.., |own| is_inside(own) && is_drawn(own)).collect();
        let is_written = is_tick || drawn.is_empty();
        for fragment in if is_written { write(&answer, place, transform) } else { drawn } {
            join_question(fragment, &mut text.all);
        }
    }
}

/// On one line, squeezed to fit `place`.
fn write(answer: &str, place: Rect, transform: Affine) -> Vec<Fragment> {
    let mut letters: Vec<_> = answer.chars().collect();
    if is_mostly_right_to_left([answer].into_iter()) {
        letters.reverse();
    }
    let width = (place.width() / letters.len() as f64).clamp(0.01, FIELD_TEXT_SIZE / 2.0);
    let baseline = place.center().y - FIELD_TEXT_SIZE / 3.0;
    let at = |index: usize| transform * Point::new(place.x0 + width * index as f64, baseline);
    let mut text = Fragments::default();
    for (index, letter) in letters.into_iter().enumerate() {
        text.add(Letter::new(letter.into(), at(index), at(1) - at(0), width, FIELD_TEXT_SIZE));
    }
    text.all
}

/// Joins an answer to the nearest text on its line. Apart, the answers would be read as a column.
fn join_question(answer: Fragment, all: &mut Vec<Fragment>) {
    let gap = |own: &Fragment| (own.left - answer.right).max(answer.left - own.right);
    let is_level = |own: &&mut Fragment| {
        own.turn == answer.turn && (own.baseline - answer.baseline).abs() < 0.7 * answer.size
    };
    let Some(own) = all.iter_mut().filter(is_level).min_by(|a, b| gap(a).total_cmp(&gap(b))) else {
        return all.push(Fragment { index: all.len(), ..answer });
    };
    own.text = match own.left <= answer.left {
        true => format!("{} {}", own.text, answer.text),
        false => format!("{} {}", answer.text, own.text),
    };
    (own.left, own.right) = (own.left.min(answer.left), own.right.max(answer.right));
}

pub(super) fn holds_file(all: &[Annotation]) -> bool {
    all.iter().any(|own| own.0.as_str() == "FileAttachment")
}

/// Whether files are attached to the PDF as a whole.
pub(super) fn has_embedded_files(pdf: &Pdf) -> bool {
    let catalog = pdf.xref().get::<Dict>(pdf.xref().root_id());
    let tree = catalog.and_then(|own| own.get::<Dict>("Names")?.get::<Dict>("EmbeddedFiles"));
    let holds =
        |key| tree.as_ref().and_then(|own| own.get::<Array>(key)?.raw_iter().next()).is_some();
    holds("Names") || holds("Kids")
}
