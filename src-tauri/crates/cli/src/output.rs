//! What the commands print. Data goes to standard output, and remarks go to standard error.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use perch_pool::Bytes;
use serde_json::Value;

const SPINNER_TICK: Duration = Duration::from_millis(100);

/// Text from a model or its files must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(steers_terminal, "")
}

fn steers_terminal(letter: char) -> bool {
    letter.is_control() && !matches!(letter, '\n' | '\t')
}

/// `println!` would panic when a pipe's reader has left.
pub fn print(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", printable(text))?)
}

/// A remark that nobody reads is no reason to stop.
pub fn note(text: &str) {
    drop(writeln!(io::stderr(), "{}", printable(text)));
}

pub fn print_json(value: &Value) -> Result<()> {
    print(&escape_controls(&format!("{value:#}")))
}

pub fn print_json_line(value: &Value) -> Result<()> {
    print(&escape_controls(&value.to_string()))
}

/// JSON allows DEL and the C1 controls unescaped, and terminals act on those too.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for letter in json.chars() {
        match steers_terminal(letter) {
            true => escaped.push_str(&format!("\\u{:04x}", u32::from(letter))),
            false => escaped.push(letter),
        }
    }
    escaped
}

/// Shown on a terminal only, until it is dropped.
pub fn spinner(message: &str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(printable(message));
    spinner.enable_steady_tick(SPINNER_TICK);
    spinner
}

/// A string without its quotes, and `null` as nothing.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub fn size(bytes: &Value) -> String {
    Bytes(bytes.as_u64().unwrap_or(0)).to_string()
}

/// Aligns the columns, and keeps each row on one line.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let one_line = |cell: String| printable(&cell).replace(['\n', '\t'], " ");
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(one_line)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count() + 2)
        };
        row.iter().zip(widths).map(pad).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn json_keeps_its_value_and_has_no_raw_control_character(text in "[\\x00-\\xff]{0,20}") {
            let json = escape_controls(&Value::from(text.clone()).to_string());
            prop_assert!(!json.contains(char::is_control));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
