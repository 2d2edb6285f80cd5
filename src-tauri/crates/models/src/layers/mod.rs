//! The layers that every family is built from. Activations are `[tokens, width]`, with no batch
//! axis: a batch is the tokens of several sequences, end to end.

mod attention;
mod attention_spec;
mod convolution;
mod experts;
mod heads;
mod index_spec;
mod indexer;
mod joint_heads;
mod kv;
mod latent;
mod linear;
mod merged_linear;
mod mlp;
mod ngrams;
mod norm;
mod rope;
mod router;
mod streams;

pub(crate) use attention::Attention;
pub(crate) use attention_spec::{AttentionSpec, Projections};
pub(crate) use convolution::Convolution;
pub use experts::{ExpertCounts, StreamedExperts};
pub(crate) use experts::{Experts, ExpertsSpec};
pub(crate) use heads::Heads;
pub(crate) use index_spec::IndexSpec;
pub(crate) use indexer::Indexer;
pub(crate) use kv::{Kv, KvView};
pub(crate) use latent::{LatentAttention, LatentSpec};
pub(crate) use linear::{Linear, Matrix};
pub(crate) use merged_linear::MergedLinear;
pub(crate) use mlp::{Gating, Mlp, MlpForm};
pub(crate) use ngrams::{NgramSpec, Ngrams};
pub(crate) use norm::{Norm, RESIDUAL_SCALE, Residual, RmsStyle};
pub(crate) use rope::RopeSpec;
pub(crate) use router::{ExpertGroups, Scoring, best};
pub(crate) use streams::{GatedStreams, MixedStreams, StreamNorm, StreamsSpec};

pub(crate) use crate::backend::delta_rule::{Decay, DeltaSpec};
pub(crate) use crate::backend::{Activation, Rotation};
