//! Model families on MLX: the only place with model arithmetic.
//!
//! A family reads its config into a [`ModelSpec`]. A [`Blueprint`] checks that against the tensors
//! on disk and estimates it, without MLX. Only loading and running need the MLX thread.

mod backend;
mod blueprint;
mod device;
mod draft_blueprint;
mod families;
mod layers;
mod ops;
mod pacer;
mod state;
mod text;
mod vision;
mod weights;
mod work;

pub use backend::{KernelCheck, check_kernels, forget_chains, fused, kernels_enabled};
pub use blueprint::{Blueprint, Costs, ModelSpec, bytes_left_on_disk, check_config};
pub use device::{DeviceKind, Precision, working_bytes};
pub use draft_blueprint::DraftBlueprint;
pub use ops::{ArrayExt, list};
pub use state::{Bookmark, SequenceState};
pub use text::{
    Bert, BertCosts, BertSpec, Decoder, DecoderSpec, Drafter, ImageRows, Output, Segment, TextCosts,
};
pub use vision::{Encoding, Features, Tower, TowerCosts};
pub use weights::{LoadError, LoadEstimate, Loading};
pub use work::{Work, submit, wait};

/// mlx-rs seeds its random numbers from this Darwin function.
#[cfg(not(target_os = "macos"))]
#[unsafe(no_mangle)]
extern "C" fn mach_approximate_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}
