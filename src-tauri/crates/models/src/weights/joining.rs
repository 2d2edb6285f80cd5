//! Loads several declared tensors as one.

use perch_checkpoint::Tensor;

use super::{Manifest, Param, place};

impl Manifest {
    /// Concatenates the tensors of each group along their first axis, into the group's first
    /// parameter. The others are never filled. If any group's tensors are not stored alike, it
    /// changes nothing and returns `false`.
    pub fn join(&self, groups: &[Vec<&Param>]) -> bool {
        self.join_along(0, groups)
    }

    /// Like [`Self::join`], for pairs of expert stacks: concatenates each expert's two matrices.
    pub fn join_stacks(&self, pairs: &[Vec<&Param>]) -> bool {
        self.join_along(1, pairs)
    }

    fn join_along(&self, axis: usize, groups: &[Vec<&Param>]) -> bool {
        let mut declared = self.declared.borrow_mut();
        let is_alike = |group: &Vec<&Param>| {
            let form = |param| {
                let own = &declared[place(&declared, param)?];
                own.prepare.is_none().then_some((own.stored, own.target, own.shape.get(1..)?))
            };
            group.iter().all(|param| form(param).is_some() && form(param) == form(group[0]))
        };
        if !groups.iter().all(is_alike) {
            return false;
        }
        for group in groups {
            for param in &group[1..] {
                let Some(part) = place(&declared, param).map(|part| declared.remove(part)) else {
                    continue;
                };
                let Some(whole) = place(&declared, group[0]) else { continue };
                let whole = &mut declared[whole];
                whole.shape[axis] += part.shape[axis];
                if axis == 0 {
                    whole.sources.extend(part.sources);
                } else {
                    let count = whole.shape[0] as usize;
                    let pairs = matrices(&whole.sources, count).zip(matrices(&part.sources, count));
                    whole.sources = pairs.flat_map(<[_; 2]>::from).collect();
                }
            }
        }
        true
    }
}

/// The `count` matrices of a stack, which is stored whole or as one tensor for each.
fn matrices(sources: &[Tensor], count: usize) -> impl Iterator<Item = Tensor> {
    sources.iter().flat_map(move |tensor| tensor.pieces(tensor.bytes * sources.len() / count))
}
