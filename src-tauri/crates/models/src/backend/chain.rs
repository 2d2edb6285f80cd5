//! Chains of elementwise operations, which MLX compiles into one kernel each on Metal. On the CPU
//! that would start a C++ compiler in the middle of a reply.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;

use mlx_rs::Array;
use mlx_rs::error::{Exception, Result};

use crate::device::METAL;
use crate::layers::Activation;

type Compiled = Box<dyn FnMut(&[Array]) -> Result<Vec<Array>>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Chain {
    /// Of the first input, times the second if there is one.
    Activate(Activation),
    /// The first input times the second, plus the third times the fourth, in the first's type.
    Turn,
}

impl Chain {
    pub fn apply(self, inputs: &[Array]) -> Result<Array> {
        if METAL { self.compiled(inputs) } else { self.step_by_step(inputs) }
    }

    fn step_by_step(self, inputs: &[Array]) -> Result<Array> {
        match (self, inputs) {
            (Self::Activate(kind), [x]) => kind.by_operations(x),
            (Self::Activate(kind), [x, up]) => kind.by_operations(x)?.multiply(up),
            (Self::Turn, [a, by_a, b, by_b]) => {
                a.multiply(by_a)?.add(b.multiply(by_b)?)?.as_dtype(a.dtype())
            }
            _ => Err(Exception::custom("a chain was given the wrong inputs")),
        }
    }

    fn compiled(self, inputs: &[Array]) -> Result<Array> {
        thread_local! {
            // Never dropped, because MLX's own state for the thread may go first.
            static COMPILED: ManuallyDrop<RefCell<HashMap<Chain, Compiled>>> = Default::default();
        }
        let compile = || -> Compiled {
            let traced =
                move |inputs: &[Array]| self.step_by_step(inputs).map(|output| vec![output]);
            let mut compiled = mlx_rs::transforms::compile::compile(traced, true);
            Box::new(move |inputs| compiled(inputs))
        };
        let mut outputs = COMPILED
            .with(|known| known.borrow_mut().entry(self).or_insert_with(compile)(inputs))?;
        outputs.pop().ok_or_else(|| Exception::custom("a chain gave no output"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::twins::noise;

    #[test]
    fn a_compiled_chain_equals_its_steps_at_any_shape() {
        for (chain, widths) in
            [(Chain::Activate(Activation::GeluTanh), &[6, 6][..]), (Chain::Turn, &[1, 2, 1, 2])]
        {
            for rows in [3, 5] {
                let inputs: Vec<_> = (0..)
                    .zip(widths)
                    .map(|(seed, &width)| noise(seed, &[rows, width]).unwrap())
                    .collect();
                let (fused, apart) =
                    (chain.compiled(&inputs).unwrap(), chain.step_by_step(&inputs).unwrap());
                assert_eq!(fused.shape(), apart.shape());
                assert!(fused.all_close(apart, 1e-5, 1e-6, None).unwrap(), "{chain:?}");
            }
        }
    }
}
