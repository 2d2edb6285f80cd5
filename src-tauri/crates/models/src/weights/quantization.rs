//! Works out how a stored matrix is quantized.

use mlx_rs::Dtype;
use perch_checkpoint::{Error, Result as Declared};

use super::Scope;
use crate::ops::QuantScheme;

/// Infers the scheme from the tensors' shapes. A config's per-layer settings are keyed by names
/// that converters change, so they may be out of date.
fn scheme(inputs: i32, packed_width: i32, groups: i32, scales: Dtype) -> Option<QuantScheme> {
    let whole = |total: i64, by: i32| {
        (by > 0 && total % i64::from(by) == 0).then(|| (total / i64::from(by)) as i32)
    };
    let (bits, group) =
        (whole(32 * i64::from(packed_width), inputs)?, whole(inputs.into(), groups)?);
    let mode = match (scales, bits, group) {
        (Dtype::Uint8, 4, 32) => c"mxfp4",
        (Dtype::Uint8, 8, 32) => c"mxfp8",
        (Dtype::Uint8, 4, 16) => c"nvfp4",
        (_, 2..=6 | 8, 32 | 64 | 128) if scales.is_float() => c"affine",
        _ => return None,
    };
    Some(QuantScheme { bits, group, mode })
}

/// The quantization of the scope's `weight`, which has `inputs` columns, or `None` if it is dense.
pub(crate) fn quantization_of(scope: &Scope, inputs: i32) -> Declared<Option<QuantScheme>> {
    if scope.stored_type("weight")?.is_float() {
        return Ok(None);
    }
    let width = |name| Ok(scope.shape(name)?.last().copied().unwrap_or(0));
    let (packed_width, groups) = (width("weight")?, width("scales")?);
    scheme(inputs, packed_width, groups, scope.stored_type("scales")?).map(Some).ok_or_else(|| {
        Error::Broken(format!(
            "tensor {} has shape {:?} and {groups} scales a row, which fits no quantization of {inputs} inputs",
            scope.name("weight"),
            scope.shape("weight").unwrap_or_default()
        ))
    })
}
