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

/// The kernel for each shape that has been asked for, or `None` if it failed its check.
pub(super) struct Verified<Shape, Kernel> {
    name: &'static str,
    kernels: RefCell<HashMap<Shape, Option<Rc<Kernel>>>>,
}

impl<Shape: Hash + Eq, Kernel> Verified<Shape, Kernel> {
    pub fn new(name: &'static str) -> Self {
        Self { name, kernels: RefCell::default() }
    }

    /// Compiles and checks the kernel on first use. `compare` returns pairs of its results and the
    /// reference's.
    pub fn get(
        &self,
        shape: Shape,
        compile: impl FnOnce() -> Result<Kernel>,
        compare: impl FnOnce(&Kernel) -> Result<Vec<[Array; 2]>>,
    ) -> Option<Rc<Kernel>> {
        if !DeviceKind::current().is_metal() || !kernels_enabled() {
            return None;
        }
        let mut kernels = self.kernels.borrow_mut();
        let checked = kernels.entry(shape).or_insert_with(|| {
            let kernel = compile().and_then(|kernel| check(&compare(&kernel)?).map(|()| kernel));
            let warn = |error: &Exception| {
                tracing::warn!("not using the {} kernel: {}", self.name, error.what())
            };
            kernel.inspect_err(warn).ok().map(Rc::new)
        });
        checked.clone()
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
    use crate::ops::array_1d;

    #[test]
    fn a_kernel_is_used_only_on_metal_and_if_it_agrees_with_its_reference() {
        let accepts = |compiled: Result<f32>| {
            let compare = |found: &f32| Ok(vec![[array_1d(&[*found]), array_1d(&[1.0f32])]]);
            Verified::new("test").get((), || compiled, compare).is_some()
        };
        assert_eq!(accepts(Ok(1.0)), DeviceKind::current().is_metal() && kernels_enabled());
        for wrong in [Ok(1.1), Ok(f32::NAN), Err(Exception::custom("does not compile"))] {
            assert!(!accepts(wrong));
        }
    }
}
