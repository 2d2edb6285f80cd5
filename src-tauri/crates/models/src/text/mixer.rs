//! The half of a block that carries information between tokens.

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
    Attention(Box<Attention>, Lookback),
    Latent(Box<LatentAttention>, Lookback),
    Delta(Box<DeltaNet>),
    Convolution(Box<GatedConvolution>),
}

/// How an attention layer's queries meet the past.
#[derive(Debug)]
pub(super) struct Lookback {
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
                let lookback = Lookback { spec, indexer: indexer.transpose()? };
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
                        lookback,
                    ),
                    None => Self::Attention(
                        Box::new(Attention::declare(
                            &scope, spec.heads, hidden, norms, "o_proj", linear,
                        )?),
                        lookback,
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
            Self::Attention(attention, lookback) => {
                let rotations = batch.rotations.clone();
                attention.apply(x, rotations.get(lookback.spec.rope), |heads| {
                    lookback.attend(&heads, [x, x], place, batch)
                })
            }
            Self::Latent(attention, lookback) => attention
                .apply(x, |heads, narrow| lookback.attend(&heads, [x, narrow], place, batch)),
            Self::Convolution(layer) => {
                layer.apply(x, |gated| batch.convolve(&gated, slots.recent, &layer.convolution))
            }
            Self::Delta(delta) => delta.apply(x, |projected| batch.recur(delta, projected, slots)),
        }
    }

    /// Adds tokens to the state, and spares the work that only their outputs need.
    pub fn store(
        &self,
        x: &Array,
        place @ (_, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<()> {
        match self {
            Self::Attention(attention, Lookback { spec, indexer: None }) => {
                let parts = attention.keys_and_values(x, batch.rotations.get(spec.rope))?;
                batch.sequences.iter_mut().try_for_each(|sequence| {
                    let own = parts.iter().map(|part| part.narrow(2, sequence.rows.clone()));
                    sequence.store(slots.track, &own.collect::<Result<Vec<_>>>()?, &mut batch.pacer)
                })
            }
            Self::Delta(delta) => batch.recur(delta, &delta.project(x, false)?.0, slots).map(drop),
            // MLX never computes an output that is dropped.
            _ => self.apply(x, place, batch).map(drop),
        }
    }
}

impl Lookback {
    /// An indexer makes its keys of `x`, and its queries of `query_input`.
    fn attend(
        &self,
        heads: &Heads,
        [x, query_input]: [&Array; 2],
        (layer, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<Array> {
        let (spec, pacer) = (&self.spec, &mut batch.pacer);
        let probes = self
            .indexer
            .as_ref()
            .map(|indexer| indexer.probe(x, query_input, batch.rotations.get(spec.rope)))
            .transpose()?;
        let shares = heads.split(batch.sequences.iter().map(|sequence| &sequence.rows))?;
        each_sequence(batch.sequences.iter_mut().zip(shares), |(sequence, own)| {
            let [keys, values] =
                sequence.remember(spec, (layer, slots.track), &own.keys_and_values, pacer)?;
            let inputs = [&own.queries, &keys, &values];
            let Some((indexer, probes)) = self.indexer.as_ref().zip(probes.as_ref()) else {
                return sequence.attend(spec, inputs, pacer);
            };
            let probes = probes.rows(sequence.rows.clone())?;
            let fresh =
                indexer.pool(&sequence.extend_recent(slots.recent, &probes.raw_keys, pacer)?)?;
            let pooled = sequence.segment.state.tracks[slots.track + 1].append(&[fresh], pacer)?;
            // While there is nothing to choose, no output depends on the keys.
            indexer.attend(&spec.heads, inputs, (&probes, &pacer.note(pooled)), pacer)
        })
    }
}
