//! The layers that every family is built from. Activations are `[tokens, width]`, with no batch
//! axis: a batch is the tokens of several sequences, end to end.

mod attention;
mod bundle;
mod delta_net;
mod experts;
mod linear;
mod mlp;
mod norm;
mod rope;

pub(crate) use attention::{Attention, AttentionSpec, Heads, Projections};
pub(crate) use bundle::Bundle;
pub(crate) use delta_net::{DeltaNet, DeltaSpec};
pub(crate) use experts::{Experts, ExpertsSpec, route};
pub(crate) use linear::{Linear, Matrix};
pub(crate) use mlp::{Activation, Mlp};
pub(crate) use norm::{Norm, Residual, RmsStyle};
pub(crate) use rope::{RopeSpec, Rotation};
