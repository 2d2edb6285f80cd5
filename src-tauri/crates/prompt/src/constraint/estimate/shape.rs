//! A schema as llguidance holds it, reduced to sizes. Where llguidance copies a subschema, a
//! `Shape` shares it, so the size of a huge expansion is known without making it.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use super::pattern::Pattern;
use crate::calls::type_of;

/// One subschema in llguidance's tree.
const NODE_BYTES: u64 = 400;
/// One grammar rule, with the copies made while the grammar is optimised.
const RULE_BYTES: u64 = 1500;
/// The lexer's expressions, for each byte of a name or a constant.
const LITERAL_BYTES: u64 = 60;

pub(super) struct Shape<'a> {
    pub kind: Kind<'a>,
    /// What one copy takes.
    pub copy_bytes: u64,
    /// What its grammar rules take.
    pub rule_bytes: u64,
    pub depth: usize,
}

pub(super) enum Kind<'a> {
    Any,
    Never,
    /// `branches` is the product of [`Pattern::branches`] over the patterns that apply to it.
    Scalar {
        json_type: &'static str,
        branches: u64,
    },
    /// The URI of a `$ref`.
    Reference(Rc<str>),
    Union {
        options: Vec<Rc<Shape<'a>>>,
        is_one_of: bool,
    },
    Container(Box<Container<'a>>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key<'a> {
    Index(usize),
    Name(&'a str),
}

/// An array or an object.
pub(super) struct Container<'a> {
    pub is_array: bool,
    /// `prefixItems`, or the names in `properties` and `required`.
    pub members: BTreeMap<Key<'a>, Rc<Shape<'a>>>,
    /// What any other item or property may be.
    pub rest: Rc<Shape<'a>>,
    /// The number of `patternProperties`, and the memory of compiling their patterns.
    pub patterns: (u64, u64),
    /// The largest bound on its number of items or properties.
    pub count_bound: Option<u64>,
}

impl Container<'_> {
    fn name_bytes(&self) -> u64 {
        let length = |key: &Key| if let Key::Name(name) = key { name.len() as u64 } else { 0 };
        self.members.keys().map(length).sum()
    }

    /// What one copy takes, without the subschemas in it.
    pub fn own_copy_bytes(&self) -> u64 {
        (2 + self.members.len() as u64) * NODE_BYTES + 2 * self.name_bytes() + self.patterns.1 / 256
    }
}

fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

impl<'a> Shape<'a> {
    /// The sizes are in addition to those of every node.
    pub fn leaf(kind: Kind<'a>, copy_bytes: u64, rule_bytes: u64) -> Rc<Self> {
        let (copy_bytes, rule_bytes) =
            (sum([NODE_BYTES, copy_bytes]), sum([RULE_BYTES, rule_bytes]));
        Rc::new(Self { kind, copy_bytes, rule_bytes, depth: 0 })
    }

    pub fn any() -> Rc<Self> {
        Self::leaf(Kind::Any, 0, 0)
    }

    pub fn never() -> Rc<Self> {
        Self::leaf(Kind::Never, 0, 0)
    }

    /// For a `const` that is no array or object.
    pub fn constant(value: &Value) -> Rc<Self> {
        let length = value.as_str().map_or(0, str::len) as u64;
        let kind = Kind::Scalar { json_type: type_of(value), branches: 1 };
        Self::leaf(kind, length, length * LITERAL_BYTES + number_bytes(Some(value)))
    }

    pub fn string(pattern: Option<&str>, has_format: bool) -> Rc<Self> {
        // The largest of llguidance's own patterns for `format`.
        const FORMAT: Pattern = Pattern { bytes: 256 << 10, branches: 8 };
        let patterns = pattern.map(Pattern::of).into_iter().chain(has_format.then_some(FORMAT));
        let (bytes, branches) = patterns.fold((0, 1), |(bytes, branches), pattern| {
            (bytes + pattern.bytes, branches * pattern.branches)
        });
        let length = pattern.map_or(0, str::len) as u64 + if has_format { 4096 } else { 0 };
        Self::leaf(Kind::Scalar { json_type: "string", branches }, 2 * length, bytes)
    }

    /// Both scalars at once. The lexer tries every combination of their patterns' branches.
    pub fn both(&self, other: &Self, json_type: &'static str, branches: u64) -> Rc<Self> {
        Rc::new(Self {
            kind: Kind::Scalar { json_type, branches },
            copy_bytes: sum([self.copy_bytes, other.copy_bytes]),
            rule_bytes: sum([self.rule_bytes, other.rule_bytes, branches.saturating_mul(256)]),
            depth: self.depth.max(other.depth) + usize::from(branches > 1),
        })
    }

    pub fn union(all: Vec<Rc<Self>>, is_one_of: bool) -> Rc<Self> {
        let (mut options, mut has_one_of) = (Vec::new(), is_one_of);
        for option in all {
            match &option.kind {
                Kind::Never => {}
                Kind::Union { options: nested, is_one_of } => {
                    options.extend(nested.iter().cloned());
                    has_one_of |= is_one_of;
                }
                _ => options.push(option),
            }
        }
        if options.len() < 2 {
            return options.pop().unwrap_or_else(Self::never);
        }
        Rc::new(Self {
            copy_bytes: sum(options.iter().map(|option| option.copy_bytes).chain([NODE_BYTES])),
            rule_bytes: sum(options.iter().map(|option| option.rule_bytes).chain([RULE_BYTES])),
            depth: 1 + options.iter().map(|option| option.depth).max().unwrap_or(0),
            kind: Kind::Union { options, is_one_of: has_one_of },
        })
    }

    pub fn container(container: Container<'a>) -> Rc<Self> {
        let Container { is_array, members, rest, patterns, count_bound } = &container;
        let (count, names) = (members.len() as u64, container.name_bytes());
        let inner = || members.values().chain([rest]);
        // A bound on an object repeats its properties once for each of them.
        let per_pair = if !is_array && count_bound.is_some() { 5 * RULE_BYTES } else { 2 };
        // The rules for a repeat grow with the square of its count's binary digits.
        let bits = count_bound.map_or(0, |bound| 1 + u64::from(bound.max(1).ilog2()));
        let own_rules = [
            (8 + 8 * count + bits * (8 + bits / 2)) * RULE_BYTES,
            names * LITERAL_BYTES,
            count * count * per_pair,
            patterns.1,
        ];
        let own_copy = [container.own_copy_bytes()];
        Rc::new(Self {
            copy_bytes: sum(inner().map(|shape| shape.copy_bytes).chain(own_copy)),
            rule_bytes: sum(inner().map(|shape| shape.rule_bytes).chain(own_rules)),
            depth: 1 + inner().map(|shape| shape.depth).max().unwrap_or(0),
            kind: Kind::Container(Box::new(container)),
        })
    }
}

/// A bound on a number becomes a pattern that grows with the square of its digits.
pub(super) fn number_bytes(bound: Option<&Value>) -> u64 {
    let digits = bound.and_then(Value::as_f64).map_or(0, |bound| bound.to_string().len() as u64);
    digits * (300 + digits * 100)
}
