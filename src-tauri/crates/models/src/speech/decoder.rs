//! The decoder, which attends to its own tokens and to the encoder's output.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;

use super::block::{self, Block};
use super::{EPS, SpeechCosts, SpeechSpec};
use crate::backend::Mask;
use crate::layers::{Attention, AttentionSpec, Heads, Linear, Matrix, Norm, Projections, Residual};
use crate::ops::ArrayExt;
use crate::pacer::Pacer;
use crate::weights::{Param, Scope};

#[derive(Debug)]
struct DecoderBlock {
    own: Block,
    cross_attention: (Residual, Attention),
    /// They make keys and values of the encoder's output.
    sound_projections: [Linear; 2],
}

#[derive(Debug)]
pub(super) struct SpeechDecoder {
    embeddings: Matrix,
    positions: Param,
    blocks: Vec<DecoderBlock>,
    norm: Norm,
}

/// One block's keys and values, each `[1, heads, positions, head_dim]`.
struct BlockState {
    sound: [Array; 2],
    /// With room for every position.
    text: [Array; 2],
}

#[derive(Default)]
pub struct SpeechState {
    blocks: Vec<BlockState>,
    tokens: i32,
}

impl SpeechState {
    /// Forgets the tokens, and keeps the sound.
    pub fn rewind(&mut self) {
        self.tokens = 0;
    }

    pub(super) fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.blocks.iter().flat_map(|block| block.sound.iter().chain(&block.text))
    }
}

impl SpeechDecoder {
    pub fn declare(scope: &Scope, spec: &SpeechSpec) -> Declared<Self> {
        let (width, shape) = (spec.width, [spec.text_positions, spec.width]);
        let cross =
            AttentionSpec { projections: Projections::QueriesOnly, ..spec.decoder.attention };
        let block = |index| {
            let scope = scope.at("layers").at(index);
            let projection =
                |name| block::projection(&scope.at("encoder_attn"), name, width, width);
            Ok(DecoderBlock {
                own: Block::declare(&scope, spec, spec.decoder)?,
                cross_attention: block::attention(&scope, "encoder_attn", cross, width)?,
                sound_projections: [projection("k_proj")?, projection("v_proj")?],
            })
        };
        Ok(Self {
            embeddings: Matrix::declare(&scope.at("embed_tokens"), &[spec.vocabulary, width])?,
            positions: match scope.has("positional_embedding") {
                true => scope.float("positional_embedding", &shape)?,
                false => scope.at("embed_positions").float("weight", &shape)?,
            },
            blocks: (0..spec.decoder.depth).map(block).collect::<Declared<_>>()?,
            norm: Norm::layer(&scope.at("layer_norm"), width, EPS)?,
        })
    }

    pub fn is_ready(&self, state: &SpeechState) -> bool {
        state.blocks.len() == self.blocks.len()
    }

    /// Gives the next block its keys and values of the encoder's output, and returns them.
    pub fn add_sound<'a>(&self, state: &'a mut SpeechState, sound: &Array) -> Result<&'a [Array]> {
        let block = &self.blocks[state.blocks.len()];
        let AttentionSpec { heads, head_dim, .. } = block.own.attention.1.spec;
        let [keys, values] = block.sound_projections.each_ref().map(|projection| {
            Heads::by_head(&projection.apply(sound)?.reshape(&[-1, heads, head_dim])?)?.contiguous()
        });
        let room = || ops::zeros_dtype(&[1, heads, self.positions.dim(0), head_dim], sound.dtype());
        let added = BlockState { sound: [keys?, values?], text: [room()?, room()?] };
        Ok(&state.blocks.push_mut(added).sound)
    }

    pub fn forward(
        &self,
        state: &mut SpeechState,
        tokens: &Array,
        costs: &SpeechCosts,
    ) -> Result<Array> {
        let (count, start) = (tokens.dim(0), state.tokens);
        state.tokens += count;
        let positions = self.positions.narrow(0, start..state.tokens)?;
        let mut x = self.embeddings.rows(tokens)?.add(positions)?;
        let mut pacer = Pacer::new(costs.device);
        for (block, BlockState { sound, text }) in self.blocks.iter().zip(&mut state.blocks) {
            pacer.begin(costs.decoder_block_bytes(count as u64))?;
            let (around, attention) = &block.own.attention;
            x = around.around(&x, |normed| {
                attention.apply(normed, None, |heads| {
                    for (kept, new) in text.iter_mut().zip(&heads.keys_and_values) {
                        *kept = kept.overwrite(2, start, new)?;
                    }
                    let [keys, values] = text.each_ref().map(|own| own.narrow(2, 0..start + count));
                    let mask = if count > 1 { Mask::Causal } else { Mask::None };
                    attention.spec.attend([&heads.queries, &keys?, &values?], mask, &mut pacer)
                })
            })?;
            let (around, attention) = &block.cross_attention;
            x = around.around(&x, |normed| {
                attention.apply(normed, None, |heads| {
                    let inputs = [&heads.queries, &sound[0], &sound[1]];
                    attention.spec.attend(inputs, Mask::None, &mut pacer)
                })
            })?;
            let (around, mlp) = &block.own.mlp;
            x = pacer.add_result(around.around(&x, |normed| mlp.apply(normed))?);
        }
        let last = self.norm.apply(&x.narrow(0, count - 1..count)?)?;
        self.embeddings.apply(&last, None)?.as_dtype(Dtype::Float32)?.reshape(&[-1])
    }
}
