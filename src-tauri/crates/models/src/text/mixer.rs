//! The *mixer* is the half of a block that carries information between tokens: attention, a gated
//! delta net or a short convolution.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::batch::{Batch, each_sequence};
use super::layout::Slots;
use super::{DecoderSpec, MixerSpec, SelfAttention};
use crate::layers::{
    Attention, DeltaNet, GatedConvolution, Heads, Indexer, LatentAttention, Linear, RmsStyle,
};
use crate::ops::ArrayExt;
use crate::weights::Scope;

#[derive(Debug)]
pub(super) enum Mixer {
    Attention(Box<Attention>, CachedAttention),
    Latent(Box<LatentAttention>, CachedAttention),
    Delta(Box<DeltaNet>),
    Convolution(Box<GatedConvolution>),
}

/// Attention over each sequence's own KV cache, dense or through a sparse indexer.
#[derive(Debug)]
pub(super) struct CachedAttention {
    spec: SelfAttention,
    indexer: Option<Box<Indexer>>,
}

impl Mixer {
    pub fn declare(
        block: &Scope,
        spec: MixerSpec,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Self> {
        let (hidden, [input_bias, output_bias]) = (model.hidden, model.attention_biases);
        Ok(match spec {
            MixerSpec::Attention(spec) => {
                let scope = block.at("self_attn");
                let widths = [hidden, spec.latent.map_or(hidden, |latent| latent.query_rank)];
                let indexer = spec.index.map(|index| {
                    Indexer::declare(&scope.at("indexer"), index, widths, norms).map(Box::new)
                });
                let cached = CachedAttention { spec, indexer: indexer.transpose()? };
                let linear = |name: &str, inputs, outputs| {
                    Linear::declare(
                        &scope.at(name),
                        inputs,
                        outputs,
                        if name == "o_proj" { output_bias } else { input_bias },
                    )
                };
                match spec.latent {
                    Some(latent) => Self::Latent(
                        Box::new(LatentAttention::declare(
                            &scope, latent, spec.heads, hidden, norms, input_bias,
                        )?),
                        cached,
                    ),
                    None => Self::Attention(
                        Box::new(Attention::declare(
                            &scope, spec.heads, hidden, norms, "o_proj", linear,
                        )?),
                        cached,
                    ),
                }
            }
            MixerSpec::Delta(spec) => Self::Delta(Box::new(DeltaNet::declare(
                &block.at("linear_attn"),
                spec,
                hidden,
                norms.eps,
            )?)),
            MixerSpec::Convolution { kernel, has_bias } => Self::Convolution(Box::new(
                GatedConvolution::declare(&block.at("conv"), hidden, kernel, has_bias)?,
            )),
        })
    }

    pub fn apply(
        &self,
        x: &Array,
        place @ (_, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<Array> {
        match self {
            Self::Attention(attention, cached) => {
                let rotations = batch.rotations.clone();
                attention.apply(x, rotations.get(cached.spec.rope), |heads| {
                    cached.attend(&heads, [x, x], place, batch)
                })
            }
            Self::Latent(attention, cached) => {
                attention.apply(x, |heads, narrow| cached.attend(&heads, [x, narrow], place, batch))
            }
            Self::Convolution(layer) => {
                layer.apply(x, |gated| batch.convolve(&gated, slots.conv_state, &layer.convolution))
            }
            Self::Delta(delta) => {
                delta.apply(x, |projected| batch.run_delta_net(delta, projected, slots))
            }
        }
    }

    /// Updates the state, without computing the tokens' outputs.
    pub fn store(
        &self,
        x: &Array,
        place @ (_, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<()> {
        match self {
            Self::Attention(attention, CachedAttention { spec, indexer: None }) => {
                let parts = attention.keys_and_values(x, batch.rotations.get(spec.rope))?;
                batch.sequences.iter_mut().try_for_each(|sequence| {
                    let own = parts.iter().map(|part| part.narrow(2, sequence.rows.clone()));
                    sequence.store(
                        slots.kv_cache,
                        &own.collect::<Result<Vec<_>>>()?,
                        &mut batch.pacer,
                    )
                })
            }
            Self::Delta(delta) => {
                batch.run_delta_net(delta, &delta.project(x, false)?.0, slots).map(drop)
            }
            // MLX never computes an output that is dropped.
            _ => self.apply(x, place, batch).map(drop),
        }
    }
}

impl CachedAttention {
    /// An indexer projects its keys from `x`, and its queries from `query_input`.
    fn attend(
        &self,
        heads: &Heads,
        [x, query_input]: [&Array; 2],
        (layer, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<Array> {
        let (spec, pacer) = (&self.spec, &mut batch.pacer);
        let index_inputs = self
            .indexer
            .as_ref()
            .map(|indexer| indexer.project(x, query_input, batch.rotations.get(spec.rope)))
            .transpose()?;
        let shares = heads.split(batch.sequences.iter().map(|sequence| &sequence.rows))?;
        each_sequence(batch.sequences.iter_mut().zip(shares), |(sequence, own)| {
            let [keys, values] = sequence.update_and_fetch(
                spec,
                (layer, slots.kv_cache),
                &own.keys_and_values,
                pacer,
            )?;
            let inputs = [&own.queries, &keys, &values];
            let Some((indexer, index_inputs)) = self.indexer.as_ref().zip(index_inputs.as_ref())
            else {
                return sequence.attend(spec, inputs, pacer);
            };
            let index_inputs = index_inputs.rows(sequence.rows.clone())?;
            let fresh = indexer.pool(&sequence.extend_conv_state(
                slots.conv_state,
                &index_inputs.raw_keys,
                pacer,
            )?)?;
            let pooled =
                sequence.segment.state.kv_caches[slots.kv_cache + 1].append(&[fresh], pacer)?;
            // While attention is still dense no output depends on `pooled`, so it is submitted
            // here.
            indexer.attend(&spec.heads, inputs, (&index_inputs, &pacer.add_result(pooled)), pacer)
        })
    }
}
