//! The parts that the encoder's and the decoder's blocks share.

use perch_checkpoint::Result as Declared;

use super::{EPS, SpeechSpec, StackSpec};
use crate::layers::{Attention, AttentionSpec, Linear, Mlp, Norm, Residual, RmsStyle};
use crate::weights::Scope;

/// Self-attention and an MLP, each with the connection around it.
#[derive(Debug)]
pub(super) struct Block {
    pub attention: (Residual, Attention),
    pub mlp: (Residual, Mlp),
}

impl Block {
    pub fn declare(scope: &Scope, spec: &SpeechSpec, stack: StackSpec) -> Declared<Self> {
        let widths = [spec.width, stack.intermediate, spec.width];
        Ok(Self {
            attention: attention(scope, "self_attn", stack.attention, spec.width)?,
            mlp: (
                Residual::new(Norm::layer(&scope.at("final_layer_norm"), spec.width, EPS)?),
                Mlp::plain(scope, ["fc1", "fc2"], widths, spec.activation)?,
            ),
        })
    }
}

/// Only the keys have no bias.
pub(super) fn projection(scope: &Scope, name: &str, inputs: i32, outputs: i32) -> Declared<Linear> {
    Linear::declare(&scope.at(name), inputs, outputs, name != "k_proj")
}

pub(super) fn attention(
    block: &Scope,
    name: &str,
    spec: AttentionSpec,
    width: i32,
) -> Declared<(Residual, Attention)> {
    let (scope, norm) = (block.at(name), block.at(format_args!("{name}_layer_norm")));
    let linear = |name: &str, inputs, outputs| projection(&scope, name, inputs, outputs);
    Ok((
        Residual::new(Norm::layer(&norm, width, EPS)?),
        Attention::declare(&scope, spec, width, RmsStyle::plain(EPS), "out_proj", linear)?,
    ))
}
