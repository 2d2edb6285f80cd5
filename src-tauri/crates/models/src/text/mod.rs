//! The one decoder that every family's language model is an instance of.

mod assistant;
mod batch;
mod block;
mod connection;
mod costs;
mod decoder;
mod drafter;
mod feed_forward;
mod layout;
mod mixers;
mod mtp_head;
mod per_layer;
mod restore;
mod running;
mod segment;
mod spec;
mod stage;
mod state;

pub(crate) use assistant::{Assistant, AssistantSpec};
pub(crate) use block::LayerSpec;
pub use costs::TextCosts;
pub use decoder::Decoder;
pub use drafter::Drafter;
pub(crate) use feed_forward::{FeedForwardSpec, ParallelSpec, RoutedSpec};
pub use layout::KvBits;
pub(crate) use mixers::{ConvolutionSpec, DeltaNetSpec, MambaSpec, MixerSpec, SelfAttention};
pub(crate) use mtp_head::MtpHead;
pub use segment::{ImageRows, Output, Placement, Segment};
pub use spec::DecoderSpec;
pub(crate) use spec::{NormOffset, PerLayerSpec};
pub use state::{Savepoint, SequenceState};
