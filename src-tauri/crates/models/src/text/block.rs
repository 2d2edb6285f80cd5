//! One layer of the decoder.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::DecoderSpec;
use super::batch::Batch;
use super::connection::Connection;
use super::feed_forward::FeedForward;
use super::mixer::Mixer;
use super::per_layer::PerLayerGate;
use crate::layers::{Ngrams, RmsStyle};
use crate::state::Slots;
use crate::weights::{Param, Scope};

#[derive(Debug)]
pub(super) struct Block {
    index: usize,
    slots: Slots,
    mixer: Mixer,
    feed_forward: FeedForward,
    connections: [Connection; 2],
    /// With the slot of its convolution.
    ngrams: Option<(Ngrams, usize)>,
    per_layer: Option<PerLayerGate>,
    scalar: Option<Param>,
}

impl Block {
    pub fn declare(
        scope: &Scope,
        index: usize,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Self> {
        let spec = model.layers[index];
        let ngrams = |spec| {
            let sizes = [model.stream_count(), model.hidden, model.vocabulary];
            Ok((
                Ngrams::declare(&scope.at("ple"), spec, sizes, norms)?,
                model.layout_of(index + 1).recents.len() - 1,
            ))
        };
        Ok(Self {
            index,
            slots: model.layout_of(index).end(),
            mixer: Mixer::declare(scope, spec.mixer, model, norms)?,
            feed_forward: FeedForward::declare(scope, spec.feed_forward, model, norms)?,
            connections: Connection::pair(scope, model, norms)?,
            ngrams: spec.ngrams.map(ngrams).transpose()?,
            per_layer: model
                .per_layer_inputs
                .map(|spec| PerLayerGate::declare(scope, spec, model, norms))
                .transpose()?,
            scalar: model.layer_scalars.then(|| scope.float("layer_scalar", &[1])).transpose()?,
        })
    }

    pub fn apply(
        &self,
        x: &Array,
        per_layer_input: Option<&Array>,
        batch: &mut Batch,
    ) -> Result<Array> {
        let (costs, spec) = (batch.costs, &batch.costs.spec().layers[self.index]);
        let mut x = x.clone();
        if let Some((ngrams, slot)) = &self.ngrams {
            batch.begin(|tokens| costs.ngram_bytes(spec, tokens))?;
            let rows: Vec<_> = batch
                .sequences
                .iter()
                .flat_map(|own| ngrams.rows(own.segment.earlier, own.segment.tokens))
                .collect();
            x = ngrams
                .apply(&x, &rows, |normed| batch.convolve(&normed, *slot, &ngrams.convolution))?;
            x = batch.pacer.note(x);
        }
        batch.begin(|tokens| costs.mixing_bytes(spec, tokens))?;
        let x = self.connections[0]
            .around(&x, |normed| self.mixer.apply(normed, (self.index, self.slots), batch))?;
        let x = batch.pacer.note(x);
        batch.begin(|tokens| costs.feeding_bytes(spec, tokens))?;
        let mut x = self.connections[1].around(&x, |normed| self.feed_forward.apply(normed, &x))?;
        if let Some((gate, input)) = self.per_layer.as_ref().zip(per_layer_input) {
            x = gate.apply(&x, input)?;
        }
        if let Some(scalar) = &self.scalar {
            x = x.multiply(&**scalar)?;
        }
        Ok(batch.pacer.note(x))
    }
}
