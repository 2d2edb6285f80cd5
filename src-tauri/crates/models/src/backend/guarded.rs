//! Lets a Metal kernel run only after it has agreed with its reference implementation.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype};

use crate::{DeviceKind, kernels_enabled};

/// Wide enough for the reduced-precision matrix units of newer GPUs, which the reference may use.
const TOLERANCE: f64 = 5e-3;

pub(super) fn agree(found: &Array, expected: &Array, tolerance: f64) -> Result<bool> {
    Ok(found.shape() == expected.shape()
        && found.as_dtype(Dtype::Float32)?.all_close(expected, tolerance, tolerance, None)?)
}

/// A kernel for each shape that has been asked for, or the decision to do without.
pub(super) struct Guarded<Shape, Kernel> {
    name: &'static str,
    verdicts: RefCell<HashMap<Shape, Option<Rc<Kernel>>>>,
}

impl<Shape: Hash + Eq, Kernel> Guarded<Shape, Kernel> {
    pub fn new(name: &'static str) -> Self {
        Self { name, verdicts: RefCell::default() }
    }

    /// `trial` gives pairs that must agree.
    pub fn get(
        &self,
        shape: Shape,
        compile: impl FnOnce() -> Result<Kernel>,
        trial: impl FnOnce(&Kernel) -> Result<Vec<[Array; 2]>>,
    ) -> Option<Rc<Kernel>> {
        if !DeviceKind::current().is_metal() || !kernels_enabled() {
            return None;
        }
        let mut verdicts = self.verdicts.borrow_mut();
        let verdict = verdicts.entry(shape).or_insert_with(|| {
            let kernel = compile().and_then(|kernel| check(&trial(&kernel)?).map(|()| kernel));
            let warn = |error: &Exception| {
                tracing::warn!("not using the {} kernel: {}", self.name, error.what())
            };
            kernel.inspect_err(warn).ok().map(Rc::new)
        });
        verdict.clone()
    }
}

fn check(pairs: &[[Array; 2]]) -> Result<()> {
    for [found, expected] in pairs {
        if !agree(found, expected, TOLERANCE)? {
            return Err(Exception::custom("its results differ from those of MLX's operations"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::list;

    #[test]
    fn a_kernel_is_used_only_on_metal_and_if_it_agrees_with_its_reference() {
        let accepts = |compiled: Result<f32>| {
            let trial = |found: &f32| Ok(vec![[list(&[*found]), list(&[1.0f32])]]);
            Guarded::new("test").get((), || compiled, trial).is_some()
        };
        assert_eq!(accepts(Ok(1.0)), DeviceKind::current().is_metal() && kernels_enabled());
        for wrong in [Ok(1.1), Ok(f32::NAN), Err(Exception::custom("does not compile"))] {
            assert!(!accepts(wrong));
        }
    }
}
