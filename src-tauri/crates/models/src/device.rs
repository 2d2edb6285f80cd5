//! What differs between Metal and the CPU.

use mlx_rs::Dtype;
use perch_ledger::MIB;

use crate::backend::has_cpu_kernels;
use crate::weights::element_bytes;

pub(crate) const METAL: bool = cfg!(target_os = "macos");
const MIN_QUERIES: u64 = 32;

/// What any step may hold beside the prices of its sequences: the work that MLX has scheduled
/// ahead, and small arrays. It is set aside once, because steps run one at a time.
pub fn working_bytes() -> u64 {
    Device::this(Dtype::Float32, false).run_ahead_bytes() + 2 * MIB
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Half-precision weights are widened as they load.
    Float32,
    /// The checkpoint's own type.
    Native,
    /// That of another model, whose arrays it will meet.
    Like(Dtype),
}

impl Default for Precision {
    /// On the CPU, matrix products in half precision are 20 times slower.
    fn default() -> Self {
        if METAL { Self::Native } else { Self::Float32 }
    }
}

/// What prices depend on beside shapes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Device {
    pub is_metal: bool,
    /// The bytes of one activation.
    pub element: u64,
    /// The CPU kernels are in use.
    pub has_kernels: bool,
    multiplies_fast: bool,
}

impl Device {
    /// In half precision, whatever this machine is.
    pub const METAL: Self =
        Self { is_metal: true, element: 2, has_kernels: false, multiplies_fast: true };

    /// `has_slow_weights` if some are packed in a way that the CPU multiplies one by one.
    pub fn this(dtype: Dtype, has_slow_weights: bool) -> Self {
        Self {
            is_metal: METAL,
            element: element_bytes(dtype),
            has_kernels: has_cpu_kernels(dtype),
            multiplies_fast: dtype == Dtype::Float32 && !has_slow_weights,
        }
    }

    /// How many bytes of temporaries may pile up before the engine waits for the device. A wait
    /// costs more on Metal.
    pub fn run_ahead_bytes(self) -> u64 {
        if self.is_metal { 256 * MIB } else { 16 * MIB }
    }

    /// How many arrays like its input a norm makes.
    pub fn norm_copies(self) -> u64 {
        if self.has_kernels { 1 } else { 2 }
    }

    /// How many arrays like its input a convolution makes. MLX's unrolls it on the CPU.
    pub fn convolution_copies(self, kernel: i32) -> u64 {
        if self.is_metal || self.has_kernels { 1 } else { 2 + kernel as u64 }
    }

    /// Below this many tokens, a prefill mostly waits for the weights to be read.
    pub fn efficient_chunk(self) -> usize {
        if self.is_metal { 128 } else { 4 }
    }

    /// About a second of arithmetic, on the slowest machine of each kind.
    pub fn flops_per_step(self) -> u64 {
        match (self.is_metal, self.multiplies_fast) {
            (true, _) => 2_000_000_000_000,
            (false, true) => 60_000_000_000,
            (false, false) => 2_000_000_000,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct AttentionShape {
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub queries: u64,
    pub keys: u64,
}

impl AttentionShape {
    /// Whether MLX picks a kernel that never holds the score matrix, as `use_fallback` in its
    /// `scaled_dot_product_attention.cpp` decides. The M5 fuses more, which only leaves room.
    pub fn is_fused(self, metal: bool) -> bool {
        metal
            && match self.queries {
                ..=8 => {
                    [64, 96, 128, 256].contains(&self.head_dim)
                        && self.queries * (self.heads / self.kv_heads) <= 32
                }
                _ => [64, 72, 80, 96, 128].contains(&self.head_dim),
            }
    }

    /// The score matrix and its masked copy, where they exist.
    pub fn score_bytes(self, device: Device) -> u64 {
        if device.has_kernels || self.is_fused(device.is_metal) {
            0
        } else {
            2 * self.heads * self.queries * self.keys * device.element
        }
    }

    /// As many as keep the scores within the device's run-ahead, and no fewer than it runs well.
    pub fn queries_at_once(self, device: Device) -> u64 {
        let per_query = self.score_bytes(device).div_ceil(self.queries.max(1));
        let fitting = device.run_ahead_bytes().checked_div(per_query).unwrap_or(u64::MAX);
        fitting.max(MIN_QUERIES).min(self.queries).max(1)
    }

    /// What even the shortest run of queries holds beyond the device's run-ahead.
    pub fn excess_score_bytes(self, device: Device) -> u64 {
        let run = Self { queries: self.queries_at_once(device), ..self };
        run.score_bytes(device).saturating_sub(device.run_ahead_bytes())
    }

    pub fn flops(self) -> u64 {
        4 * self.heads * self.head_dim * self.queries * self.keys
    }
}
