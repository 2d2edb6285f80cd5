//! Combines two subschemas as llguidance does for `allOf`, or for keywords beside an `anyOf` or a
//! `$ref`, and counts the copies that it makes.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::schema::Walk;
use super::shape::{Container, Kind, Shape};
use crate::Result;

impl<'a> Walk<'a, '_> {
    pub(super) fn intersect(
        &mut self,
        left: &Rc<Shape<'a>>,
        right: &Rc<Shape<'a>>,
    ) -> Result<Rc<Shape<'a>>> {
        self.step(|walk| match (&left.kind, &right.kind) {
            (Kind::Any, _) | (_, Kind::Never) => Ok(right.clone()),
            (_, Kind::Any) | (Kind::Never, _) => Ok(left.clone()),
            (Kind::Reference(uri), _) => walk.intersect_reference(uri, right),
            (_, Kind::Reference(uri)) => walk.intersect_reference(uri, left),
            (Kind::Union { options, is_one_of }, _) => walk.distribute(options, *is_one_of, right),
            (_, Kind::Union { options, is_one_of }) => walk.distribute(options, *is_one_of, left),
            (
                Kind::Scalar { json_type, branches },
                Kind::Scalar { json_type: other_type, branches: other_branches },
            ) if json_type == other_type => {
                Ok(left.both(right, json_type, branches.saturating_mul(*other_branches)))
            }
            (Kind::Container(left), Kind::Container(right)) if left.is_array == right.is_array => {
                walk.merge(left, right)
            }
            _ => Ok(Shape::never()),
        })
    }

    fn intersect_reference(&mut self, uri: &str, other: &Rc<Shape<'a>>) -> Result<Rc<Shape<'a>>> {
        // A definition that is still being read cannot be expanded, and llguidance refuses that.
        let Some(definition) = self.definition(uri) else { return Ok(other.clone()) };
        self.estimate.add_temporary(definition.copy_bytes)?;
        self.intersect(&definition, other)
    }

    fn distribute(
        &mut self,
        options: &[Rc<Shape<'a>>],
        is_one_of: bool,
        other: &Rc<Shape<'a>>,
    ) -> Result<Rc<Shape<'a>>> {
        self.estimate.add_temporary(other.copy_bytes.saturating_mul(options.len() as u64))?;
        let each = options.iter().map(|option| self.intersect(option, other));
        Ok(Shape::union(each.collect::<Result<_>>()?, is_one_of))
    }

    fn merge(&mut self, left: &Container<'a>, right: &Container<'a>) -> Result<Rc<Shape<'a>>> {
        let mut members = BTreeMap::new();
        for (key, own) in &left.members {
            let other = right.members.get(key).unwrap_or(&right.rest);
            self.estimate.add_temporary(other.copy_bytes)?;
            members.insert(*key, self.intersect(own, other)?);
        }
        for (key, own) in right.members.iter().filter(|(key, _)| !left.members.contains_key(key)) {
            self.estimate.add_temporary(left.rest.copy_bytes)?;
            members.insert(*key, self.intersect(&left.rest, own)?);
        }
        let rest = self.intersect(&left.rest, &right.rest)?;
        self.container(Container {
            is_array: left.is_array,
            members,
            rest,
            patterns: (left.patterns.0 + right.patterns.0, left.patterns.1 + right.patterns.1),
            count_bound: left.count_bound.max(right.count_bound),
        })
    }
}
