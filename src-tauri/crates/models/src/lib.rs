//! Model families on MLX: the only place with model arithmetic.
//!
//! A family reads its config into a [`ModelSpec`]. A [`Blueprint`] checks that against the tensors
//! on disk and estimates it, without MLX. Only loading and running need the MLX thread.

mod backend;
mod blueprint;
mod bytes;
mod device;
mod draft_blueprint;
mod encoder;
mod families;
mod features;
mod kernel_checks;
mod layers;
mod ops;
mod outage;
mod pacer;
mod speech;
mod text;
mod vision;
mod weights;
mod work;

pub use backend::{clear_compiled, fused};
pub use blueprint::{Blueprint, Costs, ModelSpec, bytes_left_on_disk, check_config};
pub use device::{DeviceKind, Precision, kernels_enabled, working_bytes};
pub use draft_blueprint::DraftBlueprint;
pub use encoder::{EncoderCosts, EncoderPass, TextEncoder};
pub use families::drafter_only::is_drafter_only;
pub use families::sampling::{SamplingDefaults, recommended_sampling};
pub use features::Features;
pub use kernel_checks::{KernelCheck, check_kernels};
pub use layers::{ExpertCounts, StreamedExperts};
pub use ops::{ArrayExt, array_1d};
pub use outage::outage_cause;
pub use speech::{SpeechCosts, SpeechEncoding, SpeechModel, SpeechState, choose_token};
pub use text::{
    Decoder, DecoderSpec, Drafter, ImageRows, KvBits, Output, Placement, Savepoint, Segment,
    SequenceState, TextCosts,
};
pub use vision::{Encoding, Tower, TowerCosts};
pub use weights::{LoadError, LoadEstimate, Loading};
pub use work::{Work, submit, wait};

/// mlx-rs seeds its random numbers from this Darwin function.
#[cfg(not(target_os = "macos"))]
#[unsafe(no_mangle)]
extern "C" fn mach_approximate_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}
