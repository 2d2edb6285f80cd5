//! Lets a custom kernel run only after it has agreed with its twin in plain operations.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::error::{Exception, Result};

/// Wide enough for the reduced-precision matrix units of newer GPUs, which the twin may use.
const TOLERANCE: f64 = 5e-3;

/// A kernel for each shape that has been asked for, or the decision to do without.
pub(super) struct Guarded<Shape, Kernel> {
    name: &'static str,
    verdicts: RefCell<HashMap<Shape, Option<Rc<Kernel>>>>,
}

impl<Shape: Hash + Eq, Kernel> Guarded<Shape, Kernel> {
    pub fn new(name: &'static str) -> Self {
        Self { name, verdicts: RefCell::default() }
    }

    /// `compile` gives `None` where there is no kernel; `trial` gives pairs that must agree.
    pub fn get(
        &self,
        shape: Shape,
        compile: impl FnOnce() -> Result<Option<Kernel>>,
        trial: impl FnOnce(&Kernel) -> Result<Vec<[Array; 2]>>,
    ) -> Option<Rc<Kernel>> {
        let check = || {
            let Some(kernel) = compile()? else { return Ok(None) };
            for [theirs, ours] in trial(&kernel)? {
                if theirs.shape() != ours.shape()
                    || !theirs.all_close(ours, TOLERANCE, TOLERANCE, None)?
                {
                    return Err(Exception::custom(
                        "its results differ from those of MLX's operations",
                    ));
                }
            }
            Ok(Some(Rc::new(kernel)))
        };
        if !crate::kernels_enabled() {
            return None;
        }
        let mut verdicts = self.verdicts.borrow_mut();
        let verdict = verdicts.entry(shape).or_insert_with(|| {
            check().unwrap_or_else(|error| {
                tracing::warn!("not using the {} kernel: {}", self.name, error.what());
                None
            })
        });
        verdict.clone()
    }
}
