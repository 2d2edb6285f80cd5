//! Array operations that mlx-rs lacks, or offers only in a form that panics.

use std::ffi::CStr;
use std::ops::Range;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, Stream, ops, random};
use mlx_sys::{mlx_array, mlx_optional_dtype, mlx_optional_int, mlx_stream};

/// Runs a function of mlx-c that writes one array.
fn call(name: &str, function: impl FnOnce(*mut mlx_array, mlx_stream) -> i32) -> Result<Array> {
    let mut result = absent();
    let status = function(&raw mut result, Stream::thread_local_or_default().as_ptr());
    // SAFETY: nothing else owns the handle, and an empty one may be freed too.
    let array = unsafe { Array::from_ptr(result) };
    if status == 0 {
        Ok(array)
    } else {
        Err(Exception::custom(format!("MLX refused the operation {name}")))
    }
}

/// Under `PERCH_DEVICE=metal`, makes a quantized or gathered matmul accumulate in float32, as on
/// Metal.
fn sum_like_metal(result: Array) -> Result<Array> {
    match crate::DeviceKind::current() {
        #[cfg(target_os = "linux")]
        crate::DeviceKind::MetalOnCpu => perch_emulator::sum_in_float32(result),
        _ => Ok(result),
    }
}

/// The empty handle, which stands for an optional argument that is left out.
fn absent() -> mlx_array {
    // SAFETY: it takes no arguments and allocates nothing.
    unsafe { mlx_sys::mlx_array_new() }
}

/// Starts, stops and strides that select `range` on one axis and everything on the others.
fn bounds(array: &Array, axis: i32, range: Range<i32>) -> [Vec<i32>; 3] {
    let rank = array.ndim();
    let axis = axis.rem_euclid(rank as i32) as usize;
    let (mut starts, mut stops) = (vec![0; rank], array.shape().to_vec());
    (starts[axis], stops[axis]) = (range.start, range.end);
    [starts, stops, vec![1; rank]]
}

pub trait ArrayExt {
    /// A view, which keeps the whole of its parent alive.
    fn narrow(&self, axis: i32, range: Range<i32>) -> Result<Array>;
    /// Writes in place if nothing else refers to this array.
    fn overwrite(&self, axis: i32, start: i32, update: &Array) -> Result<Array>;
    /// The same, from `starts` on each axis.
    fn overwrite_at(&self, starts: &[i32], update: &Array) -> Result<Array>;
    /// Multiplies by a scalar of the array's own type. A float32 scalar would promote the result.
    fn times(&self, factor: f32) -> Result<Array>;
    fn plus(&self, term: f32) -> Result<Array>;
    fn halves(&self, axis: i32) -> Result<(Array, Array)>;
    fn xor(&self, other: &Array) -> Result<Array>;
    fn right_shift_by(&self, bits: u32) -> Result<Array>;
}

impl ArrayExt for Array {
    fn narrow(&self, axis: i32, range: Range<i32>) -> Result<Array> {
        if range == (0..self.dim(axis)) {
            return Ok(self.clone());
        }
        let ([starts, stops, strides], rank) = (bounds(self, axis, range), self.ndim());
        // SAFETY: the array is live, and each list is `rank` long.
        call("slice", |result, stream| unsafe {
            mlx_sys::mlx_slice(
                result,
                self.as_ptr(),
                starts.as_ptr(),
                rank,
                stops.as_ptr(),
                rank,
                strides.as_ptr(),
                rank,
                stream,
            )
        })
    }

    fn overwrite(&self, axis: i32, start: i32, update: &Array) -> Result<Array> {
        self.overwrite_at(&bounds(self, axis, start..start)[0], update)
    }

    fn overwrite_at(&self, starts: &[i32], update: &Array) -> Result<Array> {
        let stops: Vec<_> =
            starts.iter().zip(update.shape()).map(|(start, size)| start + size).collect();
        let (strides, rank) = (vec![1; stops.len()], stops.len());
        let (target, update) = (self.as_ptr(), update.as_ptr());
        // SAFETY: both arrays are live, and each list is `rank` long.
        call("slice_update", |result, stream| unsafe {
            mlx_sys::mlx_slice_update(
                result,
                target,
                update,
                starts.as_ptr(),
                rank,
                stops.as_ptr(),
                rank,
                strides.as_ptr(),
                rank,
                stream,
            )
        })
    }

    fn times(&self, factor: f32) -> Result<Array> {
        self.multiply(scalar(factor, self.dtype()))
    }

    fn plus(&self, term: f32) -> Result<Array> {
        self.add(scalar(term, self.dtype()))
    }

    fn xor(&self, other: &Array) -> Result<Array> {
        // SAFETY: both arrays are live.
        call("bitwise_xor", |result, stream| unsafe {
            mlx_sys::mlx_bitwise_xor(result, self.as_ptr(), other.as_ptr(), stream)
        })
    }

    fn right_shift_by(&self, bits: u32) -> Result<Array> {
        let bits = Array::from_slice(&[bits], &[]);
        // SAFETY: both arrays are live.
        call("right_shift", |result, stream| unsafe {
            mlx_sys::mlx_right_shift(result, self.as_ptr(), bits.as_ptr(), stream)
        })
    }

    fn halves(&self, axis: i32) -> Result<(Array, Array)> {
        let length = self.dim(axis);
        Ok((self.narrow(axis, 0..length / 2)?, self.narrow(axis, length / 2..length)?))
    }
}

/// A scalar of `dtype`, converted on the host, since a cast on the device would be a launch.
pub(crate) fn scalar(value: f32, dtype: Dtype) -> Array {
    match dtype {
        Dtype::Bfloat16 => Array::from_slice(&[half::bf16::from_f32(value)], &[]),
        Dtype::Float16 => Array::from_slice(&[half::f16::from_f32(value)], &[]),
        _ => Array::from_f32(value),
    }
}

/// An array with one axis.
pub fn array_1d<T: mlx_rs::ArrayElement>(values: &[T]) -> Array {
    // SAFETY: the shape and the type are those of the slice, which MLX copies.
    unsafe { Array::from_raw_data(values.as_ptr().cast(), &[values.len() as i32], T::DTYPE) }
}

/// Seeded random values from -1 to 1, for checking kernels.
pub(crate) fn noise(seed: u64, shape: &[i32]) -> Result<Array> {
    random::uniform::<f32, f32>(-1.0, 1.0, shape, &random::key(seed)?)
}

/// The `lhs_indices` of a gathered matmul. Left out, they cost MLX a launch to generate, but it
/// takes its fast path for sorted rows only if they are left out.
fn own_rows(x: &Array, sorted: bool) -> Option<Array> {
    (!sorted).then(|| Array::from_iter(0..x.dim(0) as u32, &[x.dim(0), 1]))
}

/// Multiplies each row of `x` by the matrices that `indices` picks from the stack.
pub(crate) fn gather_matmul(
    x: &Array,
    stack: &Array,
    indices: &Array,
    sorted: bool,
) -> Result<Array> {
    sum_like_metal(ops::gather_mm(x, stack, own_rows(x, sorted).as_ref(), indices, sorted)?)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct QuantScheme {
    pub bits: i32,
    pub group: i32,
    /// MLX's name for the format, such as `mxfp4`. mlx-rs itself can pass only `affine`.
    pub mode: &'static CStr,
}

/// A quantized matrix, or a stack of them.
#[derive(Clone, Copy)]
pub(crate) struct Quantized<'a> {
    pub weight: &'a Array,
    pub scales: &'a Array,
    pub biases: Option<&'a Array>,
    pub scheme: QuantScheme,
}

impl Quantized<'_> {
    fn arrays(&self) -> [mlx_array; 3] {
        [self.weight.as_ptr(), self.scales.as_ptr(), self.biases.map_or_else(absent, Array::as_ptr)]
    }

    fn sizes(&self) -> [mlx_optional_int; 2] {
        [self.scheme.group, self.scheme.bits]
            .map(|value| mlx_optional_int { value, has_value: true })
    }

    pub fn matmul(&self, x: &Array, transposed: bool) -> Result<Array> {
        let ([weight, scales, biases], [group, bits], mode) =
            (self.arrays(), self.sizes(), self.scheme.mode.as_ptr());
        // SAFETY: the arrays are live, the biases are optional, and the mode is a C string.
        call("quantized_matmul", |result, stream| unsafe {
            mlx_sys::mlx_quantized_matmul(
                result,
                x.as_ptr(),
                weight,
                scales,
                biases,
                transposed,
                group,
                bits,
                mode,
                stream,
            )
        })
        .and_then(sum_like_metal)
    }

    pub fn gather_matmul(&self, x: &Array, indices: &Array, sorted: bool) -> Result<Array> {
        let ([weight, scales, biases], [group, bits], mode) =
            (self.arrays(), self.sizes(), self.scheme.mode.as_ptr());
        let rows = own_rows(x, sorted);
        let (x, indices) = (x.as_ptr(), indices.as_ptr());
        // SAFETY: as in `matmul`; the left indices are optional too.
        call("gather_qmm", |result, stream| unsafe {
            mlx_sys::mlx_gather_qmm(
                result,
                x,
                weight,
                scales,
                biases,
                rows.as_ref().map_or_else(absent, Array::as_ptr),
                indices,
                true,
                group,
                bits,
                mode,
                sorted,
                stream,
            )
        })
        .and_then(sum_like_metal)
    }

    pub fn dequantize(&self, dtype: Dtype) -> Result<Array> {
        let ([weight, scales, biases], [group, bits], mode) =
            (self.arrays(), self.sizes(), self.scheme.mode.as_ptr());
        let dtype = mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: as in `matmul`; the global scale is optional too.
        call("dequantize", |result, stream| unsafe {
            mlx_sys::mlx_dequantize(
                result,
                weight,
                scales,
                biases,
                group,
                bits,
                mode,
                absent(),
                dtype,
                stream,
            )
        })
    }
}
