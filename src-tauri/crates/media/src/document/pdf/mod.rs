//! PDFs. Each page is interpreted without being drawn, to find its text and its figures.

mod annotations;
mod damage;
mod figures;
mod fragments;
mod lines;
mod marks;
mod order;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hayro::hayro_interpret::util::TransformExt;
use hayro::hayro_interpret::{
    Context, InterpreterCache, InterpreterSettings, InterpreterWarning, interpret_page,
};
use hayro::hayro_syntax::object::String as PdfString;
use hayro::hayro_syntax::{DecryptionError, LoadPdfError, Pdf};
use hayro::kurbo::{Affine, Rect};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::vello_cpu::{Pixmap, RasterizerSettings, RenderContext, Resources, TargetInit};
use image::RgbImage;
use perch_prompt::Size;

use self::marks::Marks;
use super::{Block, MAX_SIDE, Picture, Source};
use crate::{Error, Result, invalid, unreadable};

const MAX_PAGES: usize = 5000;
/// A figure is drawn with at most this many pixels to a point: 216 to an inch.
const MAX_SCALE: f64 = 3.0;

fn damaged(cause: impl std::fmt::Display) -> Error {
    invalid(format!("The PDF is damaged: {cause}."))
}

pub(super) fn open(path: &Path) -> Result<Pdf> {
    let bytes = std::fs::read(path).map_err(unreadable)?;
    damage::check_end(&bytes)?;
    Pdf::new(bytes).map_err(|error| match error {
        LoadPdfError::Decryption(DecryptionError::PasswordProtected) => {
            invalid("The PDF is locked with a password. Save a copy without one.")
        }
        LoadPdfError::Decryption(_) => {
            invalid("The PDF is locked, with an encryption that Perch does not read. Save a copy without it.")
        }
        LoadPdfError::Invalid => damaged("its pages cannot be found"),
    })
}

pub(super) fn read(path: &Path, add_page: &mut dyn FnMut(Vec<Block>) -> Result<()>) -> Result<()> {
    let pdf = open(path)?;
    if pdf.pages().len() > MAX_PAGES {
        return Err(invalid(format!(
            "The PDF has more than {MAX_PAGES} pages, which is the limit."
        )));
    }
    damage::check_page_count(&pdf)?;
    let (cache, mut shown) = (InterpreterCache::new(), HashSet::new());
    for (index, page) in pdf.pages().iter().enumerate() {
        damage::check_contents(page, index + 1)?;
        let (width, height) = page.render_dimensions();
        let area = Rect::new(0.0, 0.0, width.into(), height.into());
        let (transform, mut marks) = (page.initial_transform(true).to_kurbo(), Marks::new(area));
        let settings = InterpreterSettings::default();
        interpret_page(
            page,
            &mut Context::new(transform, area, &cache, page.xref(), settings),
            &mut marks,
        );

        let notes = annotations::of(page);
        annotations::add_answers(&notes, transform, &mut marks.text);
        let text = order::page_text(&marks) + &annotations::comments(&notes);
        let mut blocks = Vec::from_iter((!text.is_empty()).then_some(Block::Text(text)));
        for (kind, region) in figures::find(&marks, &mut shown) {
            let region = region.expand();
            let scale = MAX_SCALE.min(f64::from(MAX_SIDE) / region.width().max(region.height()));
            let [width, height] = [region.width(), region.height()]
                .map(|side| ((side * scale).round() as u32).max(8));
            let source = Source::Region(
                index,
                [region.x0, region.y0, region.x1, region.y1].map(|own| own as i32),
            );
            blocks.push(Block::Picture(Picture { kind, size: Size { width, height }, source }));
        }
        // The files of the whole PDF count as its first page's.
        if index == 0 && annotations::has_embedded_files(&pdf) || annotations::holds_file(&notes) {
            blocks.push(Block::Unreadable("an attached file".into()));
        }
        add_page(blocks)?;
    }
    Ok(())
}

/// PDF keeps text outside a page's contents in UTF-16, in UTF-8 or in a kind of Latin-1.
fn decode_string(string: &PdfString) -> String {
    encoding_rs::WINDOWS_1252.decode(string.as_bytes()).0.into_owned()
}

pub(super) fn draw(pdf: &Pdf, index: usize, region: [i32; 4], size: Size) -> Result<RgbImage> {
    let page = pdf.pages().get(index).ok_or_else(|| damaged("a page is missing"))?;
    let [left, top, right, bottom] = region.map(f64::from);
    let scale = [f64::from(size.width) / (right - left), f64::from(size.height) / (bottom - top)];
    let transform = Affine::scale_non_uniform(scale[0], scale[1])
        * Affine::translate((-left, -top))
        * page.initial_transform(true).to_kurbo();
    let has_failed = Arc::new(AtomicBool::new(false));
    let failure = has_failed.clone();
    let warning_sink = Arc::new(move |warning| {
        failure
            .fetch_or(matches!(warning, InterpreterWarning::ImageDecodeFailure), Ordering::Relaxed);
    });
    let settings = InterpreterSettings { warning_sink, ..Default::default() };
    let (width, height) = (size.width as u16, size.height as u16);
    let (mut context, mut pixmap) = (RenderContext::new(width, height), Pixmap::new(width, height));
    hayro::render_into(
        page,
        &Default::default(),
        &settings,
        &Default::default(),
        &mut context,
        transform,
    );
    if has_failed.load(Ordering::Relaxed) {
        return Err(damaged(format!("a picture on page {} cannot be decoded", index + 1)));
    }
    context.flush();
    let on_white =
        RasterizerSettings { target_init: TargetInit::Clear(WHITE), ..Default::default() };
    context.render_with(&mut pixmap, &mut Resources::default(), on_white);
    let pixels = pixmap.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect();
    RgbImage::from_raw(size.width, size.height, pixels).ok_or_else(|| damaged("a page has no size"))
}
