//! Makes a Rust closure a lazy operation in MLX's graph, with access to its arrays' memory.

use std::ffi::c_void;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Stream};

const RANK: usize = 4;

/// An array's memory, with axes of size one added in front. Strides count elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ArrayView {
    data: *mut u8,
    shape: [usize; RANK],
    strides: [isize; RANK],
}

// SAFETY: it is only an address. Whoever reads or writes through it answers for that.
unsafe impl Sync for ArrayView {}

#[repr(C)]
struct Extent {
    sizes: *const i32,
    rank: usize,
}

unsafe extern "C" {
    fn perch_defer(
        outputs: *mut *mut c_void,
        extents: *const Extent,
        output_count: usize,
        inputs: *const *mut c_void,
        input_count: usize,
        stream: *mut c_void,
        kernel: *mut c_void,
        run: unsafe extern "C" fn(*const c_void, *const ArrayView, usize),
        release: unsafe extern "C" fn(*mut c_void),
    ) -> bool;
}

impl ArrayView {
    pub fn width(&self) -> usize {
        self.shape[3]
    }

    /// The size of an axis, counted from the last, which is 0.
    pub fn size(&self, axis: usize) -> usize {
        self.shape[RANK - 1 - axis]
    }

    pub fn stride(&self, axis: usize) -> isize {
        self.strides[RANK - 1 - axis]
    }

    pub fn rows(&self) -> usize {
        self.shape[..3].iter().product()
    }

    /// The start of a row, by its indices on the two axes before the last.
    pub fn at<T>(&self, outer: usize, inner: usize) -> *mut T {
        let offset = outer as isize * self.strides[1] + inner as isize * self.strides[2];
        self.data.cast::<T>().wrapping_offset(offset)
    }

    /// The start of a row, by its number among all rows.
    pub fn row<T>(&self, row: usize) -> *mut T {
        if row < self.shape[2] {
            return self.at(0, row);
        }
        let (outer, inner) = (row / self.shape[2], row % self.shape[2]);
        let first = (outer / self.shape[1]) as isize * self.strides[0];
        self.at::<T>(outer % self.shape[1], inner).wrapping_offset(first)
    }

    /// Makes each row contiguous. If they were not, the view then points into the returned copy.
    ///
    /// # Safety
    ///
    /// The array is live, and its elements are `item` bytes long.
    unsafe fn gather_rows(&mut self, item: usize) -> Option<Vec<u32>> {
        if self.strides[3] == 1 || self.width() == 1 {
            return None;
        }
        let mut copy = vec![0u32; (self.rows() * self.width() * item).div_ceil(4)];
        let in_bytes = Self { strides: self.strides.map(|stride| stride * item as isize), ..*self };
        for cell in 0..self.rows() * self.width() {
            let along = (cell % self.width()) as isize * in_bytes.strides[3];
            // SAFETY: the cell is one of the array's, and the copy has room for them all.
            unsafe {
                let source = in_bytes.row::<u8>(cell / self.width()).offset(along);
                source
                    .copy_to_nonoverlapping(copy.as_mut_ptr().cast::<u8>().add(cell * item), item);
            }
        }
        self.data = copy.as_mut_ptr().cast();
        self.strides =
            std::array::from_fn(|axis| self.shape[axis + 1..].iter().product::<usize>() as isize);
        Some(copy)
    }
}

struct Deferred<F> {
    kernel: F,
    /// The element size in bytes of each output, and then of each input.
    item_sizes: Vec<usize>,
}

/// Returns lazy float32 arrays of these shapes. `kernel` fills them when they are evaluated; its
/// argument lists the outputs and then the inputs.
pub(crate) fn defer<const OUTPUTS: usize, F: Fn(&[ArrayView]) + Send + Sync + 'static>(
    shapes: [&[i32]; OUTPUTS],
    inputs: &[&Array],
    kernel: F,
) -> Result<[Array; OUTPUTS]> {
    unsafe extern "C" fn run<F: Fn(&[ArrayView])>(
        deferred: *const c_void,
        arrays: *const ArrayView,
        count: usize,
    ) {
        // SAFETY: the bridge passes the box that it was given, and `count` live arrays.
        unsafe {
            let Deferred { kernel, item_sizes } = &*deferred.cast::<Deferred<F>>();
            let mut arrays = std::slice::from_raw_parts(arrays, count).to_vec();
            let _copies: Vec<_> = arrays
                .iter_mut()
                .zip(item_sizes)
                .filter_map(|(array, &item)| array.gather_rows(item))
                .collect();
            kernel(&arrays);
        }
    }
    unsafe extern "C" fn release<F>(deferred: *mut c_void) {
        // SAFETY: the bridge calls this once, with the box that it was given.
        drop(unsafe { Box::from_raw(deferred.cast::<Deferred<F>>()) });
    }

    require(
        inputs.iter().all(|input| input.ndim() <= RANK && input.size() > 0)
            && shapes.iter().all(|shape| shape.len() <= RANK),
        "any",
    )?;
    let item_sizes =
        [4; OUTPUTS].into_iter().chain(inputs.iter().map(|input| input.item_size())).collect();
    let extents = shapes.map(|shape| Extent { sizes: shape.as_ptr(), rank: shape.len() });
    let handles: Vec<_> = inputs.iter().map(|input| input.as_ptr().ctx).collect();
    let mut outputs = [std::ptr::null_mut(); OUTPUTS];
    // SAFETY: each list is as long as is said, and the handles are live.
    let is_made = unsafe {
        perch_defer(
            outputs.as_mut_ptr(),
            extents.as_ptr(),
            OUTPUTS,
            handles.as_ptr(),
            handles.len(),
            Stream::thread_local_or_default().as_ptr().ctx,
            Box::into_raw(Box::new(Deferred { kernel, item_sizes })).cast(),
            run::<F>,
            release::<F>,
        )
    };
    // SAFETY: each is a new array of the kind that mlx-c frees, or null.
    let outputs = outputs.map(|ctx| unsafe { Array::from_ptr(mlx_sys::mlx_array { ctx }) });
    if is_made { Ok(outputs) } else { Err(Exception::custom("MLX refused a kernel")) }
}

/// Kernels follow raw pointers, so each checks its shapes and types first.
pub(crate) fn require(holds: bool, kernel: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Exception::custom(format!("the arrays do not fit {kernel} kernel")))
    }
}

pub(crate) fn are_floats<'a>(arrays: impl IntoIterator<Item = &'a &'a Array>) -> bool {
    arrays.into_iter().all(|array| array.dtype() == mlx_rs::Dtype::Float32)
}
