//! Arrays as plain bytes and back, for the caches.

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype};

use crate::weights::element_bytes;

/// Calls `visit` with the bytes of each array, in row order. An evaluated, dense array is not copied.
pub(crate) fn with_bytes<'a>(
    arrays: impl Iterator<Item = &'a Array>,
    mut visit: impl FnMut(&Array, &[u8]),
) -> Result<()> {
    let views = arrays
        .map(|array| Ok((array, array.contiguous()?.view_dtype(Dtype::Uint8)?)))
        .collect::<Result<Vec<_>>>()?;
    crate::wait(views.iter().map(|(_, view)| view))?;
    for (array, view) in &views {
        visit(array, view.try_as_slice().map_err(|error| Exception::custom(error.to_string()))?);
    }
    Ok(())
}

/// Makes an array of the first bytes, and steps past them.
pub(crate) fn take_array(bytes: &mut &[u8], shape: &[i32], dtype: Dtype) -> Result<Array> {
    let length =
        shape.iter().map(|&size| size as usize).product::<usize>() * element_bytes(dtype) as usize;
    let own =
        bytes.split_off(..length).ok_or_else(|| Exception::custom("a cache entry is too short"))?;
    // SAFETY: `own` holds exactly the bytes of this shape and type, and MLX copies them.
    Ok(unsafe { Array::from_raw_data(own.as_ptr().cast(), shape, dtype) })
}
