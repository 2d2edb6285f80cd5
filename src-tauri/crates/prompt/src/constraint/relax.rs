//! The part of a tool's schema that a grammar can always enforce.

use serde_json::{Map, Value, json};

use crate::calls::json_type;

const MAX_DEPTH: usize = 8;

/// Keeps types, properties, items and lists of plain values.
pub(crate) fn relaxed(schema: &Value, depth: usize) -> Value {
    let mut kept = Map::new();
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    if depth > MAX_DEPTH {
        return kept.into();
    }
    let types: Vec<&str> =
        list("type").chain([&schema["type"]]).filter_map(Value::as_str).collect();
    if list("enum").count() > 0 && list("enum").all(Value::is_string) {
        return json!({"enum": schema["enum"]});
    }
    if !types.is_empty() && types.iter().all(|name| json_type(name).is_some()) {
        kept.insert("type".into(), types.into());
    }
    if let Some(properties) = schema["properties"].as_object() {
        let is_listed =
            |name: &&Value| name.as_str().is_some_and(|own| properties.contains_key(own));
        kept.insert("required".into(), list("required").filter(is_listed).cloned().collect());
        let each = properties.iter().map(|(name, own)| (name.clone(), relaxed(own, depth + 1)));
        kept.insert("properties".into(), each.collect());
    }
    if schema.get("properties").is_none() && depth == 0
        || schema.get("additionalProperties").is_some_and(|own| *own != false)
    {
        kept.insert("additionalProperties".into(), true.into());
    }
    if schema["items"].is_object() {
        kept.insert("items".into(), relaxed(&schema["items"], depth + 1));
    }
    kept.into()
}
