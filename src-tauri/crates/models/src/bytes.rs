//! Arrays as plain bytes and back, for the caches.

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype};

use crate::device::element_bytes;

/// The bytes of a contiguous array that is evaluated or submitted. It starts no work on the device,
/// so any thread may call it.
pub(crate) fn bytes_of(array: &Array) -> Result<&[u8]> {
    array.eval()?;
    let mut is_dense = false;
    // SAFETY: the array is live and evaluated, and while it is borrowed nothing can write to it in
    // place. A dense one has `nbytes` bytes at its pointer.
    unsafe {
        mlx_sys::_mlx_array_is_row_contiguous(&raw mut is_dense, array.as_ptr());
        let data = mlx_sys::mlx_array_data_uint8(array.as_ptr());
        (is_dense && !data.is_null()).then(|| std::slice::from_raw_parts(data, array.nbytes()))
    }
    .ok_or_else(|| Exception::custom("an array is not dense"))
}

/// Copies the first bytes into an array, and advances `bytes` past them.
pub(crate) fn take_array(bytes: &mut &[u8], shape: &[i32], dtype: Dtype) -> Result<Array> {
    let length =
        shape.iter().map(|&size| size as usize).product::<usize>() * element_bytes(dtype) as usize;
    let own =
        bytes.split_off(..length).ok_or_else(|| Exception::custom("a cache entry is too short"))?;
    // SAFETY: `own` holds exactly the bytes of this shape and type, and MLX copies them.
    Ok(unsafe { Array::from_raw_data(own.as_ptr().cast(), shape, dtype) })
}

/// The buffer of an array, for the host to write to. It can, on any device.
///
/// # Safety
/// The array is evaluated and dense, and nothing else reads or writes it while the slice lives.
#[expect(clippy::mut_from_ref, reason = "an array is a shared handle on its buffer")]
pub(crate) unsafe fn bytes_to_fill(array: &Array) -> &mut [u8] {
    // SAFETY: a dense array has `nbytes` bytes at its pointer.
    unsafe {
        let data = mlx_sys::mlx_array_data_uint8(array.as_ptr());
        std::slice::from_raw_parts_mut(data.cast_mut(), array.nbytes())
    }
}
