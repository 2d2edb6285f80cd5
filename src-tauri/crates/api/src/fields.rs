//! Typed reads from a request, with errors that name the field. `null` counts as absent.

use perch_pool::{Failure, RawInput, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::invalid;

#[derive(Clone)]
pub(crate) struct Fields<'a> {
    pub map: &'a Map<String, Value>,
    /// As in `messages[2].`; empty at the top.
    path: String,
}

/// serde quotes a string of the wrong type whole, which would crowd out what it expected.
fn without_string(error: &serde_json::Error) -> String {
    let text = error.to_string();
    match text.split_once(" \"").zip(text.rsplit_once('"')) {
        Some(((before, _), (_, after))) => format!("{before}{after}"),
        None => text,
    }
}

impl<'a> Fields<'a> {
    pub fn new(map: &'a Map<String, Value>) -> Self {
        Self { map, path: String::new() }
    }

    pub fn raw(&self, name: &str) -> &'a Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    /// `problem` completes a sentence that starts with the field's name.
    pub fn invalid(&self, name: &str, problem: &str) -> Failure {
        invalid(format!("`{}{name}` {problem}.", self.path))
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>> {
        Option::deserialize(self.raw(name)).map_err(|error| {
            self.invalid(name, &format!("is not valid: {:.200}", without_string(&error)))
        })
    }

    pub fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// One string, or a list of them.
    pub fn strings(&self, name: &str) -> Result<Vec<String>> {
        match self.raw(name) {
            Value::String(one) => Ok(vec![one.clone()]),
            _ => Ok(self.get(name)?.unwrap_or_default()),
        }
    }

    /// A text or a list of tokens, or a list of either.
    pub fn inputs(&self, name: &str) -> Result<Vec<RawInput>> {
        let one = |value: &Value| match value {
            Value::String(text) => Some(RawInput::Text(text.clone())),
            tokens => Vec::deserialize(tokens).ok().map(RawInput::Tokens),
        };
        let inputs = match self.raw(name) {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
                items.iter().map(one).collect()
            }
            single => one(single).map(|input| vec![input]),
        };
        inputs.ok_or_else(|| {
            self.invalid(name, "must be a string, a list of token ids, or a list of either")
        })
    }

    /// For options that Perch knows of and cannot honour.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        let is_used = |name: &&&str| {
            let value = self.raw(name);
            !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty))
        };
        names
            .iter()
            .find(is_used)
            .map_or(Ok(()), |name| Err(self.invalid(name, "is not supported")))
    }

    pub fn child(&self, name: &str) -> Result<Option<Fields<'a>>> {
        Some(self.raw(name))
            .filter(|value| !value.is_null())
            .map(|value| self.nested(name, value))
            .transpose()
    }

    /// A list of objects.
    pub fn children(&self, name: &str) -> Result<Vec<Fields<'a>>> {
        match self.raw(name) {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| self.nested(&format!("{name}[{index}]"), item))
                .collect(),
            _ => Err(self.invalid(name, "must be a list")),
        }
    }

    fn nested(&self, name: &str, value: &'a Value) -> Result<Fields<'a>> {
        let map = value.as_object().ok_or_else(|| self.invalid(name, "must be an object"))?;
        Ok(Fields { map, path: format!("{}{name}.", self.path) })
    }

    /// The same fields, with errors placed at `name`: for a value that is not an object.
    pub fn at(&self, name: &str) -> Fields<'a> {
        Fields { map: self.map, path: format!("{}{name}.", self.path) }
    }

    pub fn place(&self) -> &str {
        self.path.trim_end_matches('.')
    }
}
