//! Gives an argument the type that its schema asks for.

use serde_json::Value;

/// JSON, or Python's spelling of a keyword.
pub(super) fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// What a parameter may be. With none listed, it may be anything.
pub(super) struct Types(Vec<&'static str>);

impl Types {
    pub fn of(parameters: &Value, name: &str) -> Self {
        let mut types = Self(Vec::new());
        types.collect(parameters, &parameters["properties"][name], 4);
        types
    }

    fn collect(&mut self, root: &Value, schema: &Value, depth: usize) {
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        for name in list("type").chain([&schema["type"]]).filter_map(Value::as_str) {
            let name = if name == "integer" { "number" } else { name };
            self.0.extend(
                ["null", "boolean", "number", "string", "array", "object"]
                    .into_iter()
                    .find(|known| *known == name),
            );
        }
        self.0.extend(list("enum").chain(schema.get("const")).map(type_of));
        let referred =
            schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        for inner in list("anyOf")
            .chain(list("oneOf"))
            .chain(list("allOf"))
            .chain(referred)
            .filter(|_| depth > 0)
        {
            self.collect(root, inner, depth - 1);
        }
    }

    pub fn allows(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(&name)
    }

    pub fn is_only_text(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| *name == "string")
    }

    /// Text that has no quotes to say whether it is a string.
    pub fn read(&self, text: &str) -> Value {
        literal(text)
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
