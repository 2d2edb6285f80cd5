//! The one decoder that every family's language model is an instance of.

mod batch;
mod bert;
mod block;
mod connection;
mod costs;
mod decoder;
mod drafter;
mod feed_forward;
mod mixer;
mod per_layer;
mod recurrence;
mod running;
mod segment;
mod spec;

pub use bert::{Bert, BertCosts, BertSpec};
pub use costs::TextCosts;
pub use decoder::{Decoder, Output};
pub(crate) use drafter::DraftHead;
pub use drafter::Drafter;
pub use segment::{ImageRows, Segment};
pub use spec::DecoderSpec;
pub(crate) use spec::{
    FeedForwardSpec, LayerSpec, MixerSpec, NormOffset, PerLayerSpec, SelfAttention,
};
