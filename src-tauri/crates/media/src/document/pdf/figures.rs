//! Finds the parts of a page that its text does not convey: scans, photos, charts and diagrams.
//! Rules, table cells, frames and bullets are not figures.

use std::collections::{HashMap, HashSet};

use hayro::hayro_syntax::object::ObjectIdentifier;
use hayro::kurbo::Rect;

use super::marks::{Form, Marks, Shape};
use crate::PictureKind;

/// In points. A picture with a shorter side is an icon or a line.
const MIN_SIDE: f64 = 16.0;
/// Shapes that are this near belong to one figure.
const CELL: f64 = 6.0;
/// Takes in the labels around a drawing.
const LABEL_MARGIN: f64 = 36.0;
/// A page with more figures is shown whole.
const MAX_FIGURES: usize = 4;

/// `shown` has the images of earlier pages, so that a logo on every page is a figure only once.
pub(super) fn find(
    marks: &Marks,
    shown: &mut HashSet<(ObjectIdentifier, [i64; 2])>,
) -> Vec<(PictureKind, Rect)> {
    let (page, visible_glyphs) = (marks.page, marks.glyphs - marks.invisible_glyphs);
    let covers = |area: f64| area > 0.6 * page.area();
    let rasters = marks.shapes.iter().filter(|own| matches!(own.form, Form::Raster(_)));
    let is_scan = covers(rasters.map(|own| own.bounds.area()).sum()) && visible_glyphs < 100;
    if is_scan || marks.unknown_glyphs * 5 > marks.glyphs {
        return vec![(PictureKind::Scan, page)];
    }
    let mut is_repeat = |shape: &Shape| match shape.form {
        // Images that are written into a page's contents have no object of their own.
        Form::Raster(object) if object.obj_number > 0 && marks.glyphs > 0 => !shown
            .insert((object, [shape.bounds.width(), shape.bounds.height()].map(|own| own as i64))),
        _ => false,
    };
    let is_background =
        |own: &Shape| matches!(own.form, Form::Box { .. }) && covers(own.bounds.area());
    let shapes = marks.shapes.iter().filter(|own| !is_background(own) && !is_repeat(own));
    let shapes: Vec<_> = shapes.copied().collect();

    let mut regions: Vec<Rect> = Vec::new();
    let groups = neighbourhoods(&shapes, page);
    for mut region in groups.iter().filter_map(|group| figure(group)).chain(bars(&shapes, marks)) {
        while let Some(other) = regions.iter().position(|own| own.overlaps(region)) {
            region = region.union(regions.remove(other));
        }
        regions.push(region.intersect(page));
    }
    // Whatever a page without text shows is all that it says.
    let is_drawn =
        marks.glyphs == 0 && regions.is_empty() && shapes.iter().any(|own| is_sizeable(own.bounds));
    if regions.len() > MAX_FIGURES || is_drawn {
        regions = vec![page];
    }
    regions.sort_by(|a, b| a.y0.total_cmp(&b.y0));
    regions.into_iter().map(|region| (PictureKind::Figure, region)).collect()
}

fn is_sizeable(bounds: Rect) -> bool {
    bounds.width().min(bounds.height()) >= MIN_SIDE
}

fn union<'a>(shapes: impl IntoIterator<Item = &'a Shape>) -> Option<Rect> {
    shapes.into_iter().map(|own| own.bounds).reduce(|a, b| a.union(b))
}

/// Groups the shapes that touch the same or neighbouring cells of a grid.
fn neighbourhoods(shapes: &[Shape], page: Rect) -> Vec<Vec<Shape>> {
    let cell = CELL.max(page.width().max(page.height()) / 200.0);
    let index = |position: f64| (position / cell) as usize + 1;
    // An empty cell on every side keeps neighbours within the grid.
    let (across, down) = (index(page.x1) + 2, index(page.y1) + 2);
    let (empty, unvisited) = (usize::MAX, usize::MAX - 1);
    let mut grid = vec![empty; across * down];
    for Shape { bounds, .. } in shapes {
        for row in index(bounds.y0)..=index(bounds.y1) {
            grid[row * across..][index(bounds.x0)..=index(bounds.x1)].fill(unvisited);
        }
    }
    let mut groups: Vec<Vec<Shape>> = Vec::new();
    for shape in shapes {
        let start = index(shape.bounds.y0) * across + index(shape.bounds.x0);
        let mut pending = vec![start];
        while let Some(at) = pending.pop() {
            if grid[at] == unvisited {
                grid[at] = groups.len();
                pending.extend([at - 1, at + 1, at - across, at + across]);
            }
        }
        groups.resize_with(groups.len().max(grid[start] + 1), Vec::new);
        groups[grid[start]].push(*shape);
    }
    groups
}

/// The region to show of a group of shapes, if it is a figure.
fn figure(group: &[Shape]) -> Option<Rect> {
    let (mut large, mut arrowheads, mut specks) = (0, 0, 0);
    for Shape { bounds, form } in
        group.iter().filter(|own| matches!(own.form, Form::Angular | Form::Curved))
    {
        match (bounds.width().min(bounds.height()), bounds.width().max(bounds.height())) {
            // A border with mitred ends, or a wavy underline.
            (..3.0, MIN_SIDE..) => {}
            (_, 20.0..) => large += 1,
            (2.0.., _) if *form == Form::Angular => arrowheads += 1,
            _ => specks += 1,
        }
    }
    let all = union(group)?;
    // Many specks are a scatter plot, or text that was turned into outlines.
    let is_drawing = (large > 0 || arrowheads > 0 && group.len() > 2) && is_sizeable(all)
        || specks >= 12 && all.width() > 3.0 * MIN_SIDE;
    if is_drawing {
        return Some(all.inflate(LABEL_MARGIN, LABEL_MARGIN));
    }
    union(group.iter().filter(|own| matches!(own.form, Form::Raster(_))))
        .filter(|own| is_sizeable(*own))
}

/// Bar charts: filled boxes of one thickness and several lengths, on one base, with little text in them.
fn bars(shapes: &[Shape], marks: &Marks) -> Vec<Rect> {
    let mut by_base = HashMap::<_, Vec<(&Shape, i64)>>::new();
    for shape in shapes.iter().filter(|own| own.form == Form::Box { is_filled: true }) {
        let bounds = shape.bounds;
        let [left, bottom, width, height] =
            [bounds.x0, bounds.y1, bounds.width(), bounds.height()].map(|own| own.round() as i64);
        if width.min(height) >= 4 {
            by_base.entry((true, bottom, width)).or_default().push((shape, height));
            by_base.entry((false, left, height)).or_default().push((shape, width));
        }
    }
    let is_behind_text = |bounds: Rect| {
        let inside = marks.text.all.iter().map(|own| own.bounds().intersect(bounds));
        inside.filter(|own| own.area() > 0.0).map(|own| own.width()).sum::<f64>()
            > 0.6 * bounds.width()
    };
    let chart = |bars: Vec<(&Shape, i64)>| {
        let lengths: HashSet<_> = bars.iter().map(|own| own.1 / 3).collect();
        let is_chart = lengths.len() >= 3 && !bars.iter().all(|own| is_behind_text(own.0.bounds));
        union(bars.iter().map(|own| own.0)).filter(|_| is_chart)
    };
    by_base
        .into_values()
        .filter_map(chart)
        .map(|own| own.inflate(2.0 * LABEL_MARGIN, LABEL_MARGIN))
        .collect()
}
