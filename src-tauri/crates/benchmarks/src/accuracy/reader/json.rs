//! Questions as JSON objects: one after another, or in an array.

use serde_json::{Deserializer, Value};

use super::columns::Columns;
use super::{Entry, Result};

pub(super) fn looks_like(text: &str) -> bool {
    let text = text.trim_start();
    text.strip_prefix('[').map_or(text, str::trim_start).starts_with('{')
}

pub(super) fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn entry(place: String, value: &Value) -> Result<Entry> {
    let fields = value.as_object().ok_or_else(|| format!("{place} is not a JSON object."))?;
    let columns = Columns::named(fields.keys().map(String::as_str)).ok_or_else(|| {
        let keys: Vec<_> = fields.keys().map(String::as_str).collect();
        format!(
            "{place} needs a \"question\" and an \"answer\", and has: {:.200}.",
            keys.join(", ")
        )
    })?;
    columns.entry(place, &fields.values().map(text_of).collect::<Vec<_>>())
}

pub(super) fn entries(text: &str) -> Result<Vec<Entry>> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let (mut entries, mut line, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match values.next() {
            None => return Ok(entries),
            Some(Err(error)) => {
                let cause = match error.is_eof() {
                    true => "it ends too soon".into(),
                    false => format!("see line {}, character {}", error.line(), error.column()),
                };
                return Err(format!("what starts on line {line} is not valid JSON: {cause}."));
            }
            Some(Ok(Value::Array(items))) => {
                for (index, item) in items.iter().enumerate() {
                    entries.push(entry(format!("item {}", index + 1), item)?);
                }
            }
            Some(Ok(value)) => entries.push(entry(format!("line {line}"), &value)?),
        }
    }
}
