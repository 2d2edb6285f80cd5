//! One layer of the decoder.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::feed_forward::FeedForward;
use super::per_layer::PerLayerGate;
use super::segment::Running;
use super::{DecoderSpec, MixerSpec, SelfAttention, TextCosts};
use crate::layers::{Attention, DeltaNet, Linear, Residual, RmsStyle};
use crate::ops::ArrayExt;
use crate::pacer::Pacer;
use crate::weights::{Param, Scope};

#[derive(Debug)]
enum Mixer {
    Attention(Box<Attention>, SelfAttention),
    Delta(Box<DeltaNet>),
}

#[derive(Debug)]
pub(super) struct Block {
    index: usize,
    /// Its place among the sequence's states of its kind.
    slot: usize,
    mixer: Mixer,
    feed_forward: FeedForward,
    residuals: [Residual; 2],
    per_layer: Option<PerLayerGate>,
    scalar: Option<Param>,
}

impl Block {
    pub fn declare(
        root: &Scope,
        index: usize,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Self> {
        let (scope, spec) = (root.at("layers").at(index), model.layers[index]);
        let earlier = model.layers[..index].iter().map(|layer| layer.mixer);
        let (mixer, slot) = match spec.mixer {
            MixerSpec::Attention(spec) => {
                let scope = scope.at("self_attn");
                let linear = |name: &str, inputs, outputs| {
                    Linear::declare(&scope.at(name), inputs, outputs, model.attention_bias)
                };
                let attention =
                    Attention::declare(&scope, spec.heads, model.hidden, norms, "o_proj", linear)?;
                let cached = earlier.filter(|mixer| {
                    matches!(mixer, MixerSpec::Attention(SelfAttention { borrows_from: None, .. }))
                });
                (Mixer::Attention(Box::new(attention), spec), cached.count())
            }
            MixerSpec::Delta(spec) => {
                let delta =
                    DeltaNet::declare(&scope.at("linear_attn"), spec, model.hidden, norms.eps)?;
                (
                    Mixer::Delta(Box::new(delta)),
                    earlier.filter(|mixer| matches!(mixer, MixerSpec::Delta(_))).count(),
                )
            }
        };
        Ok(Self {
            index,
            slot,
            mixer,
            feed_forward: FeedForward::declare(&scope, spec.feed_forward, model, norms)?,
            residuals: Residual::pair(&scope, model.hidden, norms, model.sandwich_norms)?,
            per_layer: model
                .per_layer_inputs
                .map(|spec| PerLayerGate::declare(&scope, spec, model, norms))
                .transpose()?,
            scalar: model.layer_scalars.then(|| scope.float("layer_scalar", &[1])).transpose()?,
        })
    }

    pub fn apply(
        &self,
        x: &Array,
        sequences: &mut [Running],
        per_layer_input: Option<&Array>,
        costs: &TextCosts,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let pieces = sequences.iter().map(|sequence| {
            costs.piece_bytes(&costs.spec().layers[self.index], sequence.rows.len())
        });
        let [mixing, feeding] =
            pieces.fold([0, 0], |sum, piece| [sum[0] + piece[0], sum[1] + piece[1]]);
        pacer.begin(mixing)?;
        let x = self.residuals[0].around(x, |normed| self.mix(normed, sequences, pacer))?;
        let x = pacer.note(x);
        pacer.begin(feeding)?;
        let mut x = self.residuals[1].around(&x, |normed| self.feed_forward.apply(normed, &x))?;
        if let Some((gate, input)) = self.per_layer.as_ref().zip(per_layer_input) {
            x = gate.apply(&x, input)?;
        }
        if let Some(scalar) = &self.scalar {
            x = x.multiply(&**scalar)?;
        }
        Ok(pacer.note(x))
    }

    /// The projections see the whole batch; each sequence then mixes over its own state.
    fn mix(&self, x: &Array, sequences: &mut [Running], pacer: &mut Pacer) -> Result<Array> {
        match &self.mixer {
            Mixer::Attention(attention, spec) => attention.apply(x, |heads| {
                let mut outputs = Vec::new();
                for sequence in sequences {
                    let rows = sequence.rows.clone();
                    let own = |x: &Array| x.narrow(2, rows.clone());
                    let fresh = match &heads.keys_and_values {
                        Some((keys, values)) => Some((own(keys)?, own(values)?)),
                        None => None,
                    };
                    outputs.push(sequence.attend(
                        attention,
                        spec,
                        (self.index, self.slot),
                        (&own(&heads.queries)?, fresh),
                        pacer,
                    )?);
                }
                ops::concatenate(&outputs, 2)
            }),
            Mixer::Delta(delta) => {
                let states = sequences.iter_mut().map(|sequence| {
                    (sequence.rows.len() as i32, &mut sequence.segment.state.recurrent[self.slot])
                });
                let mixed = delta.apply(x, states)?;
                // The output does not depend on the new state, which would keep its inputs alive.
                for state in sequences
                    .iter()
                    .filter_map(|sequence| sequence.segment.state.recurrent[self.slot].clone())
                {
                    pacer.note(state.recent);
                    pacer.note(state.memory);
                }
                Ok(mixed)
            }
        }
    }
}
