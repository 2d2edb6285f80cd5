//! One layer of the decoder.

use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::batch::Batch;
use super::connection::Connection;
use super::feed_forward::{FeedForward, FeedForwardKind};
use super::mixers::{Mixer, MixerKind, Place};
use super::per_layer::PerLayerGate;
use super::{DecoderSpec, FeedForwardSpec, MixerSpec, TextCosts};
use crate::layers::{NgramSpec, Ngrams, RmsStyle, StreamedExperts};
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

#[derive(Debug, Clone, Copy)]
pub(crate) struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
    pub ngrams: Option<NgramSpec>,
}

/// The temporaries of a block's three pieces of work, for one sequence's `tokens`.
impl LayerSpec {
    pub(super) fn ngram_bytes(&self, costs: &TextCosts, tokens: usize) -> u64 {
        let each = |ngrams: NgramSpec| ngrams.temporary_bytes(costs.streams_width(), costs.device);
        tokens as u64 * self.ngrams.map_or(0, each)
    }

    pub(super) fn mixer_bytes(&self, costs: &TextCosts, tokens: usize) -> u64 {
        let each = |mixer: &dyn MixerKind| {
            mixer.bytes_per_token(costs) + Connection::bytes_per_token(costs)
        };
        tokens as u64 * self.mixer.kind().map_or(0, each)
    }

    pub(super) fn feed_forward_bytes(&self, costs: &TextCosts, tokens: usize) -> u64 {
        let around = Connection::bytes_per_token(costs) + PerLayerGate::bytes_per_token(costs);
        let tokens = tokens as u64;
        self.feed_forward
            .kind()
            .map_or(0, |own| own.temporary_bytes(costs, tokens) + tokens * around)
    }

    /// Roughly the arithmetic for one token after `past` earlier ones.
    pub(super) fn flops(&self, hidden: u64, past: usize) -> u64 {
        self.mixer.kind().map_or(0, |mixer| mixer.flops(hidden, past))
            + 6 * hidden * self.feed_forward.kind().map_or(0, FeedForwardKind::active_width)
    }
}

#[derive(Debug)]
pub(super) struct Block {
    spec: LayerSpec,
    place: Place,
    mixer: Option<(Box<dyn Mixer>, Connection)>,
    feed_forward: Option<(Box<dyn FeedForward>, Connection)>,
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
        let connection = |half| Connection::declare(scope, half, model, norms);
        let mixer = |own: &dyn MixerKind| Ok((own.declare(scope, model, norms)?, connection(0)?));
        let feed_forward =
            |own: &dyn FeedForwardKind| Ok((own.declare(scope, model, norms)?, connection(1)?));
        let ngrams = |spec| {
            let sizes = [model.stream_count(), model.hidden, model.vocabulary];
            Ok((
                Ngrams::declare(&scope.at("ple"), spec, sizes, norms)?,
                model.layout_of(index + 1).conv_states.len() - 1,
            ))
        };
        Ok(Self {
            spec,
            place: Place { layer: index, slots: model.layout_of(index).end() },
            mixer: spec.mixer.kind().map(mixer).transpose()?,
            feed_forward: spec.feed_forward.kind().map(feed_forward).transpose()?,
            ngrams: spec.ngrams.map(ngrams).transpose()?,
            per_layer: model
                .per_layer_inputs
                .map(|spec| PerLayerGate::declare(scope, spec, model, norms))
                .transpose()?,
            scalar: model.layer_scalars.then(|| scope.float("layer_scalar", &[1])).transpose()?,
        })
    }

    pub fn streamed_experts(&self) -> Option<&Rc<StreamedExperts>> {
        self.feed_forward.as_ref()?.0.experts()?.streamed()
    }

    /// Adds the n-gram layer's output, if there is one.
    fn with_ngrams(&self, x: &Array, batch: &mut Batch) -> Result<Array> {
        let Some((ngrams, slot)) = &self.ngrams else { return Ok(x.clone()) };
        batch.begin(|costs, tokens| self.spec.ngram_bytes(costs, tokens))?;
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
        let x = self.with_ngrams(x, batch)?;
        let Some((mixer, connection)) = &self.mixer else { return Ok(()) };
        batch.begin(|costs, tokens| self.spec.mixer_bytes(costs, tokens))?;
        mixer.store(&connection.input(&x)?, self.place, batch)
    }

    /// `per_layer_inputs` has those of all the layers, side by side.
    pub fn apply(
        &self,
        x: &Array,
        per_layer_inputs: Option<&Array>,
        batch: &mut Batch,
    ) -> Result<Array> {
        let mut x = self.with_ngrams(x, batch)?;
        if let Some((mixer, connection)) = &self.mixer {
            batch.begin(|costs, tokens| self.spec.mixer_bytes(costs, tokens))?;
            x = connection.around(&x, |normed| mixer.apply(normed, self.place, batch))?;
        }
        if let Some((feed_forward, connection)) = &self.feed_forward {
            batch.pacer.add_results([&x]);
            batch.begin(|costs, tokens| self.spec.feed_forward_bytes(costs, tokens))?;
            x = connection.around(&x, |normed| feed_forward.apply(normed, &x))?;
        }
        if let Some((gate, inputs)) = self.per_layer.as_ref().zip(per_layer_inputs) {
            let (index, width) =
                (self.place.layer as i32, inputs.dim(1) / batch.costs.spec().layers.len() as i32);
            x = gate.apply(&x, &inputs.narrow(1, index * width..(index + 1) * width)?)?;
        }
        if let Some(scalar) = &self.scalar {
            x = x.multiply(&**scalar)?;
        }
        Ok(batch.pacer.add_result(x))
    }
}
