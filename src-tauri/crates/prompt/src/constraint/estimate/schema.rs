//! Walks a JSON Schema in the order in which llguidance compiles it, and refuses one that is too
//! deep or too large. Anything else that is wrong with it is left for llguidance to report.

use std::collections::HashMap;
use std::rc::Rc;

use referencing::{Draft, Registry, Resolver};
use serde_json::Value;

use super::Estimate;
use super::keywords::Keywords;
use super::shape::{Container, Kind, Shape};
use crate::Result;
use crate::constraint::unenforceable;

/// Subschemas inside one another, through `$ref`s too; an object or an array counts as two. A
/// recursive `$ref` is not followed again.
const MAX_DEPTH: usize = 1024;
/// Subschemas, constants and combinations of them, in one schema.
const MAX_STEPS: usize = 60_000;
const MAX_MEMBERS: usize = 2_000;
/// For the `$id`s around any one subschema, which are joined into the URI of each `$ref` in it.
const MAX_ID_BYTES: usize = 256;
/// The rules and the lexer's expressions that every schema has.
const SCHEMA_BYTES: u64 = 48 << 10;
/// The copies of the schema's JSON that exist at once: for each value, and each byte of its
/// strings.
const JSON_VALUE_BYTES: u64 = 600;
const JSON_COPIES: u64 = 12;
/// The compiler's stack, for each level of depth.
const FRAME_BYTES: u64 = 16 << 10;

const ROOT_URI: &str = "json-schema:///";
/// The keywords that llguidance knows to have no effect.
const ANNOTATIONS: &str = "$anchor $comment $defs $id $schema contentEncoding contentMediaType \
    default definitions description examples id readOnly title writeOnly";

/// What a `$ref` is resolved against.
pub(super) struct Scope<'a> {
    resolver: Resolver<'a>,
    draft: Draft,
}

impl Scope<'_> {
    pub fn is_old_draft(&self) -> bool {
        self.draft < Draft::Draft202012
    }
}

pub(super) struct Walk<'a, 'e> {
    pub estimate: &'e mut Estimate,
    /// By URI. `None` while it is being read.
    definitions: HashMap<Rc<str>, Option<Rc<Shape<'a>>>>,
    steps: usize,
    depth: usize,
    deepest: usize,
}

pub(super) fn add(estimate: &mut Estimate, schema: Value) -> Result<()> {
    estimate.add_grammar(SCHEMA_BYTES)?;
    estimate.add_temporary(json_bytes(&schema, 0)?)?;
    let draft = Draft::Draft202012.detect(&schema).unwrap_or(Draft::Draft202012);
    let resource = draft.create_resource(schema);
    let uri = resource.id().unwrap_or(ROOT_URI).to_owned();
    let registry =
        Registry::options().draft(draft).build([(&uri, resource)]).map_err(unenforceable)?;
    let resolver = registry.try_resolver(&uri).map_err(unenforceable)?;
    let root = resolver.lookup(&uri).map_err(unenforceable)?.contents();
    let mut walk = Walk { estimate, definitions: HashMap::new(), steps: 0, depth: 0, deepest: 0 };
    let root = walk.schema(root, &Scope { resolver, draft })?;
    for shape in walk.definitions.values().flatten().chain([&root]) {
        walk.estimate.add_grammar(shape.rule_bytes)?;
    }
    walk.estimate.add_temporary(walk.deepest as u64 * FRAME_BYTES)
}

/// The recursion is bounded, because `serde_json` parses at most 128 levels.
fn json_bytes(value: &Value, outer_id_bytes: usize) -> Result<u64> {
    let own_ids = ["$id", "id"].map(|name| value[name].as_str().map_or(0, str::len));
    let id_bytes = outer_id_bytes + own_ids[0] + own_ids[1];
    if id_bytes > MAX_ID_BYTES {
        return Err(unenforceable(format!("its `$id` is longer than {MAX_ID_BYTES} bytes.")));
    }
    let mut bytes = JSON_VALUE_BYTES + JSON_COPIES * value.as_str().map_or(0, str::len) as u64;
    for item in value.as_array().into_iter().flatten() {
        bytes += json_bytes(item, id_bytes)?;
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        bytes += JSON_COPIES * name.len() as u64 + json_bytes(field, id_bytes)?;
    }
    Ok(bytes)
}

impl<'a> Walk<'a, '_> {
    /// Runs one step of the walk, within the limits on their number and depth.
    pub fn step(
        &mut self,
        make: impl FnOnce(&mut Self) -> Result<Rc<Shape<'a>>>,
    ) -> Result<Rc<Shape<'a>>> {
        let too_deep = || {
            unenforceable(format!(
                "it is nested more than {MAX_DEPTH} levels deep, counting through its `$ref`s."
            ))
        };
        (self.steps, self.depth) = (self.steps + 1, self.depth + 1);
        if self.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        if self.steps > MAX_STEPS {
            return Err(unenforceable(format!(
                "it expands to more than {MAX_STEPS} subschemas. Use smaller `enum`s, or fewer combinations of `allOf` and `anyOf`."
            )));
        }
        let shape = make(self)?;
        self.deepest = self.deepest.max(self.depth).max(shape.depth);
        self.depth -= 1;
        // Each time it handles a `oneOf`, llguidance compares every pair of its options.
        if let Kind::Union { options, is_one_of } = &shape.kind {
            let per_option = if *is_one_of { shape.copy_bytes / 1024 } else { 0 };
            self.estimate.add_temporary((options.len() as u64).saturating_mul(8 + per_option))?;
        }
        if shape.depth > MAX_DEPTH { Err(too_deep()) } else { Ok(shape) }
    }

    pub fn container(&mut self, container: Container<'a>) -> Result<Rc<Shape<'a>>> {
        if container.members.len() > MAX_MEMBERS {
            return Err(unenforceable(format!(
                "it lists more than {MAX_MEMBERS} properties for one object, or items for one array."
            )));
        }
        // Each pair of `patternProperties` is compiled, to check that they do not overlap.
        let (patterns, pattern_bytes) = container.patterns;
        self.estimate.add_temporary(patterns.saturating_mul(pattern_bytes))?;
        self.estimate.add_temporary(container.own_copy_bytes())?;
        Ok(Shape::container(container))
    }

    pub fn definition(&self, uri: &str) -> Option<Rc<Shape<'a>>> {
        self.definitions.get(uri)?.clone()
    }

    pub fn schema(&mut self, value: &'a Value, outer: &Scope<'a>) -> Result<Rc<Shape<'a>>> {
        let Some(schema) = value.as_object() else {
            return self.step(|_| Ok(if *value == false { Shape::never() } else { Shape::any() }));
        };
        let draft = outer.draft.detect(value).unwrap_or(Draft::Draft202012);
        let resolver = outer.resolver.in_subresource(draft.create_resource_ref(value));
        let scope = Scope { resolver: resolver.map_err(unenforceable)?, draft };
        let is_annotation = |name: &str| ANNOTATIONS.split(' ').any(|known| known == name);
        // Unknown keywords are kept in lists and warnings too.
        self.estimate.add_temporary(schema.len() as u64 * 128)?;
        self.step(|walk| {
            let (mut shape, mut run) = (Shape::any(), Keywords { schema, names: Vec::new() });
            if schema.keys().all(|name| is_annotation(name) || !draft.is_known_keyword(name)) {
                return Ok(shape);
            }
            for (name, argument) in schema.iter().filter(|(name, _)| !is_annotation(name)) {
                if ["const", "enum", "allOf", "anyOf", "oneOf", "$ref"].contains(&name.as_str()) {
                    shape = walk.end_run(shape, &mut run, &scope)?;
                    shape = walk.apply(shape, (name, argument), &scope)?;
                } else {
                    run.names.push(name);
                }
            }
            walk.end_run(shape, &mut run, &scope)
        })
    }

    fn end_run(
        &mut self,
        shape: Rc<Shape<'a>>,
        run: &mut Keywords<'a>,
        scope: &Scope<'a>,
    ) -> Result<Rc<Shape<'a>>> {
        if run.names.is_empty() {
            return Ok(shape);
        }
        let typed = self.typed(run, scope)?;
        run.names.clear();
        self.intersect(&shape, &typed)
    }

    fn apply(
        &mut self,
        shape: Rc<Shape<'a>>,
        (keyword, argument): (&str, &'a Value),
        scope: &Scope<'a>,
    ) -> Result<Rc<Shape<'a>>> {
        let mut listed = argument.as_array().into_iter().flatten();
        let other = match keyword {
            "allOf" => {
                return listed.try_fold(shape, |shape, item| {
                    let item = self.schema(item, scope)?;
                    self.intersect(&shape, &item)
                });
            }
            "$ref" => self.reference(argument.as_str().unwrap_or("#"), scope)?,
            "const" => self.constant(argument)?,
            "enum" => {
                Shape::union(listed.map(|item| self.constant(item)).collect::<Result<_>>()?, false)
            }
            _ => {
                let options = listed.map(|item| self.schema(item, scope)).collect::<Result<_>>()?;
                Shape::union(options, keyword == "oneOf")
            }
        };
        self.intersect(&shape, &other)
    }

    /// Reads the definition at its first use.
    fn reference(&mut self, target: &str, scope: &Scope<'a>) -> Result<Rc<Shape<'a>>> {
        let resolver = &scope.resolver;
        let uri = resolver.resolve_against(&resolver.base_uri().borrow(), target);
        let uri: Rc<str> = uri.map_err(unenforceable)?.normalize().as_str().into();
        let length = uri.len() as u64;
        let shape = Shape::leaf(Kind::Reference(uri.clone()), length, 4 * length);
        self.estimate.add_temporary(4 * shape.copy_bytes)?;
        if !self.definitions.contains_key(&uri) {
            self.definitions.insert(uri.clone(), None);
            let found = resolver.lookup(&uri).map_err(unenforceable)?.contents();
            let definition = self.schema(found, scope)?;
            self.definitions.insert(uri, Some(definition));
        }
        Ok(shape)
    }
}
