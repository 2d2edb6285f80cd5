//! One layer of the decoder.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::DecoderSpec;
use super::batch::Batch;
use super::connection::Connection;
use super::feed_forward::FeedForward;
use super::layout::Slots;
use super::mixer::Mixer;
use super::per_layer::PerLayerGate;
use crate::layers::{Ngrams, RmsStyle};
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

#[derive(Debug)]
pub(super) struct Block {
    index: usize,
    slots: Slots,
    mixer: Mixer,
    feed_forward: FeedForward,
    connections: [Connection; 2],
    /// The n-gram layer, and the index of its convolution state.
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
                model.layout_of(index + 1).conv_states.len() - 1,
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

    /// Adds the n-gram layer's output, if there is one.
    fn with_ngrams(&self, x: &Array, batch: &mut Batch) -> Result<Array> {
        let Some((ngrams, slot)) = &self.ngrams else { return Ok(x.clone()) };
        let costs = batch.costs;
        batch.begin(|tokens| costs.ngram_bytes(&costs.spec().layers[self.index], tokens))?;
        let rows = batch.sequences.iter().flat_map(|own| {
            let all = ngrams.rows(own.segment.earlier, own.segment.tokens);
            let each = all.len() / own.segment.tokens.len();
            all[own.span.start * each..own.span.end * each].to_vec()
        });
        let x = ngrams.apply(x, &rows.collect::<Vec<_>>(), |normed| {
            batch.convolve(&normed, *slot, &ngrams.convolution)
        })?;
        Ok(batch.pacer.add_result(x))
    }

    /// Updates the block's KV cache or recurrent state, without computing its output.
    pub fn store(&self, x: &Array, batch: &mut Batch) -> Result<()> {
        let (costs, x) = (batch.costs, self.with_ngrams(x, batch)?);
        batch.begin(|tokens| costs.mixer_bytes(&costs.spec().layers[self.index], tokens))?;
        self.mixer.store(&self.connections[0].input(&x)?, (self.index, self.slots), batch)
    }

    /// `per_layer_inputs` has those of all the layers, side by side.
    pub fn apply(
        &self,
        x: &Array,
        per_layer_inputs: Option<&Array>,
        batch: &mut Batch,
    ) -> Result<Array> {
        let (costs, spec) = (batch.costs, &batch.costs.spec().layers[self.index]);
        let x = self.with_ngrams(x, batch)?;
        batch.begin(|tokens| costs.mixer_bytes(spec, tokens))?;
        let x = self.connections[0]
            .around(&x, |normed| self.mixer.apply(normed, (self.index, self.slots), batch))?;
        let x = batch.pacer.add_result(x);
        batch.begin(|tokens| costs.feed_forward_bytes(spec, tokens))?;
        let mut x = self.connections[1].around(&x, |normed| self.feed_forward.apply(normed, &x))?;
        if let Some((gate, inputs)) = self.per_layer.as_ref().zip(per_layer_inputs) {
            let (index, width) =
                (self.index as i32, inputs.dim(1) / costs.spec().layers.len() as i32);
            x = gate.apply(&x, &inputs.narrow(1, index * width..(index + 1) * width)?)?;
        }
        if let Some(scalar) = &self.scalar {
            x = x.multiply(&**scalar)?;
        }
        Ok(batch.pacer.add_result(x))
    }
}
