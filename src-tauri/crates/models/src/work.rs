//! Hands graphs to the device, and counts their operations and the waits for them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Sub;
use std::sync::LazyLock;

use mlx_rs::Array;
use mlx_rs::error::Result;

/// Counters for this thread, since it began.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Work {
    /// Nodes of MLX's graph, if [`Work::counts_operations`].
    pub operations: u64,
    /// Waits that leave the device idle.
    pub waits: u64,
}

thread_local! {
    static DONE: Cell<Work> = Cell::default();
    /// An array from each submission that may still be running, oldest first. Never dropped,
    /// because MLX's own thread-local state may be destroyed first.
    static FENCES: ManuallyDrop<RefCell<VecDeque<Array>>> = Default::default();
}

impl Work {
    pub fn so_far() -> Self {
        DONE.get()
    }

    /// With `PERCH_COUNT_OPERATIONS=1`. Counting walks each graph, which slows a step down.
    pub fn counts_operations() -> bool {
        static COUNTS: LazyLock<bool> = LazyLock::new(|| {
            std::env::var("PERCH_COUNT_OPERATIONS").is_ok_and(|value| value == "1")
        });
        *COUNTS
    }

    fn record(arrays: &[&Array], waits: u64) {
        let operations = if Self::counts_operations() { pending_operations(arrays) } else { 0 };
        let done = DONE.get();
        DONE.set(Self { operations: done.operations + operations, waits: done.waits + waits });
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { operations: self.operations - earlier.operations, waits: self.waits - earlier.waits }
    }
}

/// Evaluates the arrays, and all that was submitted before.
pub fn wait<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    let arrays: Vec<_> = arrays.into_iter().collect();
    Work::record(&arrays, 1);
    catch_up()?;
    let newest = FENCES.with(|fences| fences.take());
    mlx_rs::transforms::eval(arrays.iter().copied().chain(&newest))
}

/// Starts the device on the arrays, while the caller builds what follows.
pub(crate) fn start<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    let arrays: Vec<_> = arrays.into_iter().collect();
    Work::record(&arrays, 0);
    mlx_rs::transforms::async_eval(arrays)
}

/// Queues the arrays behind the newest submission, once all older ones are done. So at most two are
/// alive, and the device has work all along.
pub fn submit<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    let mut arrays: Vec<&Array> = arrays.into_iter().collect();
    if arrays.is_empty() {
        return Ok(());
    }
    catch_up()?;
    // MLX signals one event for a whole submission, so any of its arrays can be waited on. This
    // one launches nothing, and keeps no buffer from being freed or written in place.
    let fence = Array::from_bool(true).reshape(&[1])?;
    arrays.push(&fence);
    start(arrays)?;
    FENCES.with(|fences| fences.borrow_mut().push_back(fence));
    Ok(())
}

/// Waits for all submissions but the newest.
pub(crate) fn catch_up() -> Result<()> {
    FENCES.with(|fences| {
        let mut fences = fences.borrow_mut();
        let older = fences.len().saturating_sub(1);
        fences.drain(..older).try_for_each(|fence| fence.eval())
    })
}

/// Whether something has been submitted since the last [`wait`].
pub(crate) fn is_running() -> bool {
    FENCES.with(|fences| !fences.borrow().is_empty())
}

/// MLX prints a graph as a line of inputs, a line of outputs, and a line for each operation.
fn pending_operations(arrays: &[&Array]) -> u64 {
    let handles: Vec<_> = arrays.iter().map(|array| array.as_ptr()).collect();
    let (mut text, mut length) = (std::ptr::null_mut(), 0);
    // SAFETY: the handles are live, each thing that is made is freed once, and closing the stream
    // leaves `length` bytes at `text`.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut length);
        if stream.is_null() {
            return 0;
        }
        let (namer, outputs) = (
            mlx_sys::mlx_node_namer_new(),
            mlx_sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len()),
        );
        mlx_sys::mlx_print_graph(stream.cast(), namer, outputs);
        mlx_sys::mlx_node_namer_free(namer);
        mlx_sys::mlx_vector_array_free(outputs);
        libc::fclose(stream);
        let lines = std::slice::from_raw_parts(text.cast::<u8>(), length)
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count();
        libc::free(text.cast());
        lines.saturating_sub(2) as u64
    }
}
