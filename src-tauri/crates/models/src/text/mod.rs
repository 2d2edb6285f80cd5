//! The one decoder that every family's language model is an instance of.

mod batch;
mod bert;
mod block;
mod connection;
mod costs;
mod decoder;
mod drafter;
mod feed_forward;
mod layout;
mod mixer;
mod per_layer;
mod recurrence;
mod restore;
mod running;
mod segment;
mod spec;
mod state;

pub use bert::{Bert, BertCosts, BertSpec};
pub use costs::TextCosts;
pub use decoder::Decoder;
pub(crate) use drafter::DraftHead;
pub use drafter::Drafter;
pub use segment::{ImageRows, Output, Segment};
pub use spec::DecoderSpec;
pub(crate) use spec::{
    FeedForwardSpec, LayerSpec, MixerSpec, NormOffset, PerLayerSpec, SelfAttention,
};
pub use state::{Bookmark, SequenceState};
