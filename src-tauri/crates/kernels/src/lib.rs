//! Threaded AVX2 versions of the few operations that MLX's x86 back end runs slowly. Each is a
//! lazy MLX operation on float32 arrays. On any other target this crate is empty.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod attention;
mod bridge;
mod delta_rule;
mod matmul;
mod rowwise;
mod simd;
mod sinkhorn;
mod thread_pool;
mod weights;

pub use attention::AttentionMask;
pub use rowwise::Gate;
pub use weights::Weights;

/// Proof that the processor has the instructions that the kernels use.
#[derive(Debug, Clone, Copy)]
pub struct Kernels(());

impl Kernels {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}
