//! The half of a block that carries information between tokens.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::batch::{Batch, each_sequence};
use super::{DecoderSpec, MixerSpec, SelfAttention};
use crate::layers::{Attention, DeltaNet, Linear, RmsStyle};
use crate::state::Slots;
use crate::weights::Scope;

#[derive(Debug)]
pub(super) enum Mixer {
    Attention(Box<Attention>, SelfAttention),
    Delta(Box<DeltaNet>),
}

impl Mixer {
    pub fn declare(
        block: &Scope,
        spec: MixerSpec,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Self> {
        Ok(match spec {
            MixerSpec::Attention(spec) => {
                let scope = block.at("self_attn");
                let linear = |name: &str, inputs, outputs| {
                    Linear::declare(&scope.at(name), inputs, outputs, model.attention_bias)
                };
                Self::Attention(
                    Box::new(Attention::declare(
                        &scope,
                        spec.heads,
                        model.hidden,
                        norms,
                        "o_proj",
                        linear,
                    )?),
                    spec,
                )
            }
            MixerSpec::Delta(spec) => Self::Delta(Box::new(DeltaNet::declare(
                &block.at("linear_attn"),
                spec,
                model.hidden,
                norms.eps,
            )?)),
        })
    }

    pub fn apply(
        &self,
        x: &Array,
        (layer, slots): (usize, Slots),
        batch: &mut Batch,
    ) -> Result<Array> {
        let Batch { sequences, rotations, pacer, .. } = batch;
        match self {
            Self::Attention(attention, spec) => {
                attention.apply(x, rotations.get(spec.rope), |heads| {
                    each_sequence(sequences, |sequence| {
                        let own = heads.rows(sequence.rows.clone())?;
                        let [keys, values] =
                            sequence.remember(spec, (layer, slots.track), &own, pacer)?;
                        spec.heads.attend(
                            [&own.queries, &keys, &values],
                            sequence.mask(spec, keys.dim(2) as usize),
                            pacer,
                        )
                    })
                })
            }
            Self::Delta(delta) => delta.apply(x, |projected| {
                each_sequence(sequences, |sequence| {
                    let own = projected.rows(sequence.rows.clone())?;
                    let window = sequence.extend_recent(slots.recent, &own.qkv, pacer)?;
                    let memory = &mut sequence.segment.state.memories[slots.memory];
                    let read = memory
                        .run(delta.rule_inputs(&window, own)?, sequence.segment.is_tentative)?;
                    memory.cells.iter().for_each(|cells| drop(pacer.note(cells.clone())));
                    Ok(read)
                })
            }),
        }
    }
}
