//! Loads several declared tensors as one.

use std::rc::Rc;

use super::{Manifest, Param};

impl Manifest {
    /// Lays the tensors of each group end to end along their first axis, into its first parameter.
    /// The others are never filled. If any group's are not stored alike, nothing changes.
    pub fn join(&self, groups: &[Vec<&Param>]) -> bool {
        let mut wanted = self.wanted.borrow_mut();
        let place = |wanted: &[super::Wanted], param: &Param| {
            wanted.iter().rposition(|own| Rc::ptr_eq(&own.param.0, &param.0))
        };
        let is_alike = |group: &Vec<&Param>| {
            let form = |param| {
                let own = &wanted[place(&wanted, param)?];
                own.prepare.is_none().then_some((own.stored, own.target, own.shape.get(1..)?))
            };
            group.iter().all(|param| form(param).is_some() && form(param) == form(group[0]))
        };
        if !groups.iter().all(is_alike) {
            return false;
        }
        for group in groups {
            for param in &group[1..] {
                let Some(part) = place(&wanted, param).map(|part| wanted.remove(part)) else {
                    continue;
                };
                let Some(whole) = place(&wanted, group[0]) else { continue };
                wanted[whole].shape[0] += part.shape[0];
                wanted[whole].sources.extend(part.sources);
            }
        }
        true
    }
}
