//! The keywords that describe one JSON type, such as `properties`, `items` and `pattern`.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Map, Value};

use super::pattern::Pattern;
use super::schema::{Scope, Walk};
use super::shape::{Container, Key, Kind, Shape, number_bytes};
use crate::Result;
use crate::calls::{JSON_TYPES, json_type};

/// A run of a schema's keywords with no `anyOf`, `$ref` or the like between them. llguidance
/// compiles each run by itself, and intersects the results in order.
pub(super) struct Keywords<'a> {
    pub schema: &'a Map<String, Value>,
    pub names: Vec<&'a str>,
}

impl<'a> Keywords<'a> {
    fn get(&self, name: &str) -> Option<&'a Value> {
        self.schema.get(name).filter(|_| self.names.contains(&name))
    }

    fn entries(&self, name: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
        self.get(name).and_then(Value::as_object).into_iter().flatten()
    }

    fn largest(&self, names: [&str; 2]) -> Option<u64> {
        names.into_iter().filter_map(|name| self.get(name)?.as_u64()).max()
    }
}

impl<'a> Walk<'a, '_> {
    pub(super) fn typed(&mut self, run: &Keywords<'a>, scope: &Scope<'a>) -> Result<Rc<Shape<'a>>> {
        let types: Vec<_> = match run.schema.get("type") {
            Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
            Some(name) => name.as_str().into_iter().collect(),
            None => JSON_TYPES.into(),
        };
        let options = types.into_iter().filter_map(json_type).map(|json_type| {
            let shape = self.step(|walk| match json_type {
                "array" => walk.array(run, scope),
                "object" => walk.object(run, scope),
                "string" => Ok(Shape::string(
                    run.get("pattern").and_then(Value::as_str),
                    run.get("format").is_some(),
                )),
                _ => {
                    let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
                    let bytes = bounds.into_iter().map(|name| number_bytes(run.get(name))).sum();
                    Ok(Shape::leaf(Kind::Scalar { json_type, branches: 1 }, 0, bytes))
                }
            })?;
            self.count_new(&shape).map(|()| shape)
        });
        Ok(Shape::union(options.collect::<Result<_>>()?, false))
    }

    fn array(&mut self, run: &Keywords<'a>, scope: &Scope<'a>) -> Result<Rc<Shape<'a>>> {
        let (items, additional) = (run.get("items"), run.get("additionalItems"));
        // Before draft 2020-12, a list in `items` meant `prefixItems`.
        let (prefix, rest) = match items {
            Some(Value::Array(_)) => (items, additional),
            _ if scope.is_old_draft() || additional.is_some() => (None, items),
            _ => (run.schema.get("prefixItems"), items),
        };
        // `items` leaves alone the `prefixItems` of another run.
        let is_own = items.is_some_and(Value::is_array) || run.get("prefixItems").is_some();
        let mut members = BTreeMap::new();
        for (index, item) in prefix.and_then(Value::as_array).into_iter().flatten().enumerate() {
            let item = if is_own { item } else { &Value::Bool(true) };
            members.insert(Key::Index(index), self.schema(item, scope)?);
        }
        let rest = self.schema(rest.unwrap_or(&Value::Bool(true)), scope)?;
        let count_bound = run.largest(["minItems", "maxItems"]);
        self.container(Container { is_array: true, members, rest, patterns: (0, 0), count_bound })
    }

    fn object(&mut self, run: &Keywords<'a>, scope: &Scope<'a>) -> Result<Rc<Shape<'a>>> {
        let (mut members, additional) = (BTreeMap::new(), run.get("additionalProperties"));
        // `additionalProperties` leaves alone the `properties` of another run.
        let is_own = run.get("properties").is_some();
        let properties = run.schema.get("properties").filter(|_| is_own || additional.is_some());
        for (name, schema) in properties.and_then(Value::as_object).into_iter().flatten() {
            let schema = if is_own { schema } else { &Value::Bool(true) };
            members.insert(Key::Name(name), self.schema(schema, scope)?);
        }
        let (mut others, mut patterns) = (Vec::new(), (0, 0));
        for (pattern, schema) in run.entries("patternProperties") {
            patterns = (patterns.0 + 1, patterns.1 + Pattern::of(pattern).bytes);
            others.push(self.schema(schema, scope)?);
        }
        if !others.is_empty() {
            // Any pattern may match a property's name, or none.
            let matched = Shape::union(others.clone(), false);
            for member in members.values_mut() {
                self.estimate.add_temporary(matched.copy_bytes)?;
                *member =
                    Shape::union(vec![self.intersect(member, &matched)?, member.clone()], false);
            }
        }
        others.push(self.schema(additional.unwrap_or(&Value::Bool(true)), scope)?);
        let rest = Shape::union(others, false);
        let required = run.get("required").and_then(Value::as_array).into_iter().flatten();
        for name in required.filter_map(Value::as_str) {
            members.entry(Key::Name(name)).or_insert_with(|| rest.clone());
        }
        let count_bound = run.largest(["minProperties", "maxProperties"]);
        self.container(Container { is_array: false, members, rest, patterns, count_bound })
    }

    /// For a `const`, or one value of an `enum`.
    pub(super) fn constant(&mut self, value: &'a Value) -> Result<Rc<Shape<'a>>> {
        let inner: Vec<_> = match value {
            Value::Array(items) => (0..).map(Key::Index).zip(items).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(name, field)| (Key::Name(name), field)).collect()
            }
            _ => Vec::new(),
        };
        let shape = self.step(|walk| {
            if !value.is_array() && !value.is_object() {
                return Ok(Shape::constant(value));
            }
            let members = inner.into_iter().map(|(key, item)| Ok((key, walk.constant(item)?)));
            let members = members.collect::<Result<_>>()?;
            walk.container(Container {
                is_array: value.is_array(),
                members,
                rest: Shape::never(),
                patterns: (0, 0),
                count_bound: None,
            })
        })?;
        self.count_new(&shape).map(|()| shape)
    }

    /// Counts a new scalar. A container counts itself, and its members have been counted.
    fn count_new(&mut self, shape: &Shape) -> Result<()> {
        let is_scalar = matches!(shape.kind, Kind::Scalar { .. });
        self.estimate.add_temporary(if is_scalar { shape.copy_bytes } else { 0 })
    }
}
