//! Records what a page draws, in points from its top left corner.

use hayro::hayro_interpret::font::{Glyph, GlyphRun, PositionedGlyph};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Device, DrawMode, DrawProps, Image, ImageDrawProps, Paint, SoftMask,
};
use hayro::hayro_syntax::object::{Dict, ObjectIdentifier};
use hayro::kurbo::{Affine, BezPath, ParamCurve, PathSeg, Point, Rect, Shape as _, Vec2};

use super::fragments::{Fragments, Letter};

/// A glyph's outline has this many units to an em.
const EM: f64 = 1000.0;
/// A curve up to this size, between straight sides, is a rounded corner.
const MAX_CORNER: f64 = 16.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// Level and upright lines, perhaps with rounded corners: rules, cells and frames.
    Box {
        is_filled: bool,
    },
    /// It has slanted lines.
    Angular,
    Curved,
    /// With the object that holds its pixels.
    Raster(ObjectIdentifier),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Shape {
    pub bounds: Rect,
    pub form: Form,
}

pub(super) struct Marks {
    pub page: Rect,
    pub text: Fragments,
    pub shapes: Vec<Shape>,
    pub glyphs: usize,
    /// Those whose font does not say which character they are.
    pub unknown_glyphs: usize,
    /// Those that are not painted, such as a scan's recognised text.
    pub invisible_glyphs: usize,
    clips: Vec<Rect>,
    /// For each open span of marked content, the text that stands for its glyphs.
    replacements: Vec<Option<String>>,
}

fn form_of(path: &BezPath, is_filled: bool) -> Form {
    let (mut sides, mut slants, mut corners, mut curves) = (0, 0, 0, 0);
    for segment in path.segments() {
        let reach = segment.end() - segment.start();
        let (short, long) = (reach.x.abs().min(reach.y.abs()), reach.x.abs().max(reach.y.abs()));
        match segment {
            PathSeg::Line(_) if long < 0.5 => {}
            PathSeg::Line(_) if short < 0.5 => sides += 1,
            PathSeg::Line(_) => slants += 1,
            _ if long <= MAX_CORNER => corners += 1,
            _ => curves += 1,
        }
    }
    match (slants, corners + curves) {
        (0, 0) => Form::Box { is_filled },
        (0, _) if curves == 0 && sides >= 2 => Form::Box { is_filled: false },
        (_, 0) => Form::Angular,
        _ => Form::Curved,
    }
}

fn characters(glyph: &PositionedGlyph) -> Option<String> {
    match (glyph.as_unicode(), &**glyph, glyph.char_code()) {
        (Some(BfString::Char(one)), ..) => Some(one.into()),
        (Some(BfString::String(several)), ..) => Some(several),
        // TeX's bitmap fonts name no characters. Their codes are ASCII, after five ligatures.
        (None, Glyph::Type3(_), code @ 27..32) => {
            Some(["ff", "fi", "fl", "ffi", "ffl"][code as usize - 27].into())
        }
        (None, Glyph::Type3(_), code @ (32..127 | 192..256)) => {
            char::from_u32(code).map(String::from)
        }
        _ => None,
    }
}

impl Marks {
    pub fn new(page: Rect) -> Self {
        let (text, shapes, clips, replacements) = Default::default();
        Self {
            page,
            text,
            shapes,
            glyphs: 0,
            unknown_glyphs: 0,
            invisible_glyphs: 0,
            clips,
            replacements,
        }
    }

    fn clip(&self) -> Rect {
        self.clips.last().copied().unwrap_or(self.page)
    }

    fn add_shape(&mut self, bounds: Rect, form: Form) {
        if bounds.is_finite() && bounds.overlaps(self.clip()) {
            self.shapes.push(Shape { bounds: bounds.intersect(self.clip()), form });
        }
    }

    fn add_glyph(&mut self, glyph: &PositionedGlyph, transform: Affine, is_invisible: bool) {
        let origin = transform * Point::ZERO;
        let [along, up] = [(EM, 0.0), (0.0, EM)].map(|own| transform * Point::from(own) - origin);
        let width = match &**glyph {
            Glyph::Outline(own) => own.advance_width(),
            Glyph::Type3(own) => own.advance_width(),
        };
        let advance: Vec2 = along * width.map_or(0.5, |own| f64::from(own) / EM);
        let centre = origin + advance / 2.0 + up / 3.0;
        // Text outside the page or its frame is not seen, and browsers repeat it on the next page.
        if !self.clip().inflate(1.0, 1.0).contains(centre) {
            return;
        }
        let text = match self.replacements.iter_mut().flatten().next() {
            Some(replacement) => Some(std::mem::take(replacement)),
            None => characters(glyph).filter(|own| !own.contains(['\0', '\u{FFFD}'])),
        };
        self.glyphs += 1;
        self.unknown_glyphs += usize::from(text.is_none());
        self.invisible_glyphs += usize::from(is_invisible);
        let text = text.unwrap_or_else(|| char::REPLACEMENT_CHARACTER.into());
        self.text.add(Letter::new(text, origin, along, advance.length(), up.length()));
    }
}

impl<'a> Device<'a> for Marks {
    fn draw_path(&mut self, path: &BezPath, props: DrawProps<'a>, mode: &DrawMode) {
        let is_unseen = matches!(&props.paint, Paint::Color(color)
            if matches!(color.to_rgba().to_rgba8(), [250..=255, 250..=255, 250..=255, _] | [.., 0]));
        if !is_unseen && !matches!(mode, DrawMode::Invisible) && !path.is_empty() {
            let path = props.transform * path;
            self.add_shape(
                path.bounding_box(),
                form_of(&path, !matches!(mode, DrawMode::Stroke(_))),
            );
        }
    }

    fn draw_image(&mut self, image: Image<'a, '_>, props: ImageDrawProps<'a>) {
        let pixels = Rect::new(0.0, 0.0, image.width().into(), image.height().into());
        let form = match &image {
            // TeX draws rules as images of one pixel.
            _ if pixels.area() <= 1.0 => Form::Box { is_filled: true },
            Image::Stencil(own) => Form::Raster(own.stream().obj_id()),
            Image::Raster(own) => Form::Raster(own.stream().obj_id()),
        };
        self.add_shape(props.transform.transform_rect_bbox(pixels), form);
    }

    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, props: DrawProps<'a>, mode: &DrawMode) {
        for glyph in run.glyphs() {
            self.add_glyph(
                glyph,
                props.transform * glyph.transform(),
                matches!(mode, DrawMode::Invisible),
            );
        }
    }

    fn push_clip_path(&mut self, clip: &ClipPath) {
        self.clips.push(self.clip().intersect(clip.path.bounding_box()));
    }

    fn pop_clip(&mut self) {
        self.clips.pop();
    }

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict<'_>>) {
        let text = properties.and_then(|own| own.get("ActualText"));
        self.replacements.push(text.as_ref().map(super::decode_string));
    }

    fn end_marked_content(&mut self) {
        self.replacements.pop();
    }

    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask<'a>>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }

    fn pop_transparency_group(&mut self) {}
}
