//! Gives an argument the type that its schema asks for.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::cursor::Cursor;

pub(crate) const JSON_TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// The JSON type of the values that a schema's `type` names.
pub(crate) fn json_type(name: &str) -> Option<&'static str> {
    let name = if name == "integer" { "number" } else { name };
    JSON_TYPES.into_iter().find(|known| *known == name)
}

/// JSON, or Python's spelling of a keyword.
pub(super) fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}

pub(crate) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The JSON types that a parameter may have. With none listed, it may be anything.
pub(super) struct Types(BTreeSet<&'static str>);

impl Types {
    pub fn of(parameters: &Value, name: &str) -> Self {
        let mut types = BTreeSet::new();
        let mut pending = vec![&parameters["properties"][name]];
        // Each subschema is visited once, however often it is referred to.
        let mut seen = HashSet::new();
        while let Some(schema) = pending.pop() {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            let list = |key: &str| schema[key].as_array().into_iter().flatten();
            let named = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
            types.extend(named.filter_map(json_type));
            types.extend(list("enum").chain(schema.get("const")).map(type_of));
            let referred = schema["$ref"]
                .as_str()
                .and_then(|path| parameters.pointer(path.strip_prefix('#')?));
            pending.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")).chain(referred));
        }
        Self(types)
    }

    pub fn allows(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(name)
    }

    pub fn is_only_text(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| *name == "string")
    }

    /// Parses an unquoted argument, which stays a string unless the schema allows what it parses
    /// as.
    pub fn read(&self, text: &str) -> Value {
        let python = || {
            let mut cursor = Cursor::new(text.trim());
            let is_collection = cursor.rest.starts_with(['[', '{']) && !self.allows("string");
            let value = is_collection.then(|| cursor.aside(|cursor| cursor.value(0)))?.ok();
            value.filter(|_| cursor.rest.is_empty())
        };
        literal(text)
            .or_else(python)
            .filter(|value| !value.is_string() && self.allows(type_of(value)))
            .unwrap_or_else(|| text.into())
    }

    /// A value that cannot be converted stays as the model wrote it.
    pub fn convert(&self, value: Value) -> Value {
        match value {
            _ if self.allows(type_of(&value)) => value,
            Value::String(text) => self.read(&text),
            Value::Bool(_) | Value::Number(_) if self.allows("string") => value.to_string().into(),
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_that_refers_to_itself_many_times_is_read_once() {
        let mut options = vec![json!({"$ref": "#/properties/x"}); 3000];
        options.push(json!({"type": "integer"}));
        let types = Types::of(&json!({"properties": {"x": {"anyOf": options}}}), "x");
        assert_eq!(types.0, BTreeSet::from(["number"]));
    }
}
