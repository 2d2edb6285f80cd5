//! Fuses a chain of elementwise operations into one kernel on Metal, with `mx.compile`. On the CPU
//! they run one by one, because compiling would start a C++ compiler in the middle of a reply.

use std::any::TypeId;
use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem::ManuallyDrop;

use mlx_rs::Array;
use mlx_rs::error::{Exception, Result};

use crate::DeviceKind;

type Compiled = Box<dyn FnMut(&[Array]) -> Result<Vec<Array>>>;

/// Applies `chain`, which is traced once for each `variant` and must capture nothing. It may
/// broadcast, and must not depend on its inputs' sizes in any other way.
pub fn fused<V, F, const N: usize>(variant: V, inputs: [&Array; N], chain: F) -> Result<Array>
where
    V: Hash + Copy + 'static,
    F: Fn(V, [&Array; N]) -> Result<Array> + Copy + 'static,
{
    match DeviceKind::current().is_metal() {
        true => compiled(variant, inputs, chain),
        false => chain(variant, inputs),
    }
}

thread_local! {
    // Never dropped, because MLX's own thread-local state may be destroyed first.
    static COMPILED: ManuallyDrop<RefCell<HashMap<(TypeId, u64), Compiled>>> = Default::default();
}

/// Frees the compiled functions and their constants. Each is compiled again at its next use.
pub fn clear_compiled() {
    COMPILED.with(|known| known.borrow_mut().clear());
}

fn compiled<V, F, const N: usize>(variant: V, inputs: [&Array; N], chain: F) -> Result<Array>
where
    V: Hash + Copy + 'static,
    F: Fn(V, [&Array; N]) -> Result<Array> + Copy + 'static,
{
    const { assert!(size_of::<F>() == 0, "what a chain captures would be traced only once") };
    let compile = || -> Compiled {
        let traced = move |inputs: &[Array]| {
            chain(variant, std::array::from_fn(|index| &inputs[index])).map(|output| vec![output])
        };
        let mut compiled = mlx_rs::transforms::compile::compile(traced, true);
        Box::new(move |inputs| compiled(inputs))
    };
    // A trace omits a broadcast that its first inputs did not need, so the key includes which axes
    // have size one.
    let units =
        inputs.map(|x| x.shape().iter().fold(1, |bits, &size| 2 * bits + u64::from(size == 1)));
    let form = BuildHasherDefault::<DefaultHasher>::default().hash_one((variant, units));
    let inputs = inputs.map(Array::clone);
    let mut outputs = COMPILED.with(|known| {
        known.borrow_mut().entry((TypeId::of::<F>(), form)).or_insert_with(compile)(&inputs)
    })?;
    outputs.pop().ok_or_else(|| Exception::custom("a chain gave no output"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Activation;
    use crate::ops::noise;

    #[test]
    fn a_compiled_chain_equals_its_steps_at_any_shape_and_variant() {
        let chain = |kind: Activation, [x, up]: [&Array; 2]| kind.with_mlx_ops(x)?.multiply(up);
        for kind in [Activation::GeluTanh, Activation::Silu] {
            for rows in [1, 3, 5] {
                let inputs = [&noise(1, &[1, 6]).unwrap(), &noise(2, &[rows, 6]).unwrap()];
                let (fused, apart) =
                    (compiled(kind, inputs, chain).unwrap(), chain(kind, inputs).unwrap());
                assert_eq!(fused.shape(), apart.shape());
                assert!(fused.all_close(apart, 1e-5, 1e-6, None).unwrap(), "{kind:?}");
            }
        }
    }
}
