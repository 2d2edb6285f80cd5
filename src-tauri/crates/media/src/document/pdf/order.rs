//! Reading order: from top to bottom, and where text stands in columns, one column after the other.
//! A table also has gutters, and is read row by row.

use std::collections::BTreeMap;
use std::ops::Range;

use hayro::kurbo::Rect;

use super::fragments::{Fragment, upright};
use super::lines::{self, Line};
use super::marks::{Form, Marks};

/// How many left edges are tried as that of a column.
const MAX_EDGES: usize = 12;
const MAX_DEPTH: usize = 24;
/// In ems. A first or last line that is farther off is a page's header or footer.
const MARGIN_STEP: f64 = 2.2;
/// In ems. Lines of one paragraph are nearer than this.
const BLOCK_STEP: f64 = 1.5;
/// A line of running text has at least this many bytes, on average.
const PROSE_BYTES: usize = 22;

pub(super) fn page_text(marks: &Marks) -> String {
    let mut by_turn = BTreeMap::<u8, Vec<&Fragment>>::new();
    for fragment in marks.text.all.iter().filter(|own| !own.text.is_empty()) {
        by_turn.entry(fragment.turn).or_default().push(fragment);
    }
    let mut groups = Vec::from_iter(by_turn);
    groups.sort_by_key(|(_, own)| usize::MAX - own.iter().map(|own| own.text.len()).sum::<usize>());
    let mut text = String::new();
    for (turn, fragments) in groups {
        let boxes = marks.shapes.iter().filter(|own| matches!(own.form, Form::Box { .. }));
        let boxes: Vec<_> =
            boxes.map(|own| upright(turn).transform_rect_bbox(own.bounds)).collect();
        write(&lines::gather(fragments), &boxes, 0, &mut text);
    }
    text
}

fn write(lines: &[Line], boxes: &[Rect], depth: usize, out: &mut String) {
    let Some((run, edge)) = (depth < MAX_DEPTH).then(|| find_columns(lines, boxes)).flatten()
    else {
        return lines::write(lines, out);
    };
    let mut sides = sides(&lines[run.clone()], edge);
    if lines::is_mostly_right_to_left(sides.iter().flatten().map(|own| &*own.text)) {
        sides.reverse();
    }
    let [first, second] = sides.map(lines::gather);
    for part in [&lines[..run.start], &first, &second, &lines[run.end..]] {
        write(part, boxes, depth + 1, out);
    }
}

fn sides<'a>(lines: &[Line<'a>], edge: f64) -> [Vec<&'a Fragment>; 2] {
    let (left, right) = lines.iter().flatten().partition(|own| own.right < edge);
    [left, right]
}

/// The longest run of lines that stands in columns, and a position in one of its gutters.
fn find_columns(lines: &[Line], boxes: &[Rect]) -> Option<(Range<usize>, f64)> {
    let mut starts: Vec<_> = lines.iter().flatten().map(|own| (own.left, own.size)).collect();
    starts.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut edges: Vec<_> = starts.chunk_by(|a, b| b.0 - a.0 < 1.0).skip(1).collect();
    edges.sort_by_key(|alike| usize::MAX - alike.len());
    let mut found = Vec::new();
    for alike in edges.iter().take(MAX_EDGES).filter(|own| own.len() > 1) {
        let (edge, size) = alike[alike.len() / 2];
        let gutter = edge - 0.3 * size;
        let is_clear = |line: &Line| {
            line.iter().all(|own| own.right < gutter - 0.3 * size || own.left > gutter)
        };
        let mut end = 0;
        for alike in lines.chunk_by(|a, b| is_clear(a) == is_clear(b)) {
            let run = end..end + alike.len();
            end = run.end;
            if is_clear(&alike[0]) {
                found.extend(columns_within(lines, run, gutter, boxes).map(|run| (run, gutter)));
            }
        }
    }
    found.into_iter().min_by_key(|(run, _)| usize::MAX - run.len())
}

/// A heading, a table or a page's footer may also leave the gutter clear, and is left out of the run.
fn columns_within(
    lines: &[Line],
    mut run: Range<usize>,
    gutter: f64,
    boxes: &[Rect],
) -> Option<Range<usize>> {
    let are_columns = |run: &Range<usize>| are_columns(&lines[run.clone()], gutter, boxes);
    let is_by_column = |run: &Range<usize>| crossings(&lines[run.clone()], gutter) == 1;
    let mut blocks = drawn_blocks(lines, run.clone()).into_iter();
    if let Some(block) = blocks.find(|own| is_by_column(own) && are_columns(own)) {
        return Some(block);
    }
    if let [first, second, third, .., before, last] = &lines[run.clone()] {
        let usual = MARGIN_STEP.max(1.5 * lines::step(second, third));
        run.start += usize::from(run.start == 0 && lines::step(first, second) > usual);
        run.end -= usize::from(run.end == lines.len() && lines::step(before, last) > usual);
    }
    Some(run).filter(are_columns)
}

/// Cuts a run at each gap where all that is above was drawn before all that is below.
fn drawn_blocks(lines: &[Line], run: Range<usize>) -> Vec<Range<usize>> {
    let indices = |line: usize| lines[line].iter().map(|own| own.index);
    let mut earliest_below = vec![usize::MAX; run.end + 1];
    for line in run.clone().rev() {
        earliest_below[line] = indices(line).fold(earliest_below[line + 1], usize::min);
    }
    let (mut blocks, mut start, mut latest) = (Vec::new(), run.start, 0);
    for next in run.start + 1..=run.end {
        latest = indices(next - 1).fold(latest, usize::max);
        let has_gap = || lines::step(&lines[next - 1], &lines[next]) > BLOCK_STEP;
        if next == run.end || latest < earliest_below[next] && has_gap() {
            blocks.push(std::mem::replace(&mut start, next)..next);
        }
    }
    blocks
}

/// How often the drawing goes from one side to the other. A table's does at every row.
fn crossings(lines: &[Line], gutter: f64) -> usize {
    let mut drawn: Vec<_> = lines.iter().flatten().collect();
    drawn.sort_by_key(|own| own.index);
    drawn.windows(2).filter(|own| (own[0].right < gutter) != (own[1].right < gutter)).count()
}

fn are_columns(lines: &[Line], gutter: f64, boxes: &[Rect]) -> bool {
    let sides = sides(lines, gutter);
    if lines.len() < 2 || sides.iter().any(|side| side.len() < 2) {
        return false;
    }
    let (top, bottom) = (lines[0][0].baseline, lines[lines.len() - 1][0].baseline);
    let spans_gutter = |own: &&Rect| own.x0 < gutter && own.x1 > gutter;
    let mut heights = boxes.iter().filter(spans_gutter).flat_map(|own| [own.y0, own.y1]);
    let is_ruled = heights.any(|height| top < height && height < bottom);
    let is_prose = |side: &Vec<&Fragment>| {
        side.iter().map(|own| own.text.len()).sum::<usize>() >= PROSE_BYTES * side.len()
    };
    match (crossings(lines, gutter) <= 2, sides.iter().all(is_prose)) {
        (true, true) => true,
        (true, false) | (false, true) => !is_ruled,
        (false, false) => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `rows` of `columns` cells under a title, as (text, left, right, baseline), column by column.
    fn grid(columns: usize, rows: usize, words: &str) -> Vec<(String, f64, f64, f64)> {
        let cell = |index: usize| {
            let left = 50.0 + (index / rows) as f64 * 170.0;
            (format!("{index} {words}"), left, left + 150.0, 100.0 + (index % rows) as f64 * 12.0)
        };
        [("Title".to_owned(), 60.0, 500.0, 70.0)]
            .into_iter()
            .chain((0..columns * rows).map(cell))
            .collect()
    }

    fn read(cells: &[(String, f64, f64, f64)]) -> String {
        let fragment = |(index, (text, left, right, baseline))| Fragment {
            text,
            left,
            right,
            baseline,
            size: 10.0,
            turn: 0,
            index,
        };
        let mut marks = Marks::new(Rect::new(0.0, 0.0, 600.0, 800.0));
        marks.text.all = cells.iter().cloned().enumerate().map(fragment).collect();
        page_text(&marks)
    }

    proptest! {
        #[test]
        fn columns_of_prose_are_read_in_turn_in_whatever_order_they_are_drawn(
            (cells, drawn) in (1..4usize, 2..30usize).prop_flat_map(|(columns, rows)| {
                let cells = grid(columns, rows, "and a few more words of running text");
                (Just(cells.clone()), Just(cells).prop_shuffle())
            })
        ) {
            let text = read(&drawn);
            let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
            prop_assert_eq!(lines, cells.iter().map(|cell| &cell.0).collect::<Vec<_>>());
        }

        #[test]
        fn a_table_is_read_row_by_row(columns in 2..4usize, rows in 2..30usize) {
            let mut cells = grid(columns, rows, "kg");
            cells.sort_by(|a, b| a.3.total_cmp(&b.3));
            let row = |row: &[(String, f64, f64, f64)]| {
                row.iter().map(|cell| &*cell.0).collect::<Vec<_>>().join("\t") + "\n"
            };
            prop_assert_eq!(read(&cells), format!("Title\n\n{}", String::from_iter(cells[1..].chunks(columns).map(row))));
        }
    }
}
