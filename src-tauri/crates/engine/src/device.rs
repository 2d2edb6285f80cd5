//! MLX's allocator: its limits and its counters.

use mlx_rs::{Array, memory};

/// The counters of MLX's allocator, which any thread may read.
#[derive(Debug, Clone, Copy, Default)]
pub struct MlxMemory {
    pub active: u64,
    /// Freed, but kept for reuse.
    pub cache: u64,
    pub peak: u64,
}

impl MlxMemory {
    pub fn read() -> Self {
        use mlx_rs::memory::{active_memory, cache_memory, peak_memory};
        let [active, cache, peak] =
            [active_memory(), cache_memory(), peak_memory()].map(|bytes| bytes.unwrap_or(0) as u64);
        Self { active, cache, peak }
    }
}

pub(crate) fn wire(working_set: Option<u64>) {
    if let Some(Err(error)) = working_set.map(|bytes| memory::set_wired_limit(bytes as usize)) {
        tracing::warn!("MLX's memory is not wired: {}", error.what());
    }
}

/// On macOS, weights that are loaded and freed before the GPU has done any work stay wired.
pub(crate) fn warm_up() {
    if let Err(error) = Array::from_f32(1.0).negative().and_then(|result| result.eval()) {
        tracing::warn!("MLX's first operation failed: {}", error.what());
    }
}

pub(crate) fn limit_buffer_cache(bytes: u64) {
    if let Err(error) = memory::set_cache_limit(bytes as usize) {
        tracing::warn!("MLX's buffer cache has no limit: {}", error.what());
    }
    if MlxMemory::read().cache > bytes {
        drop_buffer_cache();
    }
}

pub(crate) fn drop_buffer_cache() {
    if let Err(error) = memory::clear_cache() {
        tracing::warn!("MLX's buffer cache was not cleared: {}", error.what());
    }
}

/// Points MLX at the bundled `mlx.metallib`. Its default is a path on the Mac that built it.
#[cfg(target_os = "macos")]
pub(crate) fn use_bundled_kernels() {
    let Ok(program) = std::env::current_exe().and_then(std::fs::canonicalize) else { return };
    let places =
        ["mlx.metallib", "../Resources/mlx.metallib"].map(|place| program.with_file_name(place));
    let found = places.iter().find(|path| path.is_file()).and_then(|path| path.to_str());
    if let Some(Err(error)) = found.map(mlx_rs::metal::set_metallib_path) {
        tracing::warn!("the bundled Metal kernels are not used: {}", error.what());
    }
}
