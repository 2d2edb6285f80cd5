//! Questions as rows, with any of the usual separators, and perhaps a title above them.

use super::answers::{is_letter, is_numeric};
use super::columns::Columns;
use super::{Entry, Result};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The table must start within this many rows that are not blank.
const TITLE_ROWS: usize = 30;

struct Row {
    line: usize,
    cells: Vec<String>,
}

impl Row {
    fn filled(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.cells.len()).filter(|&at| !self.cells[at].is_empty())
    }

    fn last_filled(&self) -> usize {
        self.filled().next_back().unwrap_or(0)
    }

    /// A row of one cell, such as a title or a footer. An unclosed quote makes one cell too, of
    /// many lines.
    fn is_remark(&self) -> bool {
        self.filled().count() == 1 && !self.cells[self.last_filled()].contains('\n')
    }

    fn as_header(&self) -> Option<Columns> {
        Columns::named(self.cells.iter().map(String::as_str))
    }

    fn as_first_question(&self) -> Option<Columns> {
        let (first, last) = (self.filled().next()?, self.last_filled());
        let fits = match last - first {
            0 | 2 => false,
            1 => is_numeric(&self.cells[last]) && self.cells[first].contains(' '),
            _ => is_letter(&self.cells[last]) || self.cells[last].parse::<u8>().is_ok(),
        };
        fits.then(|| Columns::by_position(first, last))
    }
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    let row = |record: csv::StringRecord| {
        // A record's position is before the empty lines that precede it.
        let line = record.position().map_or(0, |at| {
            at.line() as usize
                + text.bytes().skip(at.byte() as usize).take_while(|&byte| byte == b'\n').count()
        });
        Row { line, cells: record.iter().map(String::from).collect() }
    };
    reader
        .from_reader(text.as_bytes())
        .into_records()
        .flatten()
        .map(row)
        .filter(|row| row.filled().next().is_some())
}

/// The separator, the index of the first row that `recognise` accepts, and its columns.
fn layout(text: &str, recognise: fn(&Row) -> Option<Columns>) -> Option<(u8, usize, Columns)> {
    let found = SEPARATORS.into_iter().filter_map(|separator| {
        let top: Vec<Row> = rows(text, separator).take(TITLE_ROWS).collect();
        let shapes: Vec<_> = top.iter().map(recognise).collect();
        // The shape that most rows have, because a title may look like a question.
        let count = |shape: &Option<Columns>| {
            shapes.iter().filter(|other| other.is_some() && *other == shape).count()
        };
        let (at, shape) = shapes.iter().enumerate().rev().max_by_key(|(_, shape)| count(shape))?;
        Some(((count(shape), top[at].filled().count()), (separator, at, shape.clone()?)))
    });
    found.max_by_key(|(merit, _)| *merit).map(|(_, layout)| layout)
}

/// Also says whether the separator is a semicolon, which hints at decimal commas.
pub(super) fn entries(text: &str, notes: &mut Vec<String>) -> Result<(Vec<Entry>, bool)> {
    let header = layout(text, Row::as_header);
    let has_header = header.is_some();
    let (separator, start, columns) = header.or_else(|| layout(text, Row::as_first_question)).ok_or(
        "no questions were found. Name the columns in a header: \"question\", \"answer\", and for choices \"A\", \"B\" and so on.",
    )?;
    let mut rows: Vec<Row> = rows(text, separator).collect();
    let (mut body, mut skipped) = (rows.split_off(start), Vec::new());
    let width = body[0].last_filled();
    // Without a header, what is above may be a question that went wrong.
    skipped.extend(rows.iter().filter(|row| !has_header && !row.is_remark()).map(|row| row.line));
    while let Some(footer) =
        body.pop_if(|row| row.is_remark() && !row.cells[row.last_filled()].ends_with('?'))
    {
        skipped.push(footer.line);
    }
    let mut entries = Vec::new();
    for row in body.iter().filter(|row| row.as_header().is_none()) {
        let place = format!("line {}", row.line);
        if row.is_remark() && row.cells[0].starts_with('#') {
            skipped.push(row.line);
        } else if row.last_filled() > width {
            return Err(format!(
                "{place} has more cells than the first row. Put quotes around text that holds a {:?}.",
                char::from(separator)
            ));
        } else {
            entries.push(columns.entry(place, &row.cells)?);
        }
    }
    if !skipped.is_empty() {
        skipped.sort_unstable();
        let lines: Vec<_> = skipped.iter().map(ToString::to_string).collect();
        notes.push(format!(
            "These lines hold no whole question, and were passed over: {:.200}.",
            lines.join(", ")
        ));
    }
    Ok((entries, separator == b';'))
}
